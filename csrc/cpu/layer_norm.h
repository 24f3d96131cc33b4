// Layer norm over the units of one gate, in place, forward and backward.
#pragma once

#include "core/norm.h"
#include "cpu/simd/activations.h"
#include "cpu/simd/elementwise.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// What the forward pass keeps of one gate at one step; absent in inference.
template <class T>
struct SavedNorm {
  Striped<T> normalised;  // (rows, H): zero mean, unit variance
  // Layer norm's scales for the way back, (rows, 1); or batch norm's variances, (1, H).
  Matrix<T> statistic;
};

namespace detail {

// Calls body(elements) with the first vector of each group of rows.
template <class T, class Body>
FUSED_GRU_INLINE void for_each_band(int64_t rows, int64_t columns, const Body& body) {
  int64_t row = 0;
  for (; row + kInterleave <= rows; row += kInterleave) {
    body(Elements<T, kInterleave, true>{row, 0, columns});
  }
  for (; row < rows; ++row) body(Elements<T, 1, true>{row, 0, columns});
}

// Register i of the result holds, in every lane, the mean of register i over `columns` values.
template <class T, int N>
FUSED_GRU_INLINE Vec<T, N> mean_of(Vec<T, N> sums, int64_t columns) {
  return Vec<T, N>::from([&](int i) FUSED_GRU_LAMBDA {
    return Simd<T>::broadcast(Simd<T>::sum(sums.at[i]) / columns);
  });
}

}  // namespace detail

template <class T>
void layer_norm(Matrix<T> values, int64_t rows, int64_t units, T* gain, SavedNorm<T> saved) {
  detail::for_each_band<T>(rows, units, [=](auto at) FUSED_GRU_LAMBDA {
    using V = typename decltype(at)::V;
    V sums = 0, squares = 0;
    for (at.column = 0; at.column < units; at.column += kLanes<T>) {
      sums = sums + at.trimmed(at.load(values));
    }
    const V mean = detail::mean_of(sums, units);
    for (at.column = 0; at.column < units; at.column += kLanes<T>) {
      const V centred = at.trimmed(at.load(values) - mean);
      squares = fma(centred, centred, squares);
    }
    const V scale = V::from([&](int i) FUSED_GRU_LAMBDA {
      const T variance = Simd<T>::sum(squares.at[i]) / units;
      if (saved.statistic) *saved.statistic[at.row + i] = norm::backward_scale(variance);
      return Simd<T>::broadcast(norm::scale(variance));
    });
    for (at.column = 0; at.column < units; at.column += kLanes<T>) {
      const V normalised = (at.load(values) - mean) * scale;
      if (saved.normalised) at.store_exact(saved.normalised, normalised);
      at.store(values, normalised * at.load({gain, 0}));
    }
  });
}

// Turns the gradient of N(v) into that of v, and adds to the gain's. `gain` is padded with zeros.
template <class T>
void layer_norm_backward(Matrix<T> grads, int64_t rows, int64_t units, T* gain, T* grad_gain,
                         SavedNorm<T> saved) {
  detail::for_each_band<T>(rows, units, [=](auto at) FUSED_GRU_LAMBDA {
    using V = typename decltype(at)::V;
    V sums = 0, products = 0;
    for (at.column = 0; at.column < units; at.column += kLanes<T>) {
      const V grad = at.load(grads), normalised = at.load_exact(saved.normalised);
      const V grad_normalised = grad * at.load({gain, 0});
      at.accumulate(grad_gain, grad * normalised);
      at.store(grads, grad_normalised);
      sums = sums + grad_normalised;
      products = fma(grad_normalised, normalised, products);
    }
    const V mean = detail::mean_of(sums, units), mean_product = detail::mean_of(products, units);
    const V scale = V::from(
        [&](int i) FUSED_GRU_LAMBDA { return Simd<T>::broadcast(*saved.statistic[at.row + i]); });
    for (at.column = 0; at.column < units; at.column += kLanes<T>) {
      const V normalised = at.load_exact(saved.normalised);
      at.store(grads, norm::backward(at.load(grads), normalised, mean, mean_product, scale));
    }
  });
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
