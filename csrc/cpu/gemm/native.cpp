// Products in float32 and float64, whose operands are the values themselves.
#include "cpu/gemm/in_place.h"
#include "cpu/gemm/tile.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

template <class T>
struct Native : NativeTile {
  using Value = T;
  using Operands = typename Simd<T>::Register;
  using Sums = Operands;

  static FUSED_GRU_INLINE Operands broadcast(const T* a) { return Simd<T>::broadcast(*a); }
  static FUSED_GRU_INLINE Operands load(const T* b) { return Simd<T>::load(b); }
  static FUSED_GRU_INLINE Sums multiply_add(Operands a, Operands b, Sums sums) {
    return Simd<T>::fma(a, b, sums);
  }
  static FUSED_GRU_INLINE Sums values(Sums sums) { return sums; }
};

template <class T>
void pack_panel(const Rows& weights, int64_t k, Matrix<T> stage, T* panel) {
  transpose_to_panel(as_matrix(weights, k, stage), weights.count, k, panel);
}

template <class T>
constexpr Gemm<T> kNativeGemm{.group = 1,
                              .multiply = Tiles<Native<T>>::multiply,
                              .pack_panel = pack_panel<T>,
                              .convert_along = nullptr,
                              .convert_down = nullptr};

}  // namespace

constinit const Gemm<float> kFloat32Gemm = kNativeGemm<float>;
constinit const Gemm<double> kFloat64Gemm = kNativeGemm<double>;

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
