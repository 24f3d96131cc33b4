// Weights as they lie in their tensors: copying them into strips, or multiplying by them in place.
#pragma once

#include "matrix.h"
#include "rows.h"

namespace fused_gru::cpu {

// Copies rows into strips, multiplied by `mask` if there is one, and padded with zeros.
template <class T>
void copy_to_strips(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> mask,
                    Matrix<T> strips);

// Fills one strip with the transpose of `count` rows of weights, padded with zeros to a vector.
template <class T>
void transpose_to_strip(Matrix<T> weights, int count, int64_t depth, T* strip);

// Whether multiply_unpacked can read these weights.
template <class T>
bool is_readable(const Tensor& weights, int64_t depth) {
  const bool narrow = size_of(weights.dtype) == 2 && weights.stride[2] == 1 &&
                      reinterpret_cast<uintptr_t>(weights.data) % 2 == 0;
  return is_native<T>(weights) || (narrow && depth >= kLanes<T>);
}

// result = start + left * weights^T, for `columns` rows of weights as they lie. `left` is padded to
// whole vectors, and so is the result, with arbitrary values.
template <class T>
void multiply_unpacked(Matrix<T> left, int64_t rows, int64_t depth, const Tensor& weights,
                       int64_t columns, Matrix<T> start, Matrix<T> result);

// The same, given `left` as strips of `vectors` vectors of rows. With enough rows it is faster to
// transpose them and the result than the weights.
template <class T>
void multiply_across_rows(Matrix<T> left_strips, int64_t vectors, int64_t depth, Matrix<T> weights,
                          int64_t columns, Matrix<T> start, Matrix<T> result);

}  // namespace fused_gru::cpu
