// Products in float32 and float64.
#include "cpu/gemm/native.h"

#include "cpu/gemm/in_place.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

template <class T>
void pack_panel(const Rows& weights, const Tensor&, int64_t k, Matrix<T> stage, T* panel) {
  transpose_to_panel(as_matrix(weights, k, stage), weights.count, k, panel);
}

template <class T>
constexpr Gemm<T> kNativeGemm{.multiply = Tiles<Native<T>>::multiply, .pack_panel = pack_panel<T>};

}  // namespace

constinit const Gemm<float> kFloat32Gemm = kNativeGemm<float>;
constinit const Gemm<double> kFloat64Gemm = kNativeGemm<double>;

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
