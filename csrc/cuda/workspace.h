// What a pass has at hand on the host: its queue, scratch memory and matrix products.
#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

#include "planner.h"

namespace fused_gru::cuda {

// What Python knows and the arguments do not say. It sets them before each pass.
struct Settings {
  void* blas_handle = nullptr;  // on the current stream
  bool allow_tf32 = false;
  Choices choices;
};

inline thread_local Settings settings;
// Time loops that each family has run, and how many this thread has had refused. The self-check and
// the tests prove with them which one ran.
inline std::atomic<int64_t> loops_run[kFamilies];
inline thread_local int64_t loops_refused = 0;

// Row-major.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t pitch;
  bool transposed = false;

  Matrix from(int64_t row, int64_t column) const {
    return {static_cast<char*>(data) + (row * pitch + column) * size_of(dtype), dtype, pitch};
  }
  Matrix transpose() const { return {data, dtype, pitch, true}; }
};

// The sizes of a Tensor that is to be seen as outer * inner rows.
struct Extent {
  int64_t outer, inner, columns;

  int64_t rows() const { return outer * inner; }
  Tensor on(const Matrix& matrix) const {
    return {matrix.data, matrix.dtype, {inner * matrix.pitch, matrix.pitch, 1}};
  }
};

// Has torch's cuBLAS handle serve a pass, and then leaves it as torch expects it.
class BlasLoan {
 public:
  explicit BlasLoan(const Queue& queue);
  ~BlasLoan();
  BlasLoan(const BlasLoan&) = delete;

 private:
  void* const stream_;
  host::Buffer scratch_;
  int math_mode_;
};

// Memory goes back to torch's allocator with this object, for later work on the same stream.
class Workspace {
 public:
  Workspace(const Queue& queue, Precision precision) : queue(queue), precision(precision) {}

  const Queue queue;
  const Precision precision;

  Dtype operand_dtype() const { return storage_of(precision); }
  Dtype sum_dtype() const {
    return precision == Precision::float64 ? Dtype::float64 : Dtype::float32;
  }

  // Whether a time loop can write an output, or `read` its gradient, where it lies.
  bool suits_time_loop(const Tensor& tensor, bool read) const {
    const int64_t longest = std::max(tensor.stride[0], tensor.stride[1]);
    const bool whole_words =
        pitch_for(tensor.stride[0] | tensor.stride[1]) == (tensor.stride[0] | tensor.stride[1]);
    return tensor.dtype == operand_dtype() && longest <= kLongestStride && (whole_words || !read);
  }

  // Rows of operands in 16 bits start on a word.
  int64_t pitch_for(int64_t columns) const {
    return size_of(operand_dtype()) == 2 ? columns + columns % 2 : columns;
  }

  template <class T>
  T* allocate(int64_t count) {
    buffers_.push_back(runtime::allocate(count * sizeof(T), queue.device));
    return static_cast<T*>(buffers_.back().data);
  }

  Matrix matrix(int64_t rows, int64_t columns, Dtype dtype) {
    return {allocate<char>(rows * columns * size_of(dtype)), dtype, columns};
  }

  // The tensor's own memory, if cuBLAS can take it as it is.
  static std::optional<Matrix> in_place(const Tensor& tensor, const Extent& extent, Dtype dtype);

  // The tensor as an operand of products: a copy if need be, with zeros past `lengths`.
  Matrix operand(const Tensor& tensor, const Extent& extent, const Tensor& lengths = {});

  // Has compute(matrix) produce the tensor, if it is present.
  template <class Compute>
  void produce(const Tensor& tensor, const Extent& extent, const Compute& compute) {
    if (!tensor) return;
    const Dtype dtype = tensor.dtype == operand_dtype() ? tensor.dtype : sum_dtype();
    if (const auto own = in_place(tensor, extent, dtype)) return compute(*own);
    const Matrix result = matrix(extent.rows(), extent.columns, sum_dtype());
    compute(result);
    copy(extent.on(result), tensor, extent);
  }

  // An absent source is zeros.
  void copy(const Tensor& source, const Tensor& target, const Extent& extent,
            const Tensor& lengths = {}) const;

  // result (rows, columns) = left (rows, depth) * right (depth, columns), or += with `add`. It
  // needs a BlasLoan.
  void multiply(const Matrix& left, const Matrix& right, const Matrix& result, int64_t rows,
                int64_t columns, int64_t depth, bool add = false) const;

 private:
  std::vector<host::Buffer> buffers_;
};

}  // namespace fused_gru::cuda
