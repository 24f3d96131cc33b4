// The forward time loop of one layer. The input is projected a block of steps at a time, so that
// the projection is still in the cache when the steps use it.
#include "activations.h"
#include "layer.h"
#include "spots.h"

namespace fused_gru::cpu {
namespace {

// One slice of the hidden units, for one team. "Gates" are columns [r | z | n] of these units.
template <class T>
class ForwardSlice {
 public:
  // What the slices of a team hand each other: the left factor of the recurrent product.
  struct Shared {
    Matrix<T> masked[2];    // (sequences, H): m*h; steps read one and write the other in turn
    Matrix<T> reset_state;  // (sequences, H): r*m*h, if reset comes before

    Shared(Scratch& scratch, const Stack& stack, const Plan& plan) {
      masked[0] = scratch.matrix<T>(plan.sequences, stack.hidden);
      masked[1] = plan.slices > 1 ? scratch.matrix<T>(plan.sequences, stack.hidden) : masked[0];
      if (!stack.reset_after) reset_state = scratch.matrix<T>(plan.sequences, stack.hidden);
    }
  };

  ForwardSlice(Scratch& scratch, const Plan& plan, const Shared& shared, int index,
               const Forward& pass, const Layer<T>& layer, const Tensor& output)
      : pass_(pass),
        layer_(layer),
        output_(output),
        shared_(shared),
        units_(Columns<T>::share(pass.hidden, index, plan.slices)),
        weight_ih_(scratch, pass.hidden, layer.inputs(), units_, plan, plan.block_rows),
        weight_hh_(scratch, pass.hidden, pass.hidden, units_, plan, plan.sequences) {
    const int64_t gates = kGates * units_.padded();
    for (T** row : {&bias_ih_, &bias_hh_, &gain_}) *row = scratch.take<T>(gates);
    inputs_ = scratch.matrix<T>(plan.block_rows, layer.inputs());
    projected_ = scratch.matrix<T>(plan.buffer_rows(), gates);
    recurrent_ = scratch.matrix<T>(plan.sequences, gates);
    state_ = scratch.matrix<T>(plan.sequences, units_.count);
    if (pass.masks) mask_ = scratch.matrix<T>(plan.sequences, units_.count);
  }

  void load_weights(int direction) {
    direction_ = direction;
    const Weights& weights = pass_.weights[layer_.cell(direction)];
    weight_ih_.load(weights.weight_ih);
    weight_hh_.load(weights.weight_hh);
    read_biases(pass_, layer_.cell(direction), units_, bias_ih_, bias_hh_);
    if (pass_.layer_norm) read_gates(weights.gain_hh, pass_.hidden, units_, gain_);
  }

  void start(const Sweep& sweep) {
    const int64_t cell = layer_.cell(direction_);
    read_rows(sweep.state_rows(pass_.h0, cell, units_.first), units_.count, state_);
    if (mask_) read_rows(sweep.state_rows(pass_.masks, cell, units_.first), units_.count, mask_);
    const Matrix<T> even = own(shared_.masked[0]), odd = own(shared_.masked[1]);
    for_each_spot<T>(sweep.count, units_.count, [&](auto at) FUSED_GRU_LAMBDA {
      const auto value = at.masked(at.load(state_), mask_);
      at.store(even, value);
      at.store(odd, value);
    });
  }

  void project(const Sweep& sweep, const Block& block) {
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      read_rows(sweep.rows(layer_.input, position, 0), layer_.inputs(), inputs_.from(row, 0));
    });
    weight_ih_.apply(inputs_, block.rows, kReset, kGates, {bias_ih_, 0},
                     projected_.from(block.first_row, 0));
  }

  // The whole of a step if reset comes after. `row` is its first row in the projection.
  void step(const Sweep& sweep, int64_t position, int64_t row) {
    const Step now = step_at(sweep, position, row);
    recur(now, shared_.masked[position & 1], kReset, kGates);
    const Matrix<T> bias{bias_hh_ + kCandidate * units_.padded(), 0};
    for_each_spot<T>(now.rows, units_.count, [=](auto at) FUSED_GRU_LAMBDA {
      const auto reset = now.gate(at, kReset), update = now.gate(at, kUpdate);
      const auto recurrent = at.load(now.recurrent(kCandidate)) + at.load(bias);
      if (now.saved) {
        at.store_exact(now.saved.reset(), reset);
        at.store_exact(now.saved.recurrent(), recurrent);
      }
      now.advance(at, update,
                  cell::candidate_reset_after(at.load(now.input(kCandidate)), reset, recurrent));
    });
    write_rows(state_, units_.count, output_rows(now));
  }

  // If reset comes before, the candidate needs r of every unit, and a step has these two phases.
  void reset_phase(const Sweep& sweep, int64_t position, int64_t row) {
    const Step now = step_at(sweep, position, row);
    recur(now, shared_.masked[position & 1], kReset, kCandidate);
    const Matrix<T> reset_state = own(shared_.reset_state);
    for_each_spot<T>(now.rows, units_.count, [=](auto at) FUSED_GRU_LAMBDA {
      const auto reset = now.gate(at, kReset);
      const auto operand = reset * at.masked(at.load(now.state), now.mask);
      at.store(reset_state, operand);
      if (now.saved) {
        at.store_exact(now.saved.reset(), reset);
        at.store_exact(now.saved.recurrent(), operand);
      }
    });
  }

  void candidate_phase(const Sweep& sweep, int64_t position, int64_t row) {
    const Step now = step_at(sweep, position, row);
    recur(now, shared_.reset_state, kCandidate, kGates);
    for_each_spot<T>(now.rows, units_.count, [=](auto at) FUSED_GRU_LAMBDA {
      now.advance(at, now.gate(at, kUpdate),
                  cell::candidate_reset_before(at.load(now.input(kCandidate)),
                                               at.load(now.recurrent(kCandidate))));
    });
    write_rows(state_, units_.count, output_rows(now));
  }

  void finish(const Sweep& sweep) {
    write_rows(state_, units_.count,
               sweep.state_rows(pass_.h_n, layer_.cell(direction_), units_.first));
    layer_.sequences.zero_padding(output_, sweep.first, sweep.count, output_column(), units_.count);
  }

 private:
  // The matrices of one step, each with one row for each live sequence.
  struct Step {
    const Sweep& sweep;
    int64_t position, rows, padded;
    Matrix<T> input_terms, recurrent_terms, state, mask, next_masked;
    Saved<T> saved;

    Matrix<T> input(Gate gate) const {
      return {input_terms.data + gate * padded, input_terms.pitch};
    }
    Matrix<T> recurrent(int gate) const {
      return {recurrent_terms.data + gate * padded, recurrent_terms.pitch};
    }

    template <class At>
    FUSED_GRU_INLINE auto gate(At at, Gate which) const {
      return cell::gate(at.load(input(which)), at.load(recurrent(which)));
    }

    template <class At, class V>
    FUSED_GRU_INLINE void advance(At at, V update, V candidate) const {
      const V previous = at.load(state), next = cell::next_state(update, candidate, previous);
      at.store(next_masked, at.masked(next, mask));
      at.store(state, next);
      if (!saved) return;
      at.store_exact(saved.update(), update);
      at.store_exact(saved.candidate(), candidate);
      at.store_exact(saved.previous(), previous);
    }
  };

  FUSED_GRU_INLINE Step step_at(const Sweep& sweep, int64_t position, int64_t row) const {
    return {sweep,
            position,
            sweep.alive(position),
            units_.padded(),
            projected_.from(row, 0),
            recurrent_,
            state_,
            mask_,
            own(shared_.masked[~position & 1]),
            layer_.saved_by(direction_).from(sweep.first_row(position), units_.first)};
  }

  // N(W_h left) for gates [first, last).
  FUSED_GRU_INLINE void recur(const Step& now, Matrix<T> left, int first, int last) {
    Hints hints{now.position % 2 == 1, {}, {}, last - first};
    if (now.rows >= kTileRows && first == kReset) {
      hints.saved = now.saved.upcoming(now.rows, units_.count);
      hints.output = output_rows(now).upcoming(units_.count);
      hints.saved.for_writing = hints.output.for_writing = true;
    }
    weight_hh_.apply(left, now.rows, first, last, {}, recurrent_, &hints);
    // Overwritten, not multiplied by zero, which would let NaN cross into the new sequence.
    layer_.sequences.for_each_reset(
        now.sweep.step(now.position), direction_, now.sweep.first, now.rows, [&](int64_t i) {
          std::fill_n(state_[i], now.padded, 0);
          std::fill_n(now.recurrent(first)[i], (last - first) * now.padded, 0);
        });
    for (int gate = first; pass_.layer_norm && gate < last; ++gate) {
      normalise(now.recurrent(gate), now.rows, units_.count, gain_ + gate * now.padded,
                now.saved.norm(gate));
    }
  }

  FUSED_GRU_INLINE Rows output_rows(const Step& now) const {
    return now.sweep.rows(output_, now.position, output_column());
  }

  Matrix<T> own(Matrix<T> all_units) const { return all_units.from(0, units_.first); }
  int64_t output_column() const { return direction_ * pass_.hidden + units_.first; }

  const Forward& pass_;
  const Layer<T>& layer_;
  const Tensor& output_;
  const Shared shared_;
  const Columns<T> units_;
  int direction_ = 0;
  ForwardWeights<T> weight_ih_, weight_hh_;
  T *bias_ih_, *bias_hh_, *gain_;  // (gates)
  Matrix<T> inputs_;               // (block rows, inputs)
  Matrix<T> projected_;            // (buffer rows, gates)
  Matrix<T> recurrent_;            // (sequences, gates)
  Matrix<T> state_, mask_;         // (sequences, units)
};

template <class T>
void run_sweep(Team& team, ForwardSlice<T>* slices, const Job& job, const Sweep& sweep,
               const Plan& plan, bool reset_after) {
  const auto project = [&](Team& crew, const Block& block) {
    crew.phase([&](int i) {
      if (block.begin == 0 && sweep.first == job.first) slices[i].load_weights(job.direction);
      if (block.begin == 0) slices[i].start(sweep);
      slices[i].project(sweep, block);
      if (sweep.steps == 0) slices[i].finish(sweep);
    });
  };
  const auto recur = [&](Team& crew, const Block& block) {
    sweep.for_each_step(block, [&](int64_t position, int64_t offset) {
      const int64_t row = block.first_row + offset;
      if (!reset_after) crew.phase([&](int i) { slices[i].reset_phase(sweep, position, row); });
      crew.phase([&](int i) {
        reset_after ? slices[i].step(sweep, position, row)
                    : slices[i].candidate_phase(sweep, position, row);
        if (position == sweep.steps - 1) slices[i].finish(sweep);
      });
    });
  };
  for_each_block(team, plan, sweep, project, recur);
}

}  // namespace

template <class T>
void forward_layer(const Forward& pass, const Layer<T>& layer, const Tensor& output) {
  const Plan plan = layer.plan(false);
  Scratch scratch;
  Workers<ForwardSlice<T>> workers(plan);
  scratch.allocate([&] { workers.carve(scratch, pass, layer, output); });
  workers.run(layer.sequences, pass.directions, [&](Team& team, auto* slices, const Job& job) {
    job.for_each_sweep(layer.sequences, plan, job.direction == 1, [&](const Sweep& sweep) {
      run_sweep(team, slices, job, sweep, plan, pass.reset_after);
    });
  });
}

template void forward_layer(const Forward&, const Layer<float>&, const Tensor&);
template void forward_layer(const Forward&, const Layer<double>&, const Tensor&);

}  // namespace fused_gru::cpu
