// Moves rows between tensors, of any dtype, strides and alignment, and padded scratch.
#pragma once

#include <utility>

#include "core/tensor.h"
#include "cpu/simd/matrix.h"
#include "cpu/simd/vector.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

template <class T>
constexpr Dtype kDtype = std::is_same_v<T, float> ? Dtype::float32 : Dtype::float64;

// Whether a tensor's elements can be read as T.
template <class T>
bool holds(const Tensor& tensor) {
  return tensor.dtype == kDtype<T> && reinterpret_cast<uintptr_t>(tensor.data) % sizeof(T) == 0;
}

// Whether its rows are plain arrays of T.
template <class T>
bool is_native(const Tensor& tensor) {
  return holds<T>(tensor) && tensor.stride[2] == 1;
}

// Whether they also end on a whole vector, as rows of scratch do.
template <class T>
bool is_padded(const Tensor& tensor, int64_t columns) {
  return is_native<T>(tensor) && columns % kLanes<T> == 0;
}

// With its last two dimensions exchanged.
inline Tensor transposed(Tensor tensor) {
  std::swap(tensor.stride[1], tensor.stride[2]);
  return tensor;
}

// The last two dimensions of a native tensor.
template <class T>
Matrix<T> in_place(const Tensor& tensor) {
  return {static_cast<T*>(tensor.data), tensor.stride[1]};
}

// Some rows of a tensor's last two dimensions: the first `count`, or those that `order` names.
struct Rows {
  Tensor tensor;
  int64_t count;
  const int64_t* order = nullptr;

  Rows part(int64_t first, int64_t size) const {
    return order ? Rows{tensor, size, order + first} : Rows{tensor.from(0, first, 0), size};
  }
  // Nothing, unless the rows are in order and their values adjacent.
  Prefetch prefetch(int64_t columns) const {
    if (!tensor || order || tensor.stride[2] != 1) return {};
    const int64_t size = size_of(tensor.dtype);
    const char* start = static_cast<const char*>(tensor.data);
    if (tensor.stride[1] == columns) return {start, 1, count * columns * size};
    return {start, count, columns * size, tensor.stride[1] * size};
  }
  int64_t offset(int64_t i) const { return (order ? order[i] : i) * tensor.stride[1]; }
};

// Pads each row of `to` to whole vectors with zeros. An absent tensor reads as zeros.
template <class T>
void read_rows(const Rows& from, int64_t columns, Matrix<T> to);

// The rows where they lie if they are plain arrays of T, and else a copy of them in `stage`.
template <class T>
Matrix<T> as_matrix(const Rows& rows, int64_t columns, Matrix<T> stage) {
  if (is_native<T>(rows.tensor) && !rows.order) return in_place<T>(rows.tensor);
  read_rows(rows, columns, stage);
  return stage;
}

// An absent tensor takes nothing.
template <class T>
void write_rows(Matrix<T> from, int64_t columns, const Rows& to);

void zero_rows(const Rows& rows, int64_t columns);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
