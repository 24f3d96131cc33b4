// Scratch memory: one allocation for a layer, carved into matrices.
#pragma once

#include "core/host.h"
#include "core/platform.h"
#include "cpu/simd/matrix.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace fused_gru::cpu::FUSED_GRU_ISA {

class Scratch {
 public:
  // Calls carve() twice: to measure what it takes, and then on real memory.
  //
  // Memory that `lasts` is rounded up to whole huge pages if it is near the size of an L2 cache.
  // Small pages land on the cache's sets at random, and then some sets overflow long before it is
  // full.
  template <class Carve>
  void allocate(Carve&& carve, bool lasts = false) {
    carve();
    if (used_ == 0) return;
    constexpr int64_t kPage = platform::kHugePage;
    const bool rounds = lasts && used_ >= kPage / 4;
    const int64_t bytes = rounds ? ceil_div(used_, kPage) * kPage : used_;
    buffer_ = host::allocate(bytes + rounds * kPage, {DeviceType::cpu, 0}, lasts);
    if (rounds) {
      buffer_.data =
          static_cast<char*>(buffer_.data) + -reinterpret_cast<uintptr_t>(buffer_.data) % kPage;
    }
    platform::prefer_huge_pages(buffer_.data, bytes);
    used_ = 0;
    carve();
  }

  // Uninitialised, on cache lines of its own.
  template <class T>
  T* take(int64_t count) {
    T* start =
        buffer_.data ? reinterpret_cast<T*>(static_cast<char*>(buffer_.data) + used_) : nullptr;
    used_ += ceil_div(count * sizeof(T), kCacheLine) * kCacheLine;
#ifdef __SANITIZE_ADDRESS__
    // Without a gap, running from one piece into the next would pass for a valid access.
    gap();
    if (start) {
      char* end = reinterpret_cast<char*>(start + count);
      ASAN_POISON_MEMORY_REGION(end, static_cast<char*>(buffer_.data) + used_ - end);
    }
#endif
    return start;
  }

  // Keeps what two threads write apart. Prefetchers run on past the end of a matrix, and would take
  // the other thread's lines away at every step.
  void gap() { used_ += 4096; }

  // Rows are padded to whole vectors. They also avoid a pitch of many whole cache lines, which
  // would put a column in a few sets of the L1 cache.
  template <class T>
  Matrix<T> matrix(int64_t rows, int64_t columns) {
    int64_t bytes = vectors_for<T>(columns) * kVectorBytes;
    if (bytes % (4 * kCacheLine) == 0) bytes += kCacheLine;
    const int64_t pitch = bytes / sizeof(T);
    return {take<T>(rows * pitch), pitch};
  }

  void touch() const {
#ifndef __SANITIZE_ADDRESS__  // the gaps are poisoned
    std::memset(buffer_.data, 0, used_);
#endif
  }

  // Hands the memory to an owner that outlives this object.
  host::Buffer release() { return std::move(buffer_); }

 private:
  host::Buffer buffer_;
  int64_t used_ = 0;
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
