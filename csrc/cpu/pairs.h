// Products in bfloat16. One instruction multiplies two pairs of bfloat16 and adds both products to
// a float32 sum. A pair takes the room of a float, so factors that are paired along their depth go
// through the same matrices, strips and tiles as floats do, at half the depth.
#pragma once

#include "formats.h"
#include "memory.h"

namespace fused_gru::cpu {

// Whether this build has the code. Not every processor with AVX-512 can run it.
#if defined(FUSED_GRU_AVX512) || defined(FUSED_GRU_EMULATE_WIDE)
template <class T>
constexpr bool kCanPair = std::is_same_v<T, float>;
#else
template <class T>
constexpr bool kCanPair = false;
#endif

constexpr int64_t pairs_for(int64_t values) { return ceil_div(values, 2); }

// Whether the rows of a tensor are arrays of pairs already.
inline bool lies_in_pairs(const Tensor& tensor, int64_t columns) {
  return tensor.dtype == Dtype::bfloat16 && tensor.stride[2] == 1 && tensor.stride[1] % 2 == 0 &&
         columns % 2 == 0 && reinterpret_cast<uintptr_t>(tensor.data) % sizeof(float) == 0;
}

// Operations on one register of pairs.
struct Pairs {
  using S = Simd<float>;
  using Register = S::Register;

  static constexpr int kSumsInFlight = 12;  // two units, with a latency of six cycles

#if defined(FUSED_GRU_AVX512)
  static bool are_supported() { return __builtin_cpu_supports("avx512bf16"); }
  // Zen 4 and 5 start one in the time of an FMA. On Intel's servers, FMAs are the faster way.
  static bool are_fast() { return are_supported() && __builtin_cpu_is("amd"); }

  static FUSED_GRU_INLINE Register dot(Register a, Register b, Register sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
  // The values of `first` and then those of `second`, rounded.
  static FUSED_GRU_INLINE Register of(Register first, Register second) {
    return (Register)_mm512_cvtne2ps_pbh(second, first);
  }
#else
  static bool are_supported() { return kCanPair<float>; }
  static bool are_fast() { return are_supported(); }

  static FUSED_GRU_INLINE Register dot(Register a, Register b, Register sum) {
    sum += (Register)((S::Bits)a & 0xffff0000) * (Register)((S::Bits)b & 0xffff0000);
    return sum + (Register)((S::Bits)a << 16) * (Register)((S::Bits)b << 16);
  }
  static FUSED_GRU_INLINE Register of(Register first, Register second) {
    uint16_t halves[2][kLanes<float>];
    Bfloat16::store(halves[0], first);
    Bfloat16::store(halves[1], second);
    return Plain<float>::load(halves);
  }
#endif

  // By way of an integer: as a float, a pair may be a denormal.
  static FUSED_GRU_INLINE Register broadcast(const float* pair) {
    return (Register)(S::Bits{} + read_bytes<uint32_t>(pair));
  }

  // Lane i of `first` paired with lane i of `second`.
  static FUSED_GRU_INLINE Register across(Register first, Register second) {
    return of(S::zip<0>(first, second), S::zip<1>(first, second));
  }
};

// These two read rows that are padded to whole vectors, make a last odd value a pair with a zero,
// and may work in place.

// Pairs columns 2k and 2k + 1. Writes zeros from there to the end of a vector.
template <class T>
void pair_columns(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  if constexpr (kCanPair<T>) {
    using S = Simd<T>;
    constexpr int kSize = kLanes<T>;
    for (int64_t i = 0; i < rows; ++i) {
      const T* row = from[i];
      int64_t k = 0;
      for (; k + 2 * kSize <= columns; k += 2 * kSize) {
        S::store(to[i] + k / 2, Pairs::of(S::load(row + k), S::load(row + k + kSize)));
      }
      if (const int rest = columns - k) {
        const auto second = rest > kSize ? S::load(row + k + kSize, rest - kSize) : S::broadcast(0);
        S::store(to[i] + k / 2, Pairs::of(S::load(row + k, std::min(rest, kSize)), second));
      }
    }
  }
}

// Pairs rows 2i and 2i + 1.
template <class T>
void pair_rows(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to) {
  if constexpr (kCanPair<T>) {
    using S = Simd<T>;
    for (int64_t i = 0; i < rows; i += 2) {
      for (int64_t k = 0; k < columns; k += kLanes<T>) {
        const auto second = i + 1 < rows ? S::load(from[i + 1] + k) : S::broadcast(0);
        S::store(to[i / 2] + k, Pairs::across(S::load(from[i] + k), second));
      }
    }
  }
}

}  // namespace fused_gru::cpu
