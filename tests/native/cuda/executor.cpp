#include "executor.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>

// Saves this stack's registers and pointer, and continues on another. swapcontext would make a
// system call each time.
extern "C" void fused_gru_switch(void** save, void* resume);
asm(R"(
  .pushsection .text
  .globl fused_gru_switch
  .hidden fused_gru_switch
fused_gru_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace fused_gru::cuda::executor {

View view;
Machine machine{{90, 132, 232448, true, {}}, 132, Schedule::forward, 0};

namespace {

enum class Wait { nothing, warp, block, others, finished };

struct Copy {
  void* target;
  const void* source;
  int bytes, group;
};

struct Fiber {
  void* stack;
  Wait wait;
  int site;
  int arrivals;  // at barriers among blocks
  void (*operation)(void* const*);
  void* payload;
  std::vector<Copy> copies;
  int groups;  // of copies, that are closed
};

struct Block {
  Index index;
  std::vector<char> shared;  // of the exact size, for AddressSanitizer
  std::vector<Fiber> fibers;
  int64_t arrivals = 0;  // of all its threads
  bool finished = false;
};

// An odd number of cache lines, or the tops of all stacks would fall in the same sets.
constexpr size_t kStackBytes = (32 << 10) + 320, kMostFibers = 1 << 16;

struct {
  const std::function<void()>* kernel;
  bool cooperative;
  Fiber* fiber;
  void* scheduler;
  const char* problem;
  std::minstd_rand random;
  std::vector<Block> blocks;  // that run together
  Block* block;
  bool moved;  // whether any thread has done more than wait for other blocks
} running;

void suspend(Wait wait, int site) {
  Fiber& fiber = *running.fiber;
  fiber.wait = wait;
  fiber.site = site;
  running.moved |= wait != Wait::others;
  fused_gru_switch(&fiber.stack, running.scheduler);
}

void fiber_main() {
  (*running.kernel)();
  if (!running.fiber->copies.empty()) fail("a thread ended with copies in flight");
  suspend(Wait::finished, 0);
}

void require(bool holds, const char* problem) {
  if (!holds) throw std::runtime_error(std::string("simulated GPU: ") + problem);
}

template <class Order>
void arrange(Order& order) {
  std::iota(order.begin(), order.end(), 0);
  if (machine.schedule == Schedule::reverse) std::reverse(order.begin(), order.end());
  if (machine.schedule == Schedule::random)
    std::shuffle(order.begin(), order.end(), running.random);
}

void start(Block& block, const Launch& shape, int number, size_t first_stack) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kStackBytes * kMostFibers, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  require(stacks != MAP_FAILED && first_stack + shape.threads <= kMostFibers, "out of stacks");
  const unsigned x = shape.blocks[0], y = shape.blocks[1];
  block.index = {number % x, number / x % y, number / x / y};
  block.shared = std::vector<char>(shape.shared_bytes, '\xff');  // NaN in every floating dtype
  block.fibers.resize(shape.threads);
  block.finished = false, block.arrivals = 0;
  for (int i = 0; i < shape.threads; ++i) {
    // Six registers and an address to go to, under the slot of a return address.
    void** stack = reinterpret_cast<void**>(stacks + (first_stack + i + 1) * kStackBytes) - 8;
    std::fill_n(stack, 8, nullptr);
    stack[6] = reinterpret_cast<void*>(fiber_main);
    block.fibers[i] = {stack, Wait::nothing, 0, 0, nullptr, nullptr, {}, 0};
  }
}

bool together(const Fiber& a, const Fiber& b) { return a.wait == b.wait && a.site == b.site; }

// Returns whether all lanes have come to the block's barrier, or to their end.
bool run_warp(Fiber* lanes, int first_thread) {
  std::array<int, 32> order;
  arrange(order);
  while (true) {
    for (const int lane : order) {
      if (lanes[lane].wait != Wait::nothing && lanes[lane].wait != Wait::others) continue;
      running.fiber = &lanes[lane];
      view.thread.x = first_thread + lane;
      fused_gru_switch(&running.scheduler, lanes[lane].stack);
      require(!running.problem, running.problem);
    }
    const auto waits_for_others = [](const Fiber& lane) { return lane.wait == Wait::others; };
    if (std::any_of(lanes, lanes + 32, waits_for_others)) return false;
    void* payloads[32];
    for (int lane = 0; lane < 32; ++lane) {
      require(together(lanes[lane], lanes[0]), "the lanes of a warp diverged");
      payloads[lane] = lanes[lane].payload;
    }
    if (lanes[0].wait != Wait::warp) return true;
    lanes[0].operation(payloads);
    for (int lane = 0; lane < 32; ++lane) lanes[lane].wait = Wait::nothing;
  }
}

void run_block(Block& block) {
  running.block = &block;
  view.block = block.index;
  view.shared = block.shared.data();
  std::vector<int> order(block.fibers.size() / 32);
  const Fiber& first = block.fibers[0];
  while (!block.finished) {
    arrange(order);
    bool all_here = true;
    for (const int warp : order) all_here &= run_warp(&block.fibers[32 * warp], 32 * warp);
    if (!all_here) return;
    for (const int warp : order) {
      require(together(block.fibers[32 * warp], first), "the warps of a block diverged");
    }
    block.finished = first.wait == Wait::finished;
    for (Fiber& fiber : block.fibers) fiber.wait = Wait::nothing;
  }
}

void run_together(const Launch& shape, int first, int count) {
  std::vector<Block>& blocks = running.blocks;
  blocks.resize(count);
  for (int i = 0; i < count; ++i) start(blocks[i], shape, first + i, size_t{1} * i * shape.threads);
  std::vector<int> order(count);
  // A thread may send something and then wait, so one idle round is no deadlock yet.
  for (int idle_rounds = 0; !std::ranges::all_of(blocks, &Block::finished);) {
    running.moved = false;
    arrange(order);
    for (const int i : order) run_block(blocks[i]);
    idle_rounds = running.moved ? 0 : idle_rounds + 1;
    require(idle_rounds < 3, "deadlock between blocks");
  }
}

}  // namespace

bool run(const Launch& shape, const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto [x, y, z] = shape.blocks;
  require(x > 0 && y > 0 && z > 0 && y <= 65535 && z <= 65535, "the grid's size is out of range");
  require(shape.threads > 0 && shape.threads <= 1024 && shape.threads % 32 == 0,
          "the block's size is out of range");
  require(shape.shared_bytes <= machine.limits.shared_bytes, "too much shared memory");
  require(shape.cluster == 1 || (shape.cluster <= kLargestCluster && x % shape.cluster == 0 &&
                                 machine.limits.clusters[shape.cluster] > 0),
          "the cluster's size is out of range");
  if (shape.cooperative && x * y * z > machine.resident_blocks) return false;

  view.thread = {};
  view.threads = {static_cast<unsigned>(shape.threads), 1, 1};
  view.blocks = {static_cast<unsigned>(x), static_cast<unsigned>(y), static_cast<unsigned>(z)};
  running.kernel = &kernel, running.cooperative = shape.cooperative, running.problem = nullptr;
  running.random.seed(++machine.seed);
  const int together = shape.cooperative ? x * y * z : shape.cluster;
  std::vector<int> order(x * y * z / together);
  arrange(order);
  for (const int number : order) run_together(shape, number * together, together);
  return true;
}

void sync_block(int site) { suspend(Wait::block, site); }

void arrive(bool cooperative) {
  if (cooperative != running.cooperative) fail("a barrier does not match its launch");
  ++running.fiber->arrivals, ++running.block->arrivals;
}

void wait_for_arrivals() {
  const int64_t needed = running.fiber->arrivals * running.block->fibers.size();
  for (const Block& block : running.blocks) {
    while (block.arrivals < needed) let_others_run();
  }
}

void let_others_run() { suspend(Wait::others, 0); }

char* in_block(int block, void* own) {
  if (running.cooperative || block < 0 || block >= std::ssize(running.blocks)) {
    fail("the cluster has no such block");
  }
  if (running.blocks[block].finished) fail("a write to a block that has ended");
  return running.blocks[block].shared.data() + (static_cast<char*>(own) - view.shared);
}

void sync_warp(void (*operation)(void* const*), void* payload, int site) {
  running.fiber->operation = operation;
  running.fiber->payload = payload;
  suspend(Wait::warp, site);
}

void start_copy(void* target, const void* source, int bytes) {
  running.fiber->copies.push_back({target, source, bytes, running.fiber->groups});
}

void group_copies() { ++running.fiber->groups; }

void wait_copies(int groups_left) {
  std::erase_if(running.fiber->copies, [&](const Copy& copy) {
    if (copy.group >= running.fiber->groups - groups_left) return false;
    std::memcpy(copy.target, copy.source, copy.bytes);
    return true;
  });
}

void fail(const char* problem) {
  running.problem = problem;
  suspend(Wait::finished, 0);
  __builtin_unreachable();
}

}  // namespace fused_gru::cuda::executor
