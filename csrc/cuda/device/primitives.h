// Everything that the kernels ask of the hardware. The tests compile the same kernels against a
// second body of this header, tests/native/cuda/primitives.h.
#pragma once

#include <cooperative_groups.h>

#include <cstdint>

#include "runtime.h"

namespace fused_gru::cuda {

// False if the device refuses a cooperative launch, which then has not run.
bool launch_kernel(const Queue& queue, const void* kernel, const Launch& shape, void* arguments);

template <class Arguments>
bool launch(const Queue& queue, void (*kernel)(Arguments), const Launch& shape,
            Arguments arguments) {
  return launch_kernel(queue, reinterpret_cast<const void*>(kernel), shape, &arguments);
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return reinterpret_cast<T*>(bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void sync_block() { __syncthreads(); }

// The two halves of cooperative groups' grid.sync(). What any thread wrote before arriving, every
// thread sees after waiting. Each half is also a barrier for the block.
using Arrival = cooperative_groups::grid_group::arrival_token;

__device__ __forceinline__ Arrival arrive_grid() {
  return cooperative_groups::this_grid().barrier_arrive();
}

__device__ __forceinline__ void wait_grid(Arrival arrival) {
  cooperative_groups::this_grid().barrier_wait(static_cast<Arrival&&>(arrival));
}

// With a condition in C++, nvcc would branch around each access of a time loop, which takes longer
// than the step's arithmetic.
#define FUSED_GRU_IF(operand, instruction) \
  "{ .reg .pred wanted; setp.ne.b32 wanted, " operand ", 0; @wanted " instruction "; }"

// T has 16 or 32 bits.
template <class T>
__device__ __forceinline__ void load_if(bool wanted, uint32_t& bits, const T* global) {
  if constexpr (sizeof(T) == 2) {
    asm volatile(FUSED_GRU_IF("%2", "ld.global.u16 %0, [%1]")
                 : "+r"(bits)
                 : "l"(global), "r"(int{wanted}));
  } else {
    asm volatile(FUSED_GRU_IF("%2", "ld.global.b32 %0, [%1]")
                 : "+r"(bits)
                 : "l"(global), "r"(int{wanted}));
  }
}

template <class T>
__device__ __forceinline__ void store_if(bool wanted, T* global, uint32_t bits) {
  if constexpr (sizeof(T) == 2) {
    asm volatile(FUSED_GRU_IF("%2", "st.global.b16 [%0], %1")::"l"(global),
                 "h"(static_cast<uint16_t>(bits)), "r"(int{wanted}));
  } else {
    asm volatile(FUSED_GRU_IF("%2", "st.global.b32 [%0], %1")::"l"(global), "r"(bits),
                 "r"(int{wanted}));
  }
}

// The same value, which the compiler then keeps in a register: it cannot work it out again. All
// lanes must come here.
__device__ __forceinline__ int opaque(int value) {
  return __shfl_sync(0xffffffff, value, threadIdx.x % 32);
}

// The same address, which the compiler must then use as it is, and not form in some other way.
template <class T>
__device__ __forceinline__ T* fresh(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(0xffffffff, value, lanes);
}

// Starts a copy from global to shared memory, of the aligned word that a value lies in. The value
// keeps its place in the word.
template <class T>
__device__ __forceinline__ void start_copy_if(bool wanted, uint32_t* shared, const T* global) {
  const auto word = reinterpret_cast<uintptr_t>(global) & ~uintptr_t{sizeof(T) == 2 ? 3 : 0};
#if __CUDA_ARCH__ >= 800
  asm volatile(
      FUSED_GRU_IF("%2", "cp.async.ca.shared.global [%0], [%1], 4")::"r"(shared_address(shared)),
      "l"(word), "r"(int{wanted})
      : "memory");
#else
  if (wanted) *shared = *reinterpret_cast<const uint32_t*>(word);
#endif
}

// The copies that this thread has started since the last call become a group.
__device__ __forceinline__ void group_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all its groups but the last `kLeft`.
template <int kLeft>
__device__ __forceinline__ void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
#endif
}

// Within 2 ulp, with denormals flushed to zero.
__device__ __forceinline__ float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ uint32_t bits_of(float value) { return __float_as_uint(value); }
__device__ __forceinline__ float float_of(uint32_t bits) { return __uint_as_float(bits); }

__device__ __forceinline__ float from_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// These round to nearest: ties go to even, but for tf32 away from zero.
__device__ __forceinline__ uint16_t to_float16(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ uint16_t to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t bits = bits_of(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// From here on, what needs sm_80 traps on older code. The planner never asks for it there.
__device__ __forceinline__ uint32_t to_tf32([[maybe_unused]] float value) {
  uint32_t bits = 0;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  __trap();
#endif
  return bits;
}

// A warp adds A (16 rows of 8 words) times B (8 columns of 8 words) to C. A word holds one tf32 or
// two 16-bit values. With g = lane / 4 and t = lane % 4, a lane has
//   a[0]: row g, word t       a[2]: row g, word t + 4       b0: column g, word t
//   a[1]: row g + 8, word t   a[3]: row g + 8, word t + 4   b1: column g, word t + 4
//   c[0], c[1]: row g, columns 2t and 2t + 1;  c[2], c[3]: the same of row g + 8
__device__ __forceinline__ void mma_float16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                            uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

__device__ __forceinline__ void mma_bfloat16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// Ignores the low 13 bits of each word.
__device__ __forceinline__ void mma_tf32(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// Clusters need sm_90, and the planner never asks for them on older code.
#if __CUDA_ARCH__ >= 900
#define FUSED_GRU_SM_90(...) asm volatile(__VA_ARGS__)
#else
#define FUSED_GRU_SM_90(...) __trap()
#endif

// The two halves of a barrier for all threads of a cluster, which orders memory as the grid's does.
__device__ __forceinline__ void arrive_cluster() {
  FUSED_GRU_SM_90("barrier.cluster.arrive;" :: : "memory");
}

__device__ __forceinline__ void wait_cluster() {
  FUSED_GRU_SM_90("barrier.cluster.wait;" :: : "memory");
}

// A counter of bytes in shared memory: PTX's mbarrier. Each of its phases ends when one thread has
// said how many bytes to expect, and as many have arrived. Other blocks may use it after a barrier.
__device__ __forceinline__ void open_counter([[maybe_unused]] uint64_t* counter) {
  FUSED_GRU_SM_90(
      "mbarrier.init.shared::cta.b64 [%0], 1;"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(counter)) : "memory");
}

__device__ __forceinline__ void expect_bytes([[maybe_unused]] uint64_t* counter,
                                             [[maybe_unused]] int bytes) {
  FUSED_GRU_SM_90(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(counter)),
      "r"(bytes) : "memory");
}

// Waits for the end of a phase, the first of which has parity 0. Its bytes can then be read.
__device__ __forceinline__ void wait_counter([[maybe_unused]] uint64_t* counter,
                                             [[maybe_unused]] int parity) {
  FUSED_GRU_SM_90(
      "{ .reg .pred ended;"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], %1;"
      "@!ended bra again; }" ::"r"(shared_address(counter)),
      "r"(parity) : "memory");
}

// Writes to a block of this cluster, and counts the bytes there. `target` and `counter` are the
// same places in this block's own shared memory.
__device__ __forceinline__ void send_to_block([[maybe_unused]] int block,
                                              [[maybe_unused]] void* target,
                                              [[maybe_unused]] const uint32_t (&words)[4],
                                              [[maybe_unused]] uint64_t* counter) {
  FUSED_GRU_SM_90(
      "{ .reg .b32 target, counter;"
      "mapa.shared::cluster.u32 target, %1, %0;"
      "mapa.shared::cluster.u32 counter, %2, %0;"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [target], {%3, %4, %5, %6}, [counter]; }" ::"r"(block),
      "r"(shared_address(target)), "r"(shared_address(counter)), "r"(words[0]), "r"(words[1]),
      "r"(words[2]), "r"(words[3]) : "memory");
}

}  // namespace fused_gru::cuda
