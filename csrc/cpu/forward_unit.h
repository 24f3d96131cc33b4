// Connects the equations of core/step.h to the matrices of a forward step.
#pragma once

#include "cpu/layer.h"
#include "cpu/simd/activations.h"
#include "cpu/simd/elementwise.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// The matrices of one step of a slice, each with one row for each live sequence.
template <class T>
struct ForwardRows {
  int64_t count, units;
  int64_t gate_pitch;  // from one gate to the next in a row of terms
  Matrix<T> input_terms, recurrent_terms;
  T* candidate_bias;  // b_hn, where r multiplies it. The other biases are in the input terms.
  Matrix<T> previous;
  Variant variant;
  Matrix<T> mask = {}, update_scale = {}, state_scale = {};
  Saved<T> saved = {};

  Matrix<T> input(int gate) const {
    return {input_terms.data + gate * gate_pitch, input_terms.pitch};
  }
  Matrix<T> recurrent(int gate) const {
    return {recurrent_terms.data + gate * gate_pitch, recurrent_terms.pitch};
  }
};

// A few registers of those, as the unit of core/step.h.
template <class T, class At, bool kPlain>
struct ForwardUnit {
  using Value = typename At::V;
  const ForwardRows<T>& rows;
  At at;

  FUSED_GRU_INLINE Variant variant() const { return kPlain ? Variant{} : rows.variant; }
  FUSED_GRU_INLINE Value update_scale() const { return at.load(rows.update_scale); }
  FUSED_GRU_INLINE Value state_scale() const { return at.load(rows.state_scale); }
  FUSED_GRU_INLINE Value input(Gate gate) const {
    return at.load(rows.input(column_of(gate, variant())));
  }
  FUSED_GRU_INLINE Value recurrent(Gate gate) const {
    const Value product = at.load(rows.recurrent(column_of(gate, variant())));
    return gate == kCandidate ? product + at.load({rows.candidate_bias, 0}) : product;
  }
  FUSED_GRU_INLINE Value previous() const { return at.load(rows.previous); }
  FUSED_GRU_INLINE Value masked(Value value) const { return at.masked(value, rows.mask); }
  FUSED_GRU_INLINE void save(Slot slot, Value value) const {
    if (rows.saved) at.store_exact(rows.saved.template view<kPlain>(slot), value);
  }
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
