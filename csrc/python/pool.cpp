#include "python/pool.h"

#include <list>
#include <mutex>
#include <utility>

#include "core/platform.h"
#include "python/dlpack.h"

#ifndef _WIN32
#include <pthread.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace fused_gru {
namespace {

struct Block {
  host::Buffer memory;
  int64_t bytes;
};

// Blocks move between lists, so releasing one allocates nothing and cannot throw.
using Blocks = std::list<Block>;

struct Idle {
  std::mutex mutex;
  Blocks blocks;  // in the order of their release
  int64_t bytes = 0;

  void move_to(Blocks& other, Blocks::iterator block) {
    bytes -= block->bytes;
    other.splice(other.end(), blocks, block);
  }
};

// Never destroyed, because a tensor may outlive static objects.
Idle& idle = *new Idle;

#ifndef _WIN32
// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] { idle.mutex.lock(); }, [] { idle.mutex.unlock(); }, [] { idle.mutex.unlock(); });
#endif

// Moves the smallest block that suits into `taken`. If none does, it frees those that are too
// small, so that a growing size leaves no trail of them.
void find(int64_t bytes, Blocks& taken) {
  Blocks outgrown;
  const std::lock_guard lock(idle.mutex);
  const auto end = idle.blocks.end();
  auto best = end;
  for (auto block = idle.blocks.begin(); block != end; ++block) {
    const bool suits = block->bytes >= bytes && block->bytes / 2 <= bytes;
    if (suits && (best == end || block->bytes <= best->bytes)) best = block;
  }
  if (best != end) return idle.move_to(taken, best);
  for (auto next = idle.blocks.begin(); next != end;) {
    if (const auto block = next++; block->bytes < bytes) idle.move_to(outgrown, block);
  }
}

void release(void* owned) {
  const std::unique_ptr<Blocks> own(static_cast<Blocks*>(owned));
  if (own->front().bytes > python::pool::kMaxIdleBytes) return;
  const std::lock_guard lock(idle.mutex);
  idle.bytes += own->front().bytes;
  idle.blocks.splice(idle.blocks.end(), *own);
  while (idle.bytes > python::pool::kMaxIdleBytes) idle.move_to(*own, idle.blocks.begin());
}

}  // namespace

host::Buffer python::pool::take(int64_t bytes) {
  auto own = std::make_unique<Blocks>();
  find(bytes, *own);
  if (own->empty()) {
    own->push_back({dlpack::allocate(bytes, {DeviceType::cpu, 0}), bytes});
    platform::expect_allocations_of(bytes);
  }
  void* data = own->front().memory.data;
#ifdef __SANITIZE_ADDRESS__
  ASAN_POISON_MEMORY_REGION(data, own->front().bytes);
  ASAN_UNPOISON_MEMORY_REGION(data, bytes);
#endif
  return {data, {own.release(), release}};
}

int64_t python::pool::clear() {
  Blocks all;
  const std::lock_guard lock(idle.mutex);
  all.swap(idle.blocks);
  return std::exchange(idle.bytes, 0);
}

host::Buffer host::allocate(int64_t bytes, Device device, bool lasts) {
  const bool on_cpu = device.type == DeviceType::cpu;
  // malloc keeps these by itself.
  constexpr int64_t kSmall = 64 << 10;
  if (on_cpu && bytes <= kSmall) return allocate_on_heap(bytes);
  return on_cpu && !lasts ? python::pool::take(bytes) : python::dlpack::allocate(bytes, device);
}

}  // namespace fused_gru
