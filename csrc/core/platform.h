// What differs between operating systems and processor families, apart from vector instructions.
#pragma once

#include <cstdint>

namespace fused_gru::platform {

// The size of one core's L2 cache, or a typical one if the system does not tell.
int64_t l2_bytes();

// The machine's physical memory, or the limit of a container if that is less.
int64_t memory_bytes();

constexpr int64_t kHugePage = 2 << 20;

// First touching a large buffer costs 20 times as much as filling it, unless its pages are huge.
void prefer_huge_pages(void* data, int64_t bytes);

// Has malloc keep released blocks of up to this size, as it would if one had been freed. glibc
// learns its thresholds from those, up to 32 MB, and never sees a block that a pool holds on to.
void expect_allocations_of(int64_t bytes);

// What this processor can run, and the system has turned on.
struct Features {
  bool avx2;      // with FMA and F16C
  bool avx512;    // F, VL, BW and DQ
  bool int8_dot;  // dot products of bytes: AVX-VNNI, or those of ARMv8.2
  bool avx512_int8_dot, avx512_bfloat16;
  bool amd;
};

const Features& features();

// Tells the processor that this thread is spinning.
void pause();

// Flushes denormals to zero on this thread while it lives. Vanishing gradients pass through them,
// and each one costs over 100 cycles on Intel.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;

 private:
  const uint64_t before_;
};

}  // namespace fused_gru::platform
