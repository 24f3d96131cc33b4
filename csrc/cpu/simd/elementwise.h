// Elementwise loops over matrices of one shape, a few registers at a time.
#pragma once

#include "cpu/simd/matrix.h"
#include "cpu/simd/vector.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// The same N registers of each matrix: one below the other (kDown), or side by side. Scratch rows
// are padded to whole vectors and take load and store; other rows take the exact versions.
template <class T, int N, bool kDown>
struct Elements {
  using V = Vec<T, N>;
  using S = Simd<T>;

  int64_t row, column;
  int64_t columns;  // of the whole matrix

  FUSED_GRU_INLINE V load(Matrix<T> matrix) const {
    return V::from([&](int i) FUSED_GRU_LAMBDA { return S::load(address(matrix, i)); });
  }

  FUSED_GRU_INLINE void store(Matrix<T> matrix, V value) const {
    unrolled<N>([&](int i) FUSED_GRU_LAMBDA { S::store(address(matrix, i), value.at[i]); });
  }

  // Zero past the last column. These two take a Matrix or a Striped.
  template <class View>
  FUSED_GRU_INLINE V load_exact(View view) const {
    if (whole()) return V::from([&](int i) FUSED_GRU_LAMBDA { return S::load(address(view, i)); });
    return V::from([&](int i) FUSED_GRU_LAMBDA { return S::load(address(view, i), lanes(i)); });
  }

  template <class View>
  FUSED_GRU_INLINE void store_exact(View view, V value) const {
    if (whole()) {
      return unrolled<N>([&](int i) FUSED_GRU_LAMBDA { S::store(address(view, i), value.at[i]); });
    }
    unrolled<N>([&](int i) FUSED_GRU_LAMBDA { S::store(address(view, i), value.at[i], lanes(i)); });
  }

  // Into a matrix whose rows are panels: see gemm/product.h.
  FUSED_GRU_INLINE void store_in_panels(Matrix<T> panels, V value) const {
    T* first = panels[static_cast<uint64_t>(column) / kLanes<T>] + row * kLanes<T>;
    const int64_t stride = kDown ? kLanes<T> : panels.pitch;
    unrolled<N>([&](int i) FUSED_GRU_LAMBDA { S::store(first + i * stride, value.at[i]); });
  }

  // Applies a dropout mask, if there is one.
  FUSED_GRU_INLINE V masked(V value, Matrix<T> mask) const {
    return mask ? value * load(mask) : value;
  }

  // Zeroes the lanes past the last column.
  FUSED_GRU_INLINE V trimmed(V value) const {
    if (whole()) return value;
    return V::from([&](int i) FUSED_GRU_LAMBDA {
      return S::first_lanes(lanes(i)) ? value.at[i] : typename S::Register{};
    });
  }

  // Adds to a padded row of column sums.
  FUSED_GRU_INLINE void accumulate(T* sums, V value) const {
    if constexpr (kDown) {
      unrolled<N - 1>([&](int i) FUSED_GRU_LAMBDA { value.at[0] += value.at[i + 1]; });
      S::store(sums + column, S::load(sums + column) + value.at[0]);
    } else {
      store({sums, 0}, load({sums, 0}) + value);
    }
  }

 private:
  static constexpr int kWidth = (kDown ? 1 : N) * kLanes<T>;

  FUSED_GRU_INLINE bool whole() const { return __builtin_expect(column + kWidth <= columns, 1); }
  FUSED_GRU_INLINE int lanes(int i) const {
    return kDown || i == N - 1 ? columns - column - (kWidth - kLanes<T>) : kLanes<T>;
  }
  template <class View>
  FUSED_GRU_INLINE T* address(View view, int i) const {
    return kDown ? view.at(row + i, column) : view.at(row, column + i * kLanes<T>);
  }
};

constexpr int kInterleave = 4;

// Calls body(elements) on groups of elements that cover a matrix.
template <class T, class Body>
FUSED_GRU_INLINE void elementwise(int64_t rows, int64_t columns, const Body& body) {
  int64_t row = 0;
  for (; row + kInterleave <= rows; row += kInterleave) {
    for (int64_t column = 0; column < columns; column += kLanes<T>) {
      body(Elements<T, kInterleave, true>{row, column, columns});
    }
  }
  for (; row < rows; ++row) {
    int64_t column = 0;
    for (; column + (kInterleave - 1) * kLanes<T> < columns; column += kInterleave * kLanes<T>) {
      body(Elements<T, kInterleave, false>{row, column, columns});
    }
    for (; column < columns; column += kLanes<T>) body(Elements<T, 1, true>{row, column, columns});
  }
}

template <class T>
FUSED_GRU_INLINE void copy_rows(Matrix<T> from, Matrix<T> to, int64_t rows, int64_t columns) {
  elementwise<T>(rows, columns, [=](auto at) FUSED_GRU_LAMBDA { at.store(to, at.load(from)); });
}

template <class T>
void add_rows(Matrix<T> to, Matrix<T> from, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t k = 0; k < columns; k += kLanes<T>) {
      Simd<T>::store(to[i] + k, Simd<T>::load(to[i] + k) + Simd<T>::load(from[i] + k));
    }
  }
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
