#include "workspace.h"

#include <stdexcept>

namespace fused_gru::cuda {
namespace {

// cuBLAS's enumerations. Toolkits need not have its headers, and torch brings the library.
constexpr int kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBfloat16 = 14;   // cudaDataType
constexpr int kCompute32 = 68, kCompute64 = 70, kCompute32FastTf32 = 77;  // cublasComputeType_t
constexpr int kDefaultAlgorithm = -1;                                     // cublasGemmAlgo_t
constexpr int kDisallowReducedPrecisionReduction = 16;                    // cublasMath_t

int type_of(const Matrix& matrix) {
  constexpr int kTypes[] = {kFloat16, kBfloat16, kFloat32, kFloat64};
  return kTypes[static_cast<int>(matrix.dtype)];
}

void check(int status) {
  if (status != 0) throw std::runtime_error("cuBLAS error in fused_gru: " + std::to_string(status));
}

const BlasLibrary& blas() {
  static const BlasLibrary library = runtime::find_blas();
  return library;
}

}  // namespace

BlasLoan::BlasLoan(const Queue& queue) : stream_(queue.stream) {
  // Without scratch of its own, cuBLAS shares a pool among streams, and results stop repeating.
  // These are the sizes that its manual recommends.
  const int bytes = queue.limits.architecture >= 90 ? 32 << 20 : 4 << 20;
  scratch_ = runtime::allocate(bytes, queue.device);
  // The handle is this thread's own. Its mode follows torch's flag for matmul, not that for RNNs.
  check(blas().get_math_mode(settings.blas_handle, &math_mode_));
  check(blas().set_workspace(settings.blas_handle, scratch_.data, bytes));
  check(blas().set_math_mode(settings.blas_handle, kDisallowReducedPrecisionReduction));
}

BlasLoan::~BlasLoan() {
  blas().set_math_mode(settings.blas_handle, math_mode_);
  blas().set_stream(settings.blas_handle, stream_);  // also takes the scratch away
}

std::optional<Matrix> Workspace::in_place(const Tensor& tensor, const Extent& extent, Dtype dtype) {
  const int64_t* stride = tensor.stride;
  const int64_t pitch = extent.inner > 1   ? stride[1]
                        : extent.outer > 1 ? stride[0]
                                           : extent.columns;
  const bool regular = (extent.columns == 1 || stride[2] == 1) &&
                       (extent.outer == 1 || stride[0] == extent.inner * pitch);
  if (!tensor || tensor.dtype != dtype || !regular || pitch < extent.columns ||
      pitch > kLongestStride) {
    return {};
  }
  return Matrix{tensor.data, dtype, pitch};
}

Matrix Workspace::operand(const Tensor& tensor, const Extent& extent, const Tensor& lengths) {
  if (const auto own = in_place(tensor, extent, operand_dtype()); own && !lengths) return *own;
  const Matrix staged = matrix(extent.rows(), extent.columns, operand_dtype());
  copy(tensor, extent.on(staged), extent, lengths);
  return staged;
}

void Workspace::multiply(const Matrix& left, const Matrix& right, const Matrix& result,
                         int64_t rows, int64_t columns, int64_t depth, bool add) const {
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  const bool wide = precision == Precision::float64;
  const auto scalar = [&](int value) -> const void* {
    if (wide) return &kDoubles[value];
    return &kFloats[value];
  };
  const int compute = wide                           ? kCompute64
                      : precision == Precision::tf32 ? kCompute32FastTf32
                                                     : kCompute32;
  // cuBLAS is column-major, so it computes the transpose: right' * left'.
  check(blas().gemm(settings.blas_handle, right.transposed, left.transposed, columns, rows, depth,
                    scalar(1), right.data, type_of(right), right.pitch, left.data, type_of(left),
                    left.pitch, scalar(add), result.data, type_of(result), result.pitch, compute,
                    kDefaultAlgorithm));
}

}  // namespace fused_gru::cuda
