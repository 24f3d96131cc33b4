// csrc/cuda/runtime.h for the simulated GPU, with a cuBLAS that follows its manual.
#include <algorithm>
#include <cstdlib>

#include "primitives.h"

namespace fused_gru {

const DeviceType cuda::runtime::kDeviceType = DeviceType::cpu;

namespace cuda {
namespace {

enum Type { kR32F = 0, kR64F = 1, kR16F = 2, kR16BF = 14 };
enum Compute { k32F = 68, k64F = 70, k32FFastTf32 = 77 };
enum Status { kSuccess = 0, kNotInitialized = 1, kInvalidValue = 7, kNotSupported = 15 };
constexpr int kTf32TensorOpMath = 3;

// As torch leaves it when matmul may use TF32, which a strict GRU must not inherit.
thread_local int math_mode = kTf32TensorOpMath;
thread_local bool has_workspace = false;

double read(const void* data, int type, int64_t i) {
  if (type == kR64F) return static_cast<const double*>(data)[i];
  if (type == kR32F) return static_cast<const float*>(data)[i];
  const uint16_t bits = static_cast<const uint16_t*>(data)[i];
  return type == kR16F ? float16_in(bits, 0) : bfloat16_in(bits, 0);
}

void write(void* data, int type, int64_t i, double value) {
  if (type == kR64F) static_cast<double*>(data)[i] = value;
  if (type == kR32F) static_cast<float*>(data)[i] = value;
  if (type == kR16F) static_cast<uint16_t*>(data)[i] = to_float16(value);
  if (type == kR16BF) static_cast<uint16_t*>(data)[i] = to_bfloat16(value);
}

// Column-major: C (m, n) = alpha * op(A) (m, k) * op(B) (k, n) + beta * C.
int gemm(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const void* alpha,
         const void* a, int a_type, int lda, const void* b, int b_type, int ldb, const void* beta,
         void* c, int c_type, int ldc, int compute, int) {
  // The real one would run without a workspace, but not repeatably.
  if (!handle || !has_workspace) return kNotInitialized;
  if (m < 0 || n < 0 || k < 0 || lda < std::max(1, transpose_a ? k : m) ||
      ldb < std::max(1, transpose_b ? n : k) || ldc < std::max(1, m)) {
    return kInvalidValue;
  }
  const bool supported = compute == k64F           ? a_type == kR64F && c_type == kR64F
                         : compute == k32FFastTf32 ? a_type == kR32F && c_type == kR32F
                                                   : compute == k32F && a_type != kR64F &&
                                                         (c_type == a_type || c_type == kR32F);
  if (a_type != b_type || !supported) return kNotSupported;
  const bool tf32 = a_type == kR32F && executor::machine.limits.architecture >= 80 &&
                    (compute == k32FFastTf32 || (math_mode & 15) == kTf32TensorOpMath);

  // Rows of k values.
  const auto gather = [&](const void* data, int count, int64_t row_step, int64_t depth_step) {
    std::vector<double> rows(int64_t{count} * k);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < k; ++j) {
        const double value = read(data, a_type, i * row_step + j * depth_step);
        rows[i * k + j] = tf32 ? float_of(rounded_to_tf32(value)) : value;
      }
    }
    return rows;
  };
  const auto left = transpose_a ? gather(a, m, lda, 1) : gather(a, m, 1, lda);
  const auto right = transpose_b ? gather(b, n, 1, ldb) : gather(b, n, ldb, 1);
  const int scalar_type = compute == k64F ? kR64F : kR32F;
  const double scale = read(alpha, scalar_type, 0), keep = read(beta, scalar_type, 0);
  for (int64_t j = 0; j < n; ++j) {
    for (int64_t i = 0; i < m; ++i) {
      const double *row = left.data() + i * k, *column = right.data() + j * k;
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int depth = 0; depth < k; ++depth) sum += row[depth] * column[depth];
      const int64_t at = j * ldc + i;
      write(c, c_type, at, scale * sum + (keep == 0 ? 0 : keep * read(c, c_type, at)));
    }
  }
  return kSuccess;
}

}  // namespace

void runtime::attach(int) {}

Limits runtime::limits(Device) { return executor::machine.limits; }

// Of the exact size, for AddressSanitizer, and NaN in every floating dtype.
host::Buffer runtime::allocate(int64_t bytes, Device) {
  void* data = std::malloc(bytes);
  if (!data) throw std::bad_alloc();
  return {std::memset(data, 0xff, bytes), {data, std::free}};
}

BlasLibrary runtime::find_blas() {
  return {[](void*, int* mode) -> int { return *mode = math_mode, kSuccess; },
          [](void*, int mode) -> int { return math_mode = mode, kSuccess; },
          [](void*, void*, size_t) -> int { return has_workspace = true, kSuccess; },
          [](void*, void*) -> int { return has_workspace = false, kSuccess; }, gemm};
}

}  // namespace cuda
}  // namespace fused_gru
