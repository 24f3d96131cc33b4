// Forms the gates again in backward, where forward has saved only the states: see core/saved.h.
// All states are known, so both products take a whole block of steps at once.
#pragma once

#include "cpu/block_products.h"
#include "cpu/forward_unit.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// For one slice of the hidden units. The terms of a step's gates wait in the rows that will take
// their gradients.
template <class T>
class Recomputation {
 public:
  Recomputation(Scratch& scratch, const Plan& plan, const Layer<T>& layer, Columns<T> units)
      : pass_(layer.stack),
        layer_(layer),
        units_(units),
        weight_ih_(scratch, pass_, false, units, layer.inputs(), plan, plan.block_rows),
        weight_hh_(scratch, pass_, false, units, pass_.hidden, plan, plan.block_rows) {
    for (T** row : {&bias_ih_, &bias_hh_}) *row = scratch.take<T>(pass_.gates() * units.padded());
    operands_ = scratch.matrix<T>(plan.block_rows, std::max(layer.inputs(), pass_.hidden));
    previous_ = scratch.matrix<T>(plan.sequences, units.count);
    slots_ = scratch.matrix<T>(plan.sequences, kSlots * units.padded());
  }

  void load_weights(int direction) {
    direction_ = direction;
    const int64_t cell = layer_.cell(direction);
    weight_ih_.load(pass_.weights[cell].weight_ih);
    weight_hh_.load(pass_.weights[cell].weight_hh);
    read_biases(pass_, cell, units_, bias_ih_, bias_hh_);
  }

  // `mask` is that of recurrent dropout for all units, if there is one.
  void multiply(const Sweep& sweep, const Block& block, Matrix<T> mask,
                GateGradients<T> terms) const {
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      read_rows(sweep.rows(layer_.input, position, 0), layer_.inputs(), operands_.from(row, 0));
    });
    weight_ih_.apply(operands_, block.rows, 0, pass_.gates(), {bias_ih_, 0},
                     terms.of_inputs.from(block.first_row, 0));
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      const Rows states = layer_.states_at(direction_, sweep, position, 0);
      const Matrix<T> own = operands_.from(row, 0);
      read_rows(states, pass_.hidden, own);
      elementwise<T>(mask ? states.count : 0, pass_.hidden, [=](auto at) FUSED_GRU_LAMBDA {
        at.store(own, at.load(own) * at.load(mask));
      });
    });
    weight_hh_.apply(operands_, block.rows, 0, pass_.gates(), {},
                     terms.of_recurrents.from(block.first_row, 0));
  }

  // Fills `saved` for one step. `row` is its first in `terms`.
  void form_gates(const Sweep& sweep, int64_t position, int64_t row, GateGradients<T> terms) const {
    read_rows(layer_.states_at(direction_, sweep, position, units_.first), units_.count, previous_);
    Variant variant = pass_.variant();
    variant.scales_update = false;  // which changes only the next state
    const ForwardRows<T> rows{.count = sweep.alive(position),
                              .units = units_.count,
                              .gate_pitch = units_.padded(),
                              .input_terms = terms.of_inputs.from(row, 0),
                              .recurrent_terms = terms.of_recurrents.from(row, 0),
                              .candidate_bias = bias_hh_ + (pass_.gates() - 1) * units_.padded(),
                              .previous = previous_,
                              .variant = variant,
                              .saved = saved()};
    // As in forward, where a new sequence takes no product with weights that may be infinite.
    layer_.sequences.for_each_reset(
        sweep.step(position), direction_, sweep.first, rows.count, [&](int64_t i) {
          std::fill_n(rows.recurrent_terms[i], pass_.gates() * rows.gate_pitch, 0);
        });
    for_each_unit<ForwardUnit, T>(rows, [](auto& unit) FUSED_GRU_LAMBDA { step::forward(unit); });
  }

  Saved<T> saved() const { return {Striped<T>::of(slots_), units_.padded()}; }

 private:
  const Stack& pass_;
  const Layer<T>& layer_;
  const Columns<T> units_;
  int direction_ = 0;
  ForwardWeights<T> weight_ih_, weight_hh_;
  T *bias_ih_, *bias_hh_;  // [r | z | n] of these units
  Matrix<T> operands_;     // (block rows, inputs or H)
  Matrix<T> previous_;     // (sequences, units)
  Matrix<T> slots_;        // (sequences, slots of these units)
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
