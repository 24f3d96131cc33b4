// The number format of float32 and float64, whose operands are the values themselves.
#pragma once

#include "cpu/gemm/tile.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

template <class T>
struct Native : NativeTile {
  using Value = T;
  using Register = typename Simd<T>::Register;
  using Sums = Register;
  // Longer products go in pieces. Cutting them further, to keep a tile's columns of B in L1, is
  // slower: the prefetcher does better on long panels.
  static constexpr int64_t kMaxK = 1024;

  static FUSED_GRU_INLINE Register broadcast(const T* a) { return Simd<T>::broadcast(*a); }
  static FUSED_GRU_INLINE Register load(const T* b) { return Simd<T>::load(b); }
  static FUSED_GRU_INLINE Sums multiply_add(Register a, Register b, Sums sums) {
    return Simd<T>::fma(a, b, sums);
  }
  static FUSED_GRU_INLINE Register values(Sums sums, const T*, const T*) { return sums; }
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
