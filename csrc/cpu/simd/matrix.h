// Views of row-major memory, and prefetching them.
#pragma once

#include <algorithm>

#include "cpu/simd/vector.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

constexpr int64_t kCacheLine = 64;

// Rows that lie `pitch` values apart. A pitch of 0 repeats one row.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t pitch = 0;

  explicit operator bool() const { return data != nullptr; }
  T* operator[](int64_t row) const { return data + row * pitch; }
  FUSED_GRU_INLINE T* at(int64_t row, int64_t column) const { return data + row * pitch + column; }
  Matrix from(int64_t row, int64_t column) const {
    return {data ? data + row * pitch + column : nullptr, pitch};
  }
};

// A matrix whose columns may be cut into stripes: see core/saved.h. No vector spans two.
template <class T>
struct Striped {
  T* data = nullptr;
  int64_t pitch = 0;
  int64_t stripe_pitch = kStripeWidth;  // the default makes it an ordinary matrix
  int64_t first = 0;                    // the column that counts as 0

  static Striped of(Matrix<T> matrix) { return {matrix.data, matrix.pitch}; }
  explicit operator bool() const { return data != nullptr; }
  FUSED_GRU_INLINE T* at(int64_t row, int64_t column) const {
    const uint64_t place = first + column;
    return data + row * pitch + place / kStripeWidth * stripe_pitch + place % kStripeWidth;
  }
};

// Memory that will be needed soon: `runs` runs of `bytes`, `pitch` bytes apart.
struct Prefetch {
  const char* run = nullptr;
  int64_t runs = 0, bytes = 0, pitch = 0;
  bool for_writing = false;  // takes the lines from other cores at once, not again at the store
  int64_t fetched = 0;       // of the current run

  // Prefetches the next `amount` bytes.
  FUSED_GRU_INLINE void fetch(int64_t amount) {
    while (runs > 0 && amount > 0) {
      const int64_t end = std::min(bytes, fetched + amount);
      int64_t next = fetched;
      for (; next < end; next += kCacheLine)
        for_writing ? __builtin_prefetch(run + next, 1) : __builtin_prefetch(run + next, 0, 2);
      amount -= next - fetched;
      fetched = next;
      if (next >= bytes) fetched = 0, run += pitch, --runs;
    }
  }
};

// Asks for some rows all at once. Lines that another core has written then travel side by side.
template <class T>
FUSED_GRU_INLINE void prefetch_rows(Matrix<T> matrix, int64_t rows, int64_t columns) {
  constexpr int64_t kSize = sizeof(T);
  Prefetch{reinterpret_cast<const char*>(matrix.data), rows, columns * kSize, matrix.pitch * kSize}
      .fetch(INT64_MAX / 2);
}

// Consecutive columns that start on a vector boundary.
template <class T>
struct Columns {
  int64_t first, count;

  // Share `index` of `shares` in `total` columns.
  static Columns share(int64_t total, int index, int shares) {
    if (shares == 1) return {0, total};
    const auto edge = [&](int i) {
      return std::min(vectors_for<T>(total) * i / shares * kLanes<T>, total);
    };
    return {edge(index), edge(index + 1) - edge(index)};
  }

  int64_t vectors() const { return vectors_for<T>(count); }
  int64_t padded() const { return vectors() * kLanes<T>; }
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
