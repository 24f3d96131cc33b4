// Products of float32 values with weights in 16 bits, which widen as they are loaded. That halves
// the traffic, and costs no accuracy beyond the rounding of the weights.
#include "cpu/gemm/in_place.h"
#include "cpu/gemm/native.h"
#include "cpu/simd/conversions.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

constexpr int kSize = kLanes<float>;

template <class Stored>
struct NarrowWeights : Native<float> {
  static FUSED_GRU_INLINE Register load(const float* b) { return Stored::load(b); }
};

template <class Stored>
void pack_panel(const Rows& weights, const Tensor&, int64_t k, Matrix<float> stage, float* panel) {
  const Matrix<float> rows = as_matrix(weights, k, stage);
  alignas(kCacheLine) float block[kSize * kSize];
  for (int64_t first = 0; first < k; first += kSize) {
    const int64_t count = std::min<int64_t>(kSize, k - first);
    transpose_to_panel(rows.from(0, first), weights.count, count, block);
    for (int64_t i = 0; i < count; ++i) {
      Stored::store(panel + (first + i) * kSize / 2, Simd<float>::load(block + i * kSize));
    }
  }
}

template <class Stored>
constexpr Gemm<float> kGemm{.width = kSize / 2,
                            .multiply = Tiles<NarrowWeights<Stored>>::multiply,
                            .pack_panel = pack_panel<Stored>};

}  // namespace

constinit const Gemm<float> kFloat16WeightsGemm = kGemm<Float16>;
constinit const Gemm<float> kBfloat16WeightsGemm = kGemm<Bfloat16>;

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
