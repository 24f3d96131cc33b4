// Connects the equations of core/step.h to the matrices of a backward step.
#pragma once

#include "cpu/gradients.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// The matrices of one step of a slice, each with one row for each live sequence.
template <class T>
struct BackwardRows {
  int64_t count, units;
  int64_t gate_pitch;                      // from one gate to the next in a row of gradients
  Matrix<T> input_grads, recurrent_grads;  // of x_j and of h_j
  Matrix<T> sums;                          // their column sums, which are the biases' gradients
  Matrix<T> carry;                         // the gradient of the state
  Variant variant;
  Matrix<T> mask, update_scale, state_scale;
  Matrix<T> scale_grads;  // the gradient of a or of s; the loop takes one before the other comes
  Saved<T> saved;

  Matrix<T> of_gate(Matrix<T> grads, int gate) const {
    return {grads.data + gate * gate_pitch, grads.pitch};
  }
};

// A few registers of those, as the unit of core/step.h.
template <class T, class At, bool kPlain>
struct BackwardUnit {
  using Value = typename At::V;
  const BackwardRows<T>& rows;
  At at;

  FUSED_GRU_INLINE Variant variant() const { return kPlain ? Variant{} : rows.variant; }
  FUSED_GRU_INLINE Value update_scale() const { return at.load(rows.update_scale); }
  FUSED_GRU_INLINE Value state_scale() const { return at.load(rows.state_scale); }
  FUSED_GRU_INLINE Value masked(Value value) const { return at.masked(value, rows.mask); }
  FUSED_GRU_INLINE Value saved(Slot slot) const {
    return at.load_exact(rows.saved.template view<kPlain>(slot));
  }

  FUSED_GRU_INLINE void record(Gate gate, Value of_input, Value of_recurrent) const {
    const int column = column_of(gate, variant());
    at.store(rows.of_gate(rows.input_grads, column), of_input);
    at.store(rows.of_gate(rows.recurrent_grads, column), of_recurrent);
    at.accumulate(rows.sums[kBiasIhSums + column], of_input);
    at.accumulate(rows.sums[kBiasHhSums + column], of_recurrent);
  }
  FUSED_GRU_INLINE void record_update_scale(Value grad) const { at.store(rows.scale_grads, grad); }
  FUSED_GRU_INLINE void record_state_scale(Value grad) const { at.store(rows.scale_grads, grad); }

  // In the place of the reset gate's gradient, which is recorded after it.
  FUSED_GRU_INLINE void hold(Value value) const { at.store(rows.input_grads, value); }
  FUSED_GRU_INLINE Value held() const { return at.load(rows.input_grads); }
};

// Calls body(unit, grad) on units that cover the rows. It updates the gradient of the state.
template <class T, class Body>
FUSED_GRU_INLINE void update_carry(const BackwardRows<T>& rows, const Body& body) {
  for_each_unit<BackwardUnit, T>(rows, [=](auto& unit) FUSED_GRU_LAMBDA {
    auto grad = unit.at.load(unit.rows.carry);
    body(unit, grad);
    unit.at.store(unit.rows.carry, grad);
  });
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
