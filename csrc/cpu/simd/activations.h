// sigmoid and tanh for vectors, each with one division and a relative error of a few ulp.
//
// Write y = k ln 2 + x with |x| <= ln 2 / 2, and c = x coth(x / 2), a short series in x^2. Then
// exp(y) = 2^k (c + x) / (c - x), and that quotient merges with the activation's own.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "core/step.h"
#include "cpu/simd/vector.h"

namespace fused_gru::step {

namespace simd = cpu::FUSED_GRU_ISA;

template <class T, int N>
struct Math<simd::Vec<T, N>> {
  using V = simd::Vec<T, N>;

  // Exactly 0 or 1 far out, where 2^k is infinite or vanishes beside 1.
  static FUSED_GRU_INLINE V sigmoid(V value) {
    constexpr T kLimit = Limits::max_exponent * kLn2;
    const auto [power, x, c] = exponential<-1>(clamp(value, -kLimit, kLimit - 2));
    const V below = c - x;
    return below / fma(power, c + x, below);
  }

  // Near 0 the power is 1 and this is x / c, with nothing cancelling. Far out, power - 1 and
  // power + 1 round to one magnitude, which gives exactly 1 or -1.
  static FUSED_GRU_INLINE V tanh(V value) {
    constexpr T kLimit = (Limits::digits + 3) * kLn2 / 2;
    const auto [power, x, c] = exponential<2>(clamp(value, -kLimit, kLimit));
    const V less = power - 1, more = power + 1;
    return fma(c, less, x * more) / fma(c, more, x * less);
  }

  static FUSED_GRU_INLINE V sqrt(V value) {
    return V::from([&](int i) FUSED_GRU_LAMBDA { return simd::Simd<T>::sqrt(value.at[i]); });
  }
  static FUSED_GRU_INLINE V if_less(V a, V b, V yes, V no) {
    return V::from([&](int i)
                       FUSED_GRU_LAMBDA { return a.at[i] < b.at[i] ? yes.at[i] : no.at[i]; });
  }
  static FUSED_GRU_INLINE V if_equal(V a, V b, V yes, V no) {
    return V::from([&](int i)
                       FUSED_GRU_LAMBDA { return a.at[i] == b.at[i] ? yes.at[i] : no.at[i]; });
  }

 private:
  using Limits = std::numeric_limits<T>;
  static constexpr T kLn2 = std::numbers::ln2_v<T>;
  // Without a fused multiply-add, k ln 2 would be rounded. So the reduction first subtracts k times
  // the leading bits of ln 2, which is exact.
  static constexpr T kHead = simd::kHasFma ? kLn2 : T(355) / 512;
  static constexpr T kExcess = T(2.121944400546905827679e-4);  // 355 / 512 - ln 2

  struct Exponential {
    V power, x, c;
  };

  // The parts of exp(kFactor * value).
  template <int kFactor>
  static FUSED_GRU_INLINE Exponential exponential(V value) {
    // Adding this rounds to an integer, and leaves k plus the exponent's bias in the lowest bits.
    constexpr int kMantissa = Limits::digits - 1;
    constexpr T kShift = T(int64_t{3} << (kMantissa - 1)) + (Limits::max_exponent - 1);
    const V shifted = fma(value, V(kFactor / kLn2), V(kShift));
    const V k = shifted - kShift;
    V x = fma(k, V(-kHead), value * kFactor);
    if constexpr (kHead != kLn2) x = fma(k, V(kExcess), x);
    const V power = V::from([&](int i) FUSED_GRU_LAMBDA {
      return (typename V::Register)((typename simd::Simd<T>::Bits)shifted.at[i] << kMantissa);
    });

    // 2 B_2n / (2n)!, with B the Bernoulli numbers. Each term is 1/300 of the one before.
    static constexpr double kSeries[] = {
        2, 1. / 6, -1. / 360, 1. / 15120, -1. / 604800, 1. / 23950080, -691. / 653837184000};
    constexpr int kLast = std::is_same_v<T, float> ? 2 : 6;
    const V square = x * x;
    V c = T(kSeries[kLast]);
    simd::unrolled<kLast>(
        [&](int i) FUSED_GRU_LAMBDA { c = fma(c, square, V(T(kSeries[kLast - 1 - i]))); });
    return {power, x, c};
  }
};

// Layer norm takes one variance at a time.
template <class T>
struct ScalarMath {
  static FUSED_GRU_INLINE T sqrt(T value) { return std::sqrt(value); }
  static FUSED_GRU_INLINE T if_less(T a, T b, T yes, T no) { return a < b ? yes : no; }
};

template <>
struct Math<float> : ScalarMath<float> {};
template <>
struct Math<double> : ScalarMath<double> {};

}  // namespace fused_gru::step
