// csrc/cuda/device/primitives.h on the host executor. See there for what each one does.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstring>

#include "executor.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__

namespace fused_gru::cuda {

static const executor::Index& threadIdx = executor::view.thread;
static const executor::Index& blockIdx = executor::view.block;
static const executor::Index& blockDim = executor::view.threads;
static const executor::Index& gridDim = executor::view.blocks;

template <class Arguments>
bool launch(const Queue&, void (*kernel)(Arguments), const Launch& shape, Arguments arguments) {
  static_assert(sizeof(Arguments) <= 4096, "a kernel's arguments may take 4 KB");
  return executor::run(shape, [&] { kernel(arguments); });
}

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(executor::view.shared);
}

inline void sync_block(int site = __builtin_LINE()) { executor::sync_block(site); }

struct Arrival {};

inline Arrival arrive_grid() {
  executor::sync_block(-1);
  executor::arrive(true);
  return {};
}

inline void wait_grid(Arrival) {
  executor::wait_for_arrivals();
  executor::sync_block(-2);
}

template <class T>
void load_if(bool wanted, uint32_t& bits, const T* global) {
  if (wanted) bits = 0, std::memcpy(&bits, global, sizeof(T));
}

template <class T>
void store_if(bool wanted, T* global, uint32_t bits) {
  if (wanted) std::memcpy(global, &bits, sizeof(T));
}

inline int opaque(int value) { return value; }

template <class T>
T fresh(T value) {
  return value;
}

template <class T>
T shuffle_xor(T value, int lanes, int site = __builtin_LINE()) {
  struct Lane {
    T given, taken;
    int lanes;
  } own{value, value, lanes};
  const auto exchange = [](void* const* all) {
    for (int i = 0; i < 32; ++i) {
      Lane& lane = *static_cast<Lane*>(all[i]);
      lane.taken = static_cast<Lane*>(all[i ^ lane.lanes])->given;
    }
  };
  executor::sync_warp(exchange, &own, site);
  return own.taken;
}

// Only the value arrives. The rest of its word stays NaN.
template <class T>
void start_copy_if(bool wanted, uint32_t* shared, const T* global) {
  if (!wanted) return;
  *shared = ~0u;
  char* target = reinterpret_cast<char*>(shared) + reinterpret_cast<uintptr_t>(global) % 4;
  if (executor::machine.limits.architecture >= 80)
    return executor::start_copy(target, global, sizeof(T));
  std::memcpy(target, global, sizeof(T));
}

using executor::group_copies;

template <int kLeft>
void wait_copies() {
  executor::wait_copies(kLeft);
}

inline float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value; }
inline float fast_exp2(float value) { return flushed(std::exp2(value)); }
inline float fast_reciprocal(float value) { return flushed(1 / flushed(value)); }

inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline float from_float16(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint16_t to_float16(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

inline uint16_t to_bfloat16(float value) {
  const uint32_t bits = bits_of(value), below = bits & 0xffff;
  if (std::isnan(value)) return 0x7fff;
  return (bits >> 16) + (below > 0x8000 || (below == 0x8000 && bits & 0x10000));
}

inline uint32_t rounded_to_tf32(float value) {
  return std::isnan(value) ? 0x7fffe000 : (bits_of(value) + 0x1000) & 0xffffe000;
}

inline void require_sm_80() {
  if (executor::machine.limits.architecture < 80) executor::fail("an instruction needs sm_80");
}

inline uint32_t to_tf32(float value) {
  require_sm_80();
  return rounded_to_tf32(value);
}

// mma.m16n8k16 on 16-bit values and mma.m16n8k8 on tf32, with the index formulas of the PTX
// manual's "Matrix Fragments" sections. The manual leaves the sum's rounding open; this truncates
// it, as measurements of tensor cores find.
template <int kPerWord, float (*kElement)(uint32_t word, int index)>
void simulate_mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Lane {
    float* c;
    const uint32_t* a;
    uint32_t b[2];
  } own{c, a, {b0, b1}};
  const auto multiply = [](void* const* all) {
    constexpr int kDepth = 8 * kPerWord;
    double left[16][kDepth], right[8][kDepth];
    for (int lane = 0; lane < 32; ++lane) {
      const Lane& from = *static_cast<Lane*>(all[lane]);
      const int group = lane >> 2, thread = lane % 4;
      for (int i = 0; i < 4 * kPerWord; ++i) {
        const bool upper = kPerWord == 2 ? i < 2 || (4 <= i && i < 6) : i == 0 || i == 2;
        const int column =
            kPerWord == 2 ? thread * 2 + (i & 1) + (i >= 4 ? 8 : 0) : thread + (i >= 2 ? 4 : 0);
        left[upper ? group : group + 8][column] = kElement(from.a[i / kPerWord], i % kPerWord);
      }
      for (int i = 0; i < 2 * kPerWord; ++i) {
        const int row = kPerWord == 2 ? thread * 2 + (i & 1) + (i >= 2 ? 8 : 0) : thread + 4 * i;
        right[group][row] = kElement(from.b[i / kPerWord], i % kPerWord);
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        float& result = static_cast<Lane*>(all[lane])->c[i];
        const int row = (lane >> 2) + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + (i & 1);
        double sum = result;
        for (int k = 0; k < kDepth; ++k) sum += left[row][k] * right[column][k];
        result = sum;
        if (std::abs(result) > std::abs(sum)) result = float_of(bits_of(result) - 1);
      }
    }
  };
  executor::sync_warp(multiply, &own, -1);
}

inline float float16_in(uint32_t word, int index) { return from_float16(word >> (16 * index)); }
inline float bfloat16_in(uint32_t word, int index) { return float_of(word >> (16 * index) << 16); }
inline float tf32_in(uint32_t word, int) { return float_of(word & 0xffffe000); }

inline void mma_float16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simulate_mma<2, float16_in>(c, a, b0, b1);
}

inline void mma_bfloat16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_sm_80();
  simulate_mma<2, bfloat16_in>(c, a, b0, b1);
}

inline void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_sm_80();
  simulate_mma<1, tf32_in>(c, a, b0, b1);
}

inline void arrive_cluster() { executor::arrive(false); }
inline void wait_cluster() { executor::wait_for_arrivals(); }

// What the executor keeps in the 8 bytes of an mbarrier.
struct Counter {
  int32_t bytes;  // expected and not yet here; negative if they come first
  uint8_t parity;
  uint8_t expects, unopened;  // shared memory starts with all bits set

  static Counter& at(void* address) {
    Counter& counter = *static_cast<Counter*>(address);
    if (counter.unopened) executor::fail("a counter is used before it is opened");
    return counter;
  }

  void add(int change) {
    bytes += change;
    if (expects && bytes == 0) expects = false, parity ^= 1;
  }
};

inline void open_counter(uint64_t* counter) { *counter = 0; }

inline void expect_bytes(uint64_t* address, int bytes) {
  Counter& counter = Counter::at(address);
  if (counter.expects) executor::fail("bytes are expected twice in one phase");
  counter.expects = true;
  counter.add(bytes);
}

inline void wait_counter(uint64_t* counter, int parity) {
  while (Counter::at(counter).parity == parity) executor::let_others_run();
}

inline void send_to_block(int block, void* target, const uint32_t (&words)[4], uint64_t* counter) {
  std::memcpy(executor::in_block(block, target), words, sizeof words);
  Counter::at(executor::in_block(block, counter)).add(-int{sizeof words});
}

}  // namespace fused_gru::cuda
