// The large products of backward. From the gradients of the gates over a block of steps, they give
// the gradients of the weights and of the input.
#pragma once

#include "cpu/gradients.h"
#include "cpu/partial_sums.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// What a slice's steps leave for these products. Both are (buffer rows, [r | z | n] of its units).
template <class T>
struct GateGradients {
  Matrix<T> of_inputs;      // x_j of core/step.h
  Matrix<T> of_recurrents;  // the recurrent products
};

// One slice's share: its rows of the weights, and its columns of the input.
template <class T>
class BlockProducts {
 public:
  // `partials` is the team's, for the input's gradient.
  BlockProducts(Scratch& scratch, const Plan& plan, const Layer<T>& layer, int slice,
                Columns<T> units, bool wants_input, const PartialSums<T>& partials)
      : stack_(layer.stack),
        layer_(layer),
        slice_(slice),
        wants_input_(wants_input),
        columns_(Columns<T>::share(layer.inputs(), slice, plan.slices)),
        partials_(partials),
        weight_ih_(scratch, stack_, units, wants_input ? layer.inputs() : 0,
                   layer.packs(plan, &Weights::weight_ih, layer.inputs()), plan.format,
                   wants_input ? plan.block_rows : 0),
        totals_(scratch, plan, layer, units) {
    const int64_t widest = std::max(layer.inputs(), stack_.hidden);
    operands_ = scratch.matrix<T>(vectors_for<T>(widest), plan.block_rows * kLanes<T>);
    stage_ = scratch.matrix<T>(kLanes<T>, layer.inputs());
    if (wants_input && plan.slices > 1)
      collected_ = scratch.matrix<T>(plan.block_rows, columns_.count);
    if (stack_.state_scale) scales_ = scratch.matrix<T>(plan.sequences, stack_.hidden);
  }

  void start(int direction, const PartTotals<T>& totals, const Tensor& grad_input) {
    direction_ = direction;
    grad_input_ = grad_input;
    totals_.start(totals);
    weight_ih_.load(stack_.weights[layer_.cell(direction)].weight_ih);
  }

  // Takes over the column sums of a block's steps, and leaves zeros.
  void take_sums(Matrix<T> sums) { totals_.take_sums(sums); }

  // `mask` is that of recurrent dropout for all units, if there is one.
  void multiply(const Sweep& sweep, const Block& block, GateGradients<T> grads, Matrix<T> mask) {
    const int gates = stack_.gates(), of_state = gates - !stack_.reset_after;
    const auto add = [&](const auto& target, Matrix<T> of_gates, int64_t columns, int first,
                         int last) {
      totals_.add_product(target, of_gates.from(block.first_row, 0), block.rows, operands_, columns,
                          first, last);
    };
    totals_.begin_block();
    if (const auto target = totals_.weight_hh(); target.result) {
      gather(sweep, block, kSavedPrevious, mask);
      add(target, grads.of_recurrents, stack_.hidden, 0, of_state);
      if (!stack_.reset_after) {
        gather(sweep, block, kSavedRecurrent, {});
        add(target, grads.of_recurrents, stack_.hidden, of_state, gates);
      }
    }
    if (const auto target = totals_.weight_ih(); target.result) {
      sweep.for_each_step(block, [&](int64_t position, int64_t row) {
        read_to_panels(sweep.rows(layer_.input, position, 0), layer_.inputs(), stage_, operands_,
                       row);
      });
      add(target, grads.of_inputs, layer_.inputs(), 0, gates);
    }
    if (!wants_input_) return;
    weight_ih_.apply(grads.of_inputs.from(block.first_row, 0), block.rows, 0, gates, {},
                     partials_.of(slice_));
  }

  // Once all slices have multiplied.
  void write_input_gradient(const Sweep& sweep, const Block& block) const {
    if (!wants_input_) return;
    const Matrix<T> sums = partials_.collect(block.rows, columns_, collected_);
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      write_rows(sums.from(row, 0), columns_.count,
                 sweep.rows(grad_input_, position, columns_.first));
    });
  }

  void zero_padding(const Sweep& sweep) const {
    layer_.sequences.zero_padding(grad_input_, sweep.first, sweep.count, columns_.first,
                                  columns_.count);
  }

 private:
  // Copies what a recurrent product multiplied, for a block's rows, into the operands: m*g from
  // kSavedPrevious, or r*m*g from kSavedRecurrent.
  void gather(const Sweep& sweep, const Block& block, Slot slot, Matrix<T> mask) const {
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      const bool scaled = scales_ && slot == kSavedPrevious;
      const Striped<T> values =
          stack_.states_only
              ? Striped<T>::of(in_place<T>(layer_.states_at(direction_, sweep, position, 0).tensor))
              : layer_.saved_at(direction_, sweep, position, 0)[slot];
      copy_to_panels(values, sweep.alive(position), stack_.hidden,
                     scaled ? scales_times(mask, sweep, position) : mask,
                     operands_.from(0, row * kLanes<T>));
    });
  }

  // The state scale of all units at a step, times the mask if there is one.
  Matrix<T> scales_times(Matrix<T> mask, const Sweep& sweep, int64_t position) const {
    const Matrix<T> scales = scales_;
    read_rows(sweep.rows(stack_.state_scale.values, position, 0), stack_.hidden, scales);
    elementwise<T>(mask ? sweep.alive(position) : 0, stack_.hidden, [=](auto at) FUSED_GRU_LAMBDA {
      at.store(scales, at.load(scales) * at.load(mask));
    });
    return scales;
  }

  const Stack& stack_;
  const Layer<T>& layer_;
  const int slice_;
  const bool wants_input_;
  const Columns<T> columns_;
  const PartialSums<T> partials_;
  BackwardWeights<T> weight_ih_;
  SliceTotals<T> totals_;
  int direction_ = 0;
  Tensor grad_input_;
  Matrix<T> operands_;   // panels of a block's inputs or states
  Matrix<T> stage_;      // inputs that have to be converted
  Matrix<T> collected_;  // (block rows, columns) of the input's gradient
  Matrix<T> scales_;     // (sequences, H)
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
