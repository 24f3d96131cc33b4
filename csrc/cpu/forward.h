// One slice of a layer on its way forward: its memory, and the phases of a step.
#pragma once

#include "cpu/batch_norm.h"
#include "cpu/lone_step.h"
#include "cpu/scales.h"
#include "cpu/workers.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

template <class T>
struct ForwardWork {
  const Forward& pass;
  const Layer<T>& layer;
  const Tensor& output;
};

// One slice of the hidden units, for one team. "Gates" are columns [r | z | n] of these units.
template <class T>
class ForwardSlice {
 public:
  // What the slices of a team share: the operand of the recurrent product.
  struct Shared {
    Matrix<T> masked[2];    // (sequences, H): m*g; steps read one and write the other in turn
    Matrix<T> reset_state;  // (sequences, H): r*m*g, if the reset comes before the product

    Shared(Scratch& scratch, const Plan& plan, const ForwardWork<T>& work) {
      const Forward& pass = work.pass;
      masked[0] = scratch.matrix<T>(plan.sequences, pass.hidden);
      // Slices write some units while the others are still read, and so does lone_step.cpp.
      masked[1] = plan.slices > 1 || plan.sequences == 1
                      ? scratch.matrix<T>(plan.sequences, pass.hidden)
                      : masked[0];
      if (!pass.reset_after) reset_state = scratch.matrix<T>(plan.sequences, pass.hidden);
    }
  };

  ForwardSlice(Scratch& scratch, const Plan& plan, const Shared& shared, int index,
               const ForwardWork<T>& work)
      : pass_(work.pass),
        layer_(work.layer),
        output_(work.output),
        shared_(shared),
        gates_(pass_.gates()),
        variant_(pass_.variant()),
        prefetches_from_(fewest_prefetching_rows(plan)),
        units_(Columns<T>::share(pass_.hidden, index, plan.slices)),
        weight_ih_(scratch, pass_, pass_.prepacked, units_, layer_.inputs(), plan, plan.block_rows),
        weight_hh_(scratch, pass_, pass_.prepacked, units_, pass_.hidden, plan, plan.sequences),
        scales_(scratch, pass_, plan.sequences, units_),
        batch_norm_(scratch, pass_, units_) {
    const int64_t gates = gates_ * units_.padded();
    for (T** row : {&bias_ih_, &bias_hh_, &gain_}) *row = scratch.take<T>(gates);
    const bool plain =
        variant_.is_plain() && pass_.norm == Norm::none && !pass_.masks && !pass_.resets;
    if (plain && plan.sequences == 1 && plan.prepacked)
      lone_steps_ = lone_steps_for<T>(plan.format);
    inputs_ = scratch.matrix<T>(plan.block_rows, layer_.inputs());
    projected_ = scratch.matrix<T>(plan.buffer_rows(), gates);
    recurrent_ = scratch.matrix<T>(plan.sequences, gates);
    state_ = scratch.matrix<T>(plan.sequences, units_.count);
    if (pass_.masks) mask_ = scratch.matrix<T>(plan.sequences, units_.count);
    if (pass_.residual && layer_.index > 0) sum_ = scratch.matrix<T>(plan.sequences, units_.count);
  }

  void load_weights(int direction) {
    if (direction == direction_) return;
    direction_ = direction;
    const int64_t cell = layer_.cell(direction);
    const Weights& weights = pass_.weights[cell];
    if (pass_.prepacked) {
      weight_ih_.load(pass_.prepacked->cells[cell].weight_ih);
      weight_hh_.load(pass_.prepacked->cells[cell].weight_hh);
      if (lone_steps_)
        lone_steps_ = lone_steps_for<T>(pass_.prepacked->cells[cell].weight_hh.format);
    } else {
      weight_ih_.load(weights.weight_ih);
      weight_hh_.load(weights.weight_hh);
    }
    read_biases(pass_, cell, units_, bias_ih_, bias_hh_);
    if (weights.gain_hh) read_gates(pass_, weights.gain_hh, units_, gain_);
    if (batch_norm_) batch_norm_.start(weights);
  }

  void start(const Sweep& sweep) {
    const int64_t cell = layer_.cell(direction_);
    read_rows(sweep.state_rows(pass_.h0, cell, units_.first), units_.count, state_);
    if (mask_) read_rows(sweep.state_rows(pass_.masks, cell, units_.first), units_.count, mask_);
    if (variant_.scales_state) return publish_scaled(sweep, 0);
    const Matrix<T> even = own(shared_.masked[0]), odd = own(shared_.masked[1]);
    elementwise<T>(sweep.count, units_.count, [&](auto at) FUSED_GRU_LAMBDA {
      const auto value = at.masked(at.load(state_), mask_);
      at.store(even, value);
      at.store(odd, value);
    });
  }

  void project(const Sweep& sweep, const Block& block) {
    if (sweep.is_even_line()) {
      read_rows(sweep.line(layer_.input, block, 0), layer_.inputs(), inputs_);
    } else {
      sweep.for_each_step(block, [&](int64_t position, int64_t row) {
        read_rows(sweep.rows(layer_.input, position, 0), layer_.inputs(), inputs_.from(row, 0));
      });
    }
    // A stream of frozen weights must give the same bits however many steps a block has.
    Hints frozen{.in_order = true};
    weight_ih_.project(inputs_, block.rows, layer_.index == 0, {bias_ih_, 0},
                       projected_.from(block.first_row, 0), pass_.prepacked ? &frozen : nullptr);
  }

  // Asks for the other slices' columns of the state that a step multiplies.
  void fetch_operand(const Sweep& sweep, int64_t position) const {
    if (units_.count == pass_.hidden) return;
    prefetch_rows(operand_at(sweep, position), sweep.alive(position), pass_.hidden);
  }

  // The whole of a step if the reset comes after the product. `row` is the step's first row in the
  // projection.
  void step(const Sweep& sweep, int64_t position, int64_t row) {
    if (lone_steps_) return step_alone(sweep, position, row);
    const ForwardRows<T> rows = rows_at(sweep, position, row);
    recur(sweep, position, rows, operand_at(sweep, position), 0, gates_);
    advance(sweep, position, row, [](auto& unit) FUSED_GRU_LAMBDA { return step::forward(unit); });
  }

  // Whether `step_through` can take the place of `step` for each step of a block.
  bool takes_blocks(const Sweep& sweep) const {
    return lone_steps_ && pass_.reset_after && units_.count == pass_.hidden && !layer_.saved &&
           !sum_ && sweep.is_even_line();
  }

  void step_through(const Sweep& sweep, const Block& block) {
    const Matrix<T> states = projected_.from(block.first_row, 0);
    take_lone_steps(sweep, block.begin, block.first_row, block.rows, states);
    copy_rows(state_, shared_.masked[block.end & 1], 1, units_.count);
    write_rows(states, units_.count, sweep.line(output_, block, output_column()));
  }

  // If the reset comes before the product, a step has these two phases.
  void reset_phase(const Sweep& sweep, int64_t position, int64_t row) {
    const ForwardRows<T> rows = rows_at(sweep, position, row);
    recur(sweep, position, rows, operand_at(sweep, position), 0, gates_ - 1);
    const Matrix<T> operand = own(shared_.reset_state);
    for_each_unit<ForwardUnit, T>(rows, [=](auto& unit) FUSED_GRU_LAMBDA {
      unit.at.store(operand, step::forward_reset(unit));
    });
  }

  void candidate_phase(const Sweep& sweep, int64_t position, int64_t row) {
    const ForwardRows<T> rows = rows_at(sweep, position, row);
    recur(sweep, position, rows, shared_.reset_state, gates_ - 1, gates_);
    advance(sweep, position, row,
            [](auto& unit) FUSED_GRU_LAMBDA { return step::forward_candidate(unit); });
  }

  void finish(const Sweep& sweep) {
    write_rows(state_, units_.count,
               sweep.state_rows(pass_.h_n, layer_.cell(direction_), units_.first));
    layer_.sequences.zero_padding(output_, sweep.first, sweep.count, output_column(), units_.count);
    if (batch_norm_) batch_norm_.finish(pass_.statistics.from(layer_.cell(direction_), 0, 0));
  }

  bool resets_after() const { return pass_.reset_after; }

  // Whether a step may write rows that another slice has yet to project.
  bool overwrites_input() const { return output_.data == layer_.input.data; }

  // Whether the first step multiplies h0 where it lies, and so need not wait for the other slices
  // to start.
  bool reads_h0() const {
    return units_.count < pass_.hidden && pass_.prepacked && pass_.h0 && is_native<T>(pass_.h0) &&
           !pass_.lengths && !pass_.masks && !variant_.scales_state;
  }

 private:
  FUSED_GRU_INLINE Matrix<T> operand_at(const Sweep& sweep, int64_t position) const {
    if (position > 0 || !reads_h0()) return shared_.masked[position & 1];
    return in_place<T>(pass_.h0.from(layer_.cell(direction_), sweep.first, 0));
  }

  FUSED_GRU_INLINE ForwardRows<T> rows_at(const Sweep& sweep, int64_t position, int64_t row) const {
    return {.count = sweep.alive(position),
            .units = units_.count,
            .gate_pitch = units_.padded(),
            .input_terms = projected_.from(row, 0),
            .recurrent_terms = recurrent_,
            .candidate_bias = bias_hh_ + (gates_ - 1) * units_.padded(),
            .previous = state_,
            .variant = variant_,
            .mask = mask_,
            .update_scale = scales_.update,
            .state_scale = scales_.state,
            .saved = layer_.saved_at(direction_, sweep, position, units_.first)};
  }

  // Computes N(W_h operand) for gates [first, last).
  FUSED_GRU_INLINE void recur(const Sweep& sweep, int64_t position, const ForwardRows<T>& rows,
                              Matrix<T> operand, int first, int last) {
    Hints hints{.backwards = position % 2 == 1};
    if (rows.count >= prefetches_from_ && first == 0) {
      hints = step_hints(position, rows.saved, output_rows(sweep, position), units_.count,
                         last * units_.count);
      for (Prefetch& memory : hints.memory) memory.for_writing = true;
    }
    weight_hh_.apply(operand, rows.count, first, last, {}, recurrent_, &hints);
    // Overwritten, not multiplied by zero, which would let NaN cross into the new sequence.
    layer_.sequences.for_each_reset(
        sweep.step(position), direction_, sweep.first, rows.count, [&](int64_t i) {
          std::fill_n(state_[i], rows.gate_pitch, 0);
          std::fill_n(rows.recurrent(first)[i], (last - first) * rows.gate_pitch, 0);
        });
    for (int gate = first; pass_.norm != Norm::none && gate < last; ++gate) {
      T* const gain = gain_ + gate * rows.gate_pitch;
      const SavedNorm<T> saved = rows.saved.norm(gate);
      batch_norm_ ? batch_norm_.normalise(gate, rows.recurrent(gate), rows.count, gain, saved)
                  : layer_norm(rows.recurrent(gate), rows.count, units_.count, gain, saved);
    }
  }

  // Replaces the state by next_state(unit), and hands it to the next step and to the output.
  template <class NextState>
  FUSED_GRU_INLINE void advance(const Sweep& sweep, int64_t position, int64_t row,
                                const NextState& next_state) {
    save_states(sweep, position);
    scales_.read_update(sweep, position, layer_.cell(direction_));
    const Matrix<T> state = state_, operand = own(shared_.masked[~position & 1]);
    for_each_unit<ForwardUnit, T>(rows_at(sweep, position, row), [=](auto& unit) FUSED_GRU_LAMBDA {
      const auto next = next_state(unit);
      unit.at.store(operand, unit.masked(next));
      unit.at.store(state, next);
    });
    write_output(sweep, position);
    if (variant_.scales_state) publish_scaled(sweep, position + 1);
  }

  // Inlined into `step`, this makes the compiler spill registers in the loop over many sequences.
  __attribute__((noinline)) void step_alone(const Sweep& sweep, int64_t position, int64_t row) {
    save_states(sweep, position);
    take_lone_steps(sweep, position, row, 1, own(shared_.masked[~position & 1]));
    write_output(sweep, position);
  }

  // Leaves each step's state in `states`, and the last in state_ too.
  FUSED_GRU_INLINE void take_lone_steps(const Sweep& sweep, int64_t position, int64_t row,
                                        int64_t count, Matrix<T> states) const {
    const Prepacked<T>& weights = weight_hh_.matrix();
    lone_steps_({.rows = rows_at(sweep, position, row),
                 .count = count,
                 .panels = weights.from(0, units_.first),
                 .gate_panels = weights.units.vectors(),
                 .k = pass_.hidden,
                 .operand = operand_at(sweep, position).data,
                 .states = states,
                 .backwards = position % 2 == 1});
    copy_rows(states.from(count - 1, 0), state_, 1, units_.count);
  }

  FUSED_GRU_INLINE void save_states(const Sweep& sweep, int64_t position) const {
    if (!pass_.states_only) return;
    write_rows(state_, units_.count, layer_.states_at(direction_, sweep, position, units_.first));
  }

  FUSED_GRU_INLINE void write_output(const Sweep& sweep, int64_t position) const {
    if (sum_) {
      read_rows(sweep.rows(layer_.input, position, output_column()), units_.count, sum_);
      add_rows(sum_, state_, sweep.alive(position), units_.count);
    }
    write_rows(sum_ ? sum_ : state_, units_.count, output_rows(sweep, position));
  }

  // With a state scale, a step's operand depends on the step. This also reads the scale for it.
  void publish_scaled(const Sweep& sweep, int64_t position) {
    if (position == sweep.steps) return;
    scales_.read_state(sweep, position);
    const Matrix<T> operand = own(shared_.masked[position & 1]);
    for_each_unit<ForwardUnit, T>(rows_at(sweep, position, 0), [=](auto& unit) FUSED_GRU_LAMBDA {
      unit.at.store(operand, unit.masked(step::scaled(unit, unit.previous())));
    });
  }

  FUSED_GRU_INLINE Rows output_rows(const Sweep& sweep, int64_t position) const {
    return sweep.rows(output_, position, output_column());
  }

  Matrix<T> own(Matrix<T> all_units) const { return all_units.from(0, units_.first); }
  int64_t output_column() const { return direction_ * pass_.hidden + units_.first; }

  const Forward& pass_;
  const Layer<T>& layer_;
  const Tensor& output_;
  const Shared shared_;
  const int gates_;
  const Variant variant_;
  const int prefetches_from_;
  const Columns<T> units_;
  int direction_ = -1;  // whose weights are loaded
  ForwardWeights<T> weight_ih_, weight_hh_;
  void (*lone_steps_)(const LoneSteps<T>&) = nullptr;
  StepScales<T> scales_;
  BatchNorm<T> batch_norm_;
  T *bias_ih_, *bias_hh_, *gain_;  // (gates)
  Matrix<T> inputs_;               // (block rows, inputs)
  Matrix<T> projected_;            // (buffer rows, gates)
  Matrix<T> recurrent_;            // (sequences, gates)
  Matrix<T> state_, mask_;         // (sequences, units)
  Matrix<T> sum_;                  // the same, for a residual link
};

// Takes a team's job through a layer.
template <class T>
void run_job(Team& team, ForwardSlice<T>* slices, const Job& job, const Sequences& sequences,
             const Plan& plan);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
