// Weights in the layout of their tensors: multiplying by them in place, or copying them into
// panels.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/simd/rows.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// Copies rows into panels, multiplied by `mask` if there is one, and padded with zeros.
template <class T>
void copy_to_panels(Striped<T> from, int64_t rows, int64_t columns, Matrix<T> mask,
                    Matrix<T> panels);

// Fills one panel with the transpose of `count` rows of weights, padded with zeros to a vector.
template <class T>
void transpose_to_panel(Matrix<T> weights, int count, int64_t k_size, T* panel);

// Whether a tensor has contiguous rows of 16-bit values, which start at multiples of `alignment`.
inline bool has_narrow_rows(const Tensor& tensor, size_t alignment) {
  return size_of(tensor.dtype) == 2 && tensor.stride[2] == 1 &&
         (tensor.stride[1] * 2 | reinterpret_cast<uintptr_t>(tensor.data)) % alignment == 0;
}

// Whether multiply_in_place can read these weights.
template <class T>
bool is_readable(const Tensor& weights, int64_t k_size) {
  return is_native<T>(weights) || (has_narrow_rows(weights, 2) && k_size >= kLanes<T>);
}

// A tensor's rows as B, with the product that reads its dtype. Only whole vectors may be read.
template <class T>
struct RowsAsB {
  const Gemm<T>* gemm = nullptr;  // null if no product can
  MatrixB<T> b = {};

  explicit RowsAsB(const Tensor& tensor) {
    if (is_native<T>(tensor)) {
      gemm = &gemm_for<T>(GemmFormat::native), b = by_rows(in_place<T>(tensor));
    } else if (has_narrow_rows(tensor, sizeof(T))) {
      gemm = &gemm_for<T>(tensor.dtype == Dtype::float16 ? GemmFormat::float16_weights
                                                         : GemmFormat::bfloat16_weights);
      b = {static_cast<const T*>(tensor.data), tensor.stride[1] / 2, gemm->width};
    }
  }
};

// result = start + a * weights^T, for `columns` rows of weights. `a` is padded to
// whole vectors, and so is the result, with arbitrary values.
template <class T>
void multiply_in_place(Matrix<T> a, int64_t rows, int64_t k_size, const Tensor& weights,
                       int64_t columns, Matrix<T> start, Matrix<T> result);

// The same, given `a` as panels of `vectors` vectors of rows. With enough rows it is faster to
// transpose them and the result than the weights.
template <class T>
void multiply_across_rows(Matrix<T> a_panels, int64_t vectors, int64_t k_size, Matrix<T> weights,
                          int64_t columns, Matrix<T> start, Matrix<T> result);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
