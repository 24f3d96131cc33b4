// Products in bfloat16. An operand is two bfloat16 values that are neighbours along K. One
// instruction multiplies two such pairs, and adds both products to a float32 sum.
#include "core/platform.h"
#include "cpu/gemm/in_place.h"
#include "cpu/gemm/native.h"
#include "cpu/simd/conversions.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

#if defined(FUSED_GRU_AVX512) || defined(FUSED_GRU_EMULATE_WIDE)
namespace {

using S = Simd<float>;
using Register = S::Register;
constexpr int kSize = kLanes<float>;

struct Bfloat16Format : Native<float> {
  static constexpr int kSumsInFlight = 12;  // two units, with a latency of six cycles

  // Read as an integer, because as a float a pair may be a denormal, which would be flushed.
  static FUSED_GRU_INLINE Register broadcast(const float* a) {
    return (Register)(S::Bits{} + read_bytes<uint32_t>(a));
  }
  static FUSED_GRU_INLINE Sums multiply_add(Register a, Register b, Sums sums) {
#if defined(FUSED_GRU_AVX512)
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#else
    sums += (Register)((S::Bits)a & 0xffff0000) * (Register)((S::Bits)b & 0xffff0000);
    return sums + (Register)((S::Bits)a << 16) * (Register)((S::Bits)b << 16);
#endif
  }
};

// The values of `first` and then those of `second`, in bfloat16.
FUSED_GRU_INLINE Register rounded(Register first, Register second) {
#if defined(FUSED_GRU_AVX512)
  return (Register)_mm512_cvtne2ps_pbh(second, first);
#else
  uint16_t halves[2][kSize];
  Bfloat16::store(halves[0], first);
  Bfloat16::store(halves[1], second);
  return Plain<float>::load(halves);
#endif
}

// Also writes zeros from the last operand to the end of its vector.
void convert_along(Matrix<float> from, int64_t rows, int64_t columns, Matrix<float> to) {
  for (int64_t i = 0; i < rows; ++i) {
    const float* row = from[i];
    int64_t k = 0;
    for (; k + 2 * kSize <= columns; k += 2 * kSize) {
      S::store(to[i] + k / 2, rounded(S::load(row + k), S::load(row + k + kSize)));
    }
    if (const int rest = columns - k) {
      const auto second = rest > kSize ? S::load(row + k + kSize, rest - kSize) : S::broadcast(0);
      S::store(to[i] + k / 2, rounded(S::load(row + k, std::min(rest, kSize)), second));
    }
  }
}

void convert_down(Matrix<float> from, int64_t rows, int64_t columns, Matrix<float> to) {
  for (int64_t i = 0; i < rows; i += 2) {
    for (int64_t k = 0; k < columns; k += kSize) {
      const auto first = S::load(from[i] + k);
      const auto second = i + 1 < rows ? S::load(from[i + 1] + k) : S::broadcast(0);
      S::store(to[i / 2] + k, rounded(S::zip<0>(first, second), S::zip<1>(first, second)));
    }
  }
}

// Whether the rows of a tensor are arrays of operands already.
bool holds_operands(const Tensor& tensor, int64_t columns) {
  return tensor.dtype == Dtype::bfloat16 && tensor.stride[2] == 1 && tensor.stride[1] % 2 == 0 &&
         columns % 2 == 0 && reinterpret_cast<uintptr_t>(tensor.data) % sizeof(float) == 0;
}

void pack_panel(const Rows& weights, const Tensor&, int64_t k, Matrix<float> stage, float* panel) {
  Matrix<float> operands = stage;
  if (holds_operands(weights.tensor, k)) {
    operands = {static_cast<float*>(weights.tensor.data), weights.tensor.stride[1] / 2};
  } else {
    convert_along(as_matrix(weights, k, stage), weights.count, k, stage);
  }
  transpose_to_panel(operands, weights.count, ceil_div(k, 2), panel);
}

}  // namespace

constinit const Gemm<float> kBfloat16Gemm{.group = 2,
                                          .multiply = Tiles<Bfloat16Format>::multiply,
                                          .pack_panel = pack_panel,
                                          .convert_along = convert_along,
                                          .convert_down = convert_down};
#else
constinit const Gemm<float> kBfloat16Gemm{};
#endif

#if defined(FUSED_GRU_AVX512)
bool has_bfloat16_gemm() { return platform::features().avx512_bfloat16; }
// Zen 4 and 5 start one in the time of an FMA. On Intel's servers, FMAs are the faster way.
bool has_fast_bfloat16_gemm() { return has_bfloat16_gemm() && platform::features().amd; }
#else
bool has_bfloat16_gemm() { return kBfloat16Gemm.multiply != nullptr; }
bool has_fast_bfloat16_gemm() { return has_bfloat16_gemm(); }
#endif

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
