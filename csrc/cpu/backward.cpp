// The backward time loop of one layer. Steps leave the gradients of their gates in a block, and
// each full block goes through the products that give the gradients of the weights and the input.
#include "cpu/backward_unit.h"
#include "cpu/batch_norm.h"
#include "cpu/block_products.h"
#include "cpu/recomputation.h"
#include "cpu/scales.h"
#include "cpu/workers.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

template <class T>
struct BackwardWork {
  const Backward& pass;
  const Layer<T>& layer;
  const Tensor& grad_output;
  bool wants_input;
  const ScaleGradients<T>& grad_scales;
};

// One slice of the hidden units, for one team.
//
// A step's product with weight_hh needs the gates of every slice. So a phase ends with this slice's
// share of that product, and the next one begins by collecting the shares.
template <class T>
class BackwardSlice {
 public:
  struct Shared {
    PartialSums<T> of_states[2];  // (sequences, H); consecutive phases take turns
    PartialSums<T> of_input;      // (block rows, inputs)

    Shared(Scratch& scratch, const Plan& plan, const BackwardWork<T>& work) {
      of_states[0] = {scratch, plan.slices, plan.sequences, work.pass.hidden};
      of_states[1] = plan.slices == 1
                         ? of_states[0]
                         : PartialSums<T>(scratch, plan.slices, plan.sequences, work.pass.hidden);
      if (work.wants_input) of_input = {scratch, plan.slices, plan.block_rows, work.layer.inputs()};
    }
  };

  BackwardSlice(Scratch& scratch, const Plan& plan, const Shared& shared, int index,
                const BackwardWork<T>& work)
      : pass_(work.pass),
        layer_(work.layer),
        grad_output_(work.grad_output),
        grad_scales_(work.grad_scales),
        shared_(shared),
        index_(index),
        gates_(pass_.gates()),
        variant_(pass_.variant()),
        prefetches_from_(fewest_prefetching_rows(plan)),
        adds_in_place_(plan.slices == 1 && !pass_.masks),
        units_(Columns<T>::share(pass_.hidden, index, plan.slices)),
        weight_hh_(scratch, pass_, units_, pass_.hidden,
                   layer_.packs(plan, &Weights::weight_hh, pass_.hidden), plan.format,
                   plan.sequences),
        scales_(scratch, pass_, plan.sequences, units_),
        products_(scratch, plan, layer_, index, units_, work.wants_input, shared.of_input) {
    const int64_t gates = gates_ * units_.padded();
    if (pass_.states_only) recomputation_.emplace(scratch, plan, layer_, units_);
    gain_ = scratch.take<T>(gates);
    grads_.of_inputs = scratch.matrix<T>(plan.buffer_rows(), gates);
    grads_.of_recurrents = scratch.matrix<T>(plan.buffer_rows(), gates);
    sums_ = scratch.matrix<T>(kSumRows, units_.count);
    carry_ = scratch.matrix<T>(plan.sequences, units_.count);
    incoming_ = scratch.matrix<T>(plan.sequences, units_.count);
    if (pass_.masks) mask_ = scratch.matrix<T>(plan.sequences, pass_.hidden);
    if (variant_.scales_update || variant_.scales_state) {
      scale_grads_ = scratch.matrix<T>(plan.sequences, units_.count);
    }
  }

  void load_weights(int direction, const PartTotals<T>& totals, const Tensor& grad_input) {
    direction_ = direction;
    products_.start(direction, totals, grad_input);
    const Weights& weights = pass_.weights[layer_.cell(direction)];
    weight_hh_.load(weights.weight_hh);
    if (recomputation_) recomputation_->load_weights(direction);
    if (weights.gain_hh) read_gates(pass_, weights.gain_hh, units_, gain_);
    clear_rows(sums_, kSumRows, units_.count);
  }

  void start(const Sweep& sweep) {
    const int64_t cell = layer_.cell(direction_);
    read_rows(sweep.state_rows(pass_.grad_h_n, cell, units_.first), units_.count, carry_);
    if (mask_) read_rows(sweep.state_rows(pass_.masks, cell, 0), pass_.hidden, mask_);
  }

  void begin_block(const Sweep& sweep, const Block& block) const {
    if (recomputation_) recomputation_->multiply(sweep, block, mask_, grads_);
  }

  // The gradients of a step's gates: all but r's, if the reset comes before the product. `row` is
  // the step's first row in the block's gradients.
  void gates(const Sweep& sweep, int64_t position, int64_t row) {
    if (recomputation_) recomputation_->form_gates(sweep, position, row, grads_);
    const BackwardRows<T> rows = rows_at(sweep, position, row);
    const int64_t cell = layer_.cell(direction_);
    read_rows(incoming_rows(sweep, position), units_.count, incoming_);
    scales_.read_update(sweep, position, cell);
    scales_.read_state(sweep, position);
    const Matrix<T> of_output = incoming_;
    const bool reset_after = pass_.reset_after;
    update_carry(rows, [=](auto& unit, auto& grad) FUSED_GRU_LAMBDA {
      grad = grad + unit.at.load(of_output);
      reset_after ? step::backward(unit, grad) : step::backward_candidate(unit, grad);
    });
    if (grad_scales_.update) {
      scales_.apply_zoneout(sweep, position, cell, scale_grads_, scale_grads_);
      grad_scales_.update.add(sweep, position, direction_, index_, units_, scale_grads_);
    }
    unnormalise(rows, reset_after ? 0 : 1, gates_);
    if (reset_after) return propagate(sweep, position, rows);
    weight_hh_.apply(rows.recurrent_grads, rows.count, gates_ - 1, gates_, {},
                     shared_.of_states[1].of(index_));
  }

  // If the reset comes before the product, r's gradient needs the candidate's of every unit.
  void reset_gate(const Sweep& sweep, int64_t position, int64_t row) {
    const BackwardRows<T> rows = rows_at(sweep, position, row);
    const Matrix<T> of_operand = shared_.of_states[1].collect(rows.count, units_, incoming_);
    update_carry(rows, [=](auto& unit, auto& grad) FUSED_GRU_LAMBDA {
      step::backward_reset(unit, unit.at.load(of_operand), grad);
    });
    unnormalise(rows, 0, 1);
    propagate(sweep, position, rows);
  }

  // Completes the gradient of the state that a step started from.
  void complete(const Sweep& sweep, int64_t position) {
    if (!owes_state(sweep, position)) return;
    const int64_t rows = sweep.alive(position);
    if (!adds_in_place_) {
      const Matrix<T> carry = carry_, mask = own(mask_);
      const Matrix<T> product = of_state(position).collect(rows, units_, incoming_);
      elementwise<T>(rows, units_.count, [=](auto at) FUSED_GRU_LAMBDA {
        at.store(carry, at.load(carry) + at.masked(at.load(product), mask));
      });
    }
    if (variant_.scales_state) unscale(sweep, position);
    layer_.sequences.for_each_reset(sweep.step(position), direction_, sweep.first, rows,
                                    [&](int64_t i) { std::fill_n(carry_[i], units_.padded(), 0); });
  }

  void end_block(const Sweep& sweep, const Block& block) {
    products_.take_sums(sums_);
    if (block.end < sweep.steps) return;
    write_rows(carry_, units_.count,
               sweep.state_rows(pass_.grad_h0, layer_.cell(direction_), units_.first));
    products_.zero_padding(sweep);
  }

  void multiply(const Sweep& sweep, const Block& block) {
    products_.multiply(sweep, block, grads_, mask_);
  }
  void write_input_gradient(const Sweep& sweep, const Block& block) const {
    products_.write_input_gradient(sweep, block);
  }

 private:
  FUSED_GRU_INLINE BackwardRows<T> rows_at(const Sweep& sweep, int64_t position,
                                           int64_t row) const {
    return {.count = sweep.alive(position),
            .units = units_.count,
            .gate_pitch = units_.padded(),
            .input_grads = grads_.of_inputs.from(row, 0),
            .recurrent_grads = grads_.of_recurrents.from(row, 0),
            .sums = sums_,
            .carry = carry_,
            .variant = variant_,
            .mask = own(mask_),
            .update_scale = scales_.update,
            .state_scale = scales_.state,
            .scale_grads = scale_grads_,
            .saved = recomputation_ ? recomputation_->saved()
                                    : layer_.saved_at(direction_, sweep, position, units_.first)};
  }

  // Whether anything needs the gradient of the state that a step started from.
  bool owes_state(const Sweep& sweep, int64_t position) const {
    return position < sweep.steps - 1 || pass_.grad_h0 || grad_scales_.state;
  }

  // Where a step puts its shares of the state's gradient. With the reset before, that is always
  // of_states[0], because the step's first phase puts the gradient of r*m*g in the other.
  const PartialSums<T>& of_state(int64_t position) const {
    return shared_.of_states[pass_.reset_after ? position & 1 : 0];
  }

  // This slice's share of the gradient of m*g.
  FUSED_GRU_INLINE void propagate(const Sweep& sweep, int64_t position,
                                  const BackwardRows<T>& rows) {
    if (!owes_state(sweep, position)) return;
    const int gates = gates_ - !pass_.reset_after;
    Hints hints{.backwards = position % 2 == 1};
    if (rows.count >= prefetches_from_ && position < sweep.steps - 1) {
      hints = step_hints(position, layer_.saved_at(direction_, sweep, position + 1, units_.first),
                         incoming_rows(sweep, position + 1), units_.count, pass_.hidden);
    }
    weight_hh_.apply(rows.recurrent_grads, rows.count, 0, gates,
                     adds_in_place_ ? carry_ : Matrix<T>{},
                     adds_in_place_ ? carry_ : of_state(position).of(index_), &hints);
  }

  // From the gradient of the scaled state to those of the state and of its scale.
  void unscale(const Sweep& sweep, int64_t position) {
    update_carry(rows_at(sweep, position, 0),
                 [](auto& unit, auto& grad) FUSED_GRU_LAMBDA { step::backward_state(unit, grad); });
    if (!grad_scales_.state) return;
    grad_scales_.state.add(sweep, position, direction_, index_, units_, scale_grads_);
  }

  FUSED_GRU_INLINE Rows incoming_rows(const Sweep& sweep, int64_t position) const {
    return sweep.rows(grad_output_, position, direction_ * pass_.hidden + units_.first);
  }

  FUSED_GRU_INLINE void unnormalise(const BackwardRows<T>& rows, int first, int last) {
    for (int gate = first; pass_.norm != Norm::none && gate < last; ++gate) {
      const auto backward =
          pass_.norm == Norm::layer ? layer_norm_backward<T> : BatchNorm<T>::backward;
      backward(rows.of_gate(rows.recurrent_grads, gate), rows.count, units_.count,
               gain_ + gate * units_.padded(), sums_[kGainSums + gate], rows.saved.norm(gate));
    }
  }

  Matrix<T> own(Matrix<T> all_units) const { return all_units.from(0, units_.first); }

  const Backward& pass_;
  const Layer<T>& layer_;
  const Tensor& grad_output_;
  const ScaleGradients<T>& grad_scales_;
  const Shared shared_;
  const int index_, gates_;
  const Variant variant_;
  const int prefetches_from_;
  const bool adds_in_place_;  // whether the product with weight_hh goes straight into the carry
  const Columns<T> units_;
  BackwardWeights<T> weight_hh_;
  StepScales<T> scales_;
  BlockProducts<T> products_;
  std::optional<Recomputation<T>> recomputation_;
  int direction_ = 0;
  T* gain_;  // [r | z | n] of these units
  GateGradients<T> grads_;
  Matrix<T> sums_;         // (kSumRows, units), over the current block
  Matrix<T> carry_;        // (sequences, units): the gradient of the state
  Matrix<T> incoming_;     // (sequences, units): on its way into the carry
  Matrix<T> mask_;         // (sequences, H)
  Matrix<T> scale_grads_;  // (sequences, units)
};

// `load(slice)` readies a slice for the job that the sweep belongs to.
template <class T, class Load>
void run_sweep(Team& team, BackwardSlice<T>* slices, const Sweep& sweep, const Plan& plan,
               bool reset_after, const Load& load) {
  const auto recur = [&](Team& crew, const Block& block) {
    const auto arrive_at = [&](int64_t position, BackwardSlice<T>& slice) {
      if (position == 0) load(slice), slice.start(sweep);
      if (position > block.begin) slice.complete(sweep, position - 1);
    };
    sweep.for_each_step(block, [&](int64_t position, int64_t offset) {
      const int64_t row = block.first_row + offset;
      crew.phase([&](int i) {
        arrive_at(position, slices[i]);
        if (position == block.begin) slices[i].begin_block(sweep, block);
        slices[i].gates(sweep, position, row);
      });
      if (!reset_after) crew.phase([&](int i) { slices[i].reset_gate(sweep, position, row); });
    });
    crew.phase([&](int i) {
      arrive_at(block.end, slices[i]);
      slices[i].end_block(sweep, block);
      // A slice's products need only its own gates, so only a pipeline leaves them for later.
      if (!plan.pipelined) slices[i].multiply(sweep, block);
    });
  };
  const auto products = [&](Team& crew, const Block& block) {
    crew.phase([&](int i) {
      if (plan.pipelined) slices[i].multiply(sweep, block);
      slices[i].write_input_gradient(sweep, block);
    });
  };
  for_each_block(team, plan, sweep, recur, products);
}

// Adds up one share of the two directions' gradients of the input.
template <class T>
void add_directions(const Layer<T>& layer, const Tensor (&terms)[2], const Tensor& grad_input,
                    int share, int shares) {
  constexpr int64_t kRun = 256;
  T buffers[2][kRun];
  const Matrix<T> sum{buffers[0], 0}, other{buffers[1], 0};
  const Sequences& sequences = layer.sequences;
  if (share == 0 && terms[0].data != grad_input.data) {
    sequences.zero_padding(grad_input, 0, layer.stack.batch, 0, layer.inputs());
  }
  for (int64_t step = share; step < layer.stack.steps; step += shares) {
    for (int64_t i = 0; i < sequences.alive(step); ++i) {
      for (int64_t column = 0; column < layer.inputs(); column += kRun) {
        const int64_t count = std::min(kRun, layer.inputs() - column);
        const auto row = [&](const Tensor& tensor) {
          return sequences.at_step(tensor, step, i, 1, column);
        };
        read_rows(row(terms[0]), count, sum);
        read_rows(row(terms[1]), count, other);
        add_rows(sum, other, 1, count);
        write_rows(sum, count, row(grad_input));
      }
    }
  }
}

}  // namespace

template <class T>
void backward_layer(const Backward& pass, const Layer<T>& layer, const Tensor& grad_output,
                    const Tensor& grad_input, ScaleGradients<T>& grad_scales) {
  const Plan plan = layer.plan(true);
  Scratch scratch;
  Workers<BackwardSlice<T>> workers(plan);
  std::vector<CellGradients<T>> cells;
  Tensor grad_inputs[2] = {grad_input, {}};  // by direction
  const int64_t reverse_values =
      pass.directions == 2 && grad_input ? pass.rows * layer.inputs() : 0;
  scratch.allocate([&] {
    workers.carve(scratch,
                  BackwardWork<T>{pass, layer, grad_output, bool(grad_input), grad_scales});
    grad_scales.each([&](auto& scale) { scale.carve(scratch, plan); });
    cells.clear();
    for (int direction = 0; direction < pass.directions; ++direction) {
      cells.emplace_back(scratch, pass.grad_weights[layer.cell(direction)], layer, plan);
    }
    // Each direction has its own gradient of the input. The forward direction's goes straight into
    // the result, unless that has a narrower dtype and would round it before the two are added.
    for (int i = grad_input.dtype == kDtype<T>; reverse_values > 0 && i < 2; ++i) {
      grad_inputs[i] = layer.sequences.tensor_on(scratch.take<T>(reverse_values), layer.inputs());
    }
  });

  grad_scales.each([](auto& scale) { scale.begin_layer(); });
  workers.run(layer.sequences, pass.directions, [&](Team& team, auto* slices, const Job& job) {
    job.for_each_sweep(layer.sequences, plan, job.direction == 0, [&](const Sweep& sweep) {
      const auto load = [&](BackwardSlice<T>& slice) {
        if (sweep.first != job.first) return;
        slice.load_weights(job.direction, cells[job.direction].part(job.part),
                           grad_inputs[job.direction]);
      };
      run_sweep(team, slices, sweep, plan, pass.reset_after, load);
    });
  });

  grad_scales.each([](auto& scale) { scale.end_layer(); });

  constexpr int64_t kValuesPerThread = 1 << 15;
  const int64_t work = reverse_values + pass.directions * cells[0].work();
  const int shares = std::clamp<int64_t>(work / kValuesPerThread, 1, plan.workers());
  parallel(shares, [&](int share) {
    for (const CellGradients<T>& cell : cells) cell.finish(share, shares);
    if (grad_inputs[1]) add_directions(layer, grad_inputs, grad_input, share, shares);
  });
}

template void backward_layer(const Backward&, const Layer<float>&, const Tensor&, const Tensor&,
                             ScaleGradients<float>&);
template void backward_layer(const Backward&, const Layer<double>&, const Tensor&, const Tensor&,
                             ScaleGradients<double>&);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
