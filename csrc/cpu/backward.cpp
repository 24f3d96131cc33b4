// The backward time loop of one layer. Steps leave the gradients of their gates in a block, and
// each full block goes through the products that give the gradients of the weights and the input.
#include "cpu/backward_unit.h"
#include "cpu/batch_norm.h"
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

// One slice of the hidden units, and of the input's columns, for one team.
template <class T>
class BackwardSlice {
 public:
  // What the slices of a team hand each other. Both are (buffer rows, [r | z | n] of all units).
  struct Shared {
    Matrix<T> input_grads;      // of W_i x
    Matrix<T> recurrent_grads;  // of the recurrent products

    Shared(Scratch& scratch, const Plan& plan, const BackwardWork<T>& work) {
      const int64_t gates = work.pass.gates() * vectors_for<T>(work.pass.hidden) * kLanes<T>;
      input_grads = scratch.matrix<T>(plan.buffer_rows(), gates);
      recurrent_grads = scratch.matrix<T>(plan.buffer_rows(), gates);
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
        units_(Columns<T>::share(pass_.hidden, index, plan.slices)),
        columns_(Columns<T>::share(work.wants_input ? layer_.inputs() : 0, index, plan.slices)),
        weight_ih_(scratch, pass_, columns_, packs(plan, &Weights::weight_ih, layer_.inputs()),
                   plan.format, work.wants_input ? plan.block_rows : 0),
        weight_hh_(scratch, pass_, units_, packs(plan, &Weights::weight_hh, pass_.hidden),
                   plan.format, plan.sequences),
        totals_(scratch, plan, layer_, units_),
        scales_(scratch, pass_, plan.sequences, units_) {
    gain_ = scratch.take<T>(gates_ * units_.padded());
    sums_ = scratch.matrix<T>(kSumRows, units_.count);
    carry_ = scratch.matrix<T>(plan.sequences, units_.count);
    incoming_ = scratch.matrix<T>(plan.sequences, units_.count);
    if (pass_.masks) mask_ = scratch.matrix<T>(plan.sequences, pass_.hidden);
    if (variant_.scales_update || variant_.scales_state)
      scale_grads_ = scratch.matrix<T>(plan.sequences, units_.count);
    if (variant_.scales_state) all_scales_ = scratch.matrix<T>(plan.sequences, pass_.hidden);
    const int64_t widest = std::max(layer_.inputs(), pass_.hidden);
    operands_ = scratch.matrix<T>(vectors_for<T>(widest), plan.block_rows * kLanes<T>);
    stage_ = scratch.matrix<T>(kLanes<T>, layer_.inputs());
    grad_inputs_ = scratch.matrix<T>(plan.block_rows, columns_.count);
  }

  void load_weights(int direction, const PartTotals<T>& totals, const Tensor& grad_input) {
    direction_ = direction;
    totals_.start(totals);
    grad_input_ = grad_input;
    const Weights& weights = pass_.weights[layer_.cell(direction)];
    weight_ih_.load(weights.weight_ih);
    weight_hh_.load(weights.weight_hh);
    if (weights.gain_hh) read_gates(pass_, weights.gain_hh, units_, gain_);
    clear_rows(sums_, kSumRows, units_.count);
  }

  void start(const Sweep& sweep) {
    const int64_t cell = layer_.cell(direction_);
    read_rows(sweep.state_rows(pass_.grad_h_n, cell, units_.first), units_.count, carry_);
    if (mask_) read_rows(sweep.state_rows(pass_.masks, cell, 0), pass_.hidden, mask_);
  }

  // The gradients of a step's gates: all but r's, if the reset comes before the product. `row` is
  // the step's first row in the shared gradients.
  void gates(const Sweep& sweep, int64_t position, int64_t row) {
    const BackwardRows<T> rows = rows_at(sweep, position, row);
    read_rows(incoming_rows(sweep, position), units_.count, incoming_);
    const int64_t cell = layer_.cell(direction_);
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
  }

  // If the reset comes before the product, r's gradient needs the candidate's of every unit.
  void reset_gate(const Sweep& sweep, int64_t position, int64_t row) {
    const BackwardRows<T> rows = rows_at(sweep, position, row);
    const Matrix<T> of_operand = incoming_;
    weight_hh_.apply(shared_.recurrent_grads.from(row, 0), rows.count, gates_ - 1, gates_, {},
                     of_operand);
    update_carry(rows, [=](auto& unit, auto& grad) FUSED_GRU_LAMBDA {
      step::backward_reset(unit, unit.at.load(of_operand), grad);
    });
    unnormalise(rows, 0, 1);
  }

  // Completes the gradient of the state that a step started from.
  void propagate(const Sweep& sweep, int64_t position, int64_t row) {
    const bool first_step = position == sweep.steps - 1;
    if (first_step && !pass_.grad_h0 && !grad_scales_.state) return;
    const int64_t rows = sweep.alive(position);
    const Matrix<T> grads = shared_.recurrent_grads.from(row, 0);

    Hints hints{.backwards = position % 2 == 1};
    if (rows >= NativeTile::kRows && !first_step) {
      hints = step_hints(position, layer_.saved_at(direction_, sweep, position + 1, units_.first),
                         incoming_rows(sweep, position + 1), units_.count, 1);
    }
    if (!mask_) {
      weight_hh_.apply(grads, rows, 0, of_state(), carry_, carry_, &hints);
    } else {
      weight_hh_.apply(grads, rows, 0, of_state(), {}, incoming_, &hints);
      const Matrix<T> carry = carry_, incoming = incoming_, mask = own(mask_);
      elementwise<T>(rows, units_.count, [=](auto at) FUSED_GRU_LAMBDA {
        at.store(carry, at.load(carry) + at.load(incoming) * at.load(mask));
      });
    }
    if (variant_.scales_state) unscale(sweep, position);
    layer_.sequences.for_each_reset(sweep.step(position), direction_, sweep.first, rows,
                                    [&](int64_t i) { std::fill_n(carry_[i], units_.padded(), 0); });
  }

  void flush_sums() { totals_.take_sums(sums_); }

  void weight_gradients(const Sweep& sweep, const Block& block) {
    const auto add = [&](Matrix<T> total, Matrix<T> grads, int64_t columns, int first, int last) {
      totals_.add_product(total, grads.from(block.first_row, 0), block.rows, operands_, columns,
                          first, last);
    };
    totals_.begin_block();
    if (const Matrix<T> total = totals_.recent().weight_hh) {
      gather_operands(sweep, block, kSavedPrevious);
      add(total, shared_.recurrent_grads, pass_.hidden, 0, of_state());
      if (!pass_.reset_after) {
        gather_operands(sweep, block, kSavedRecurrent);
        add(total, shared_.recurrent_grads, pass_.hidden, gates_ - 1, gates_);
      }
    }
    if (const Matrix<T> total = totals_.recent().weight_ih) {
      sweep.for_each_step(block, [&](int64_t position, int64_t row) {
        read_to_panels(sweep.rows(layer_.input, position, 0), layer_.inputs(), stage_, operands_,
                       row);
      });
      add(total, shared_.input_grads, layer_.inputs(), 0, gates_);
    }
  }

  void input_gradient(const Sweep& sweep, const Block& block) {
    if (columns_.count == 0) return;
    weight_ih_.apply(shared_.input_grads.from(block.first_row, 0), block.rows, 0, gates_, {},
                     grad_inputs_);
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      write_rows(grad_inputs_.from(row, 0), columns_.count,
                 sweep.rows(grad_input_, position, columns_.first));
    });
  }

  void finish(const Sweep& sweep) {
    write_rows(carry_, units_.count,
               sweep.state_rows(pass_.grad_h0, layer_.cell(direction_), units_.first));
    layer_.sequences.zero_padding(grad_input_, sweep.first, sweep.count, columns_.first,
                                  columns_.count);
  }

 private:
  FUSED_GRU_INLINE BackwardRows<T> rows_at(const Sweep& sweep, int64_t position,
                                           int64_t row) const {
    return {.count = sweep.alive(position),
            .units = units_.count,
            .gate_pitch = vectors_for<T>(pass_.hidden) * kLanes<T>,
            .input_grads = shared_.input_grads.from(row, units_.first),
            .recurrent_grads = shared_.recurrent_grads.from(row, units_.first),
            .sums = sums_,
            .carry = carry_,
            .variant = variant_,
            .mask = own(mask_),
            .update_scale = scales_.update,
            .state_scale = scales_.state,
            .scale_grads = scale_grads_,
            .saved = layer_.saved_at(direction_, sweep, position, units_.first)};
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

  // Copies what a recurrent product multiplied, for a block's rows, into the operands: m*g for
  // kSavedPrevious, and r*m*g for kSavedRecurrent.
  void gather_operands(const Sweep& sweep, const Block& block, Slot slot) {
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      const Matrix<T> factors =
          slot == kSavedPrevious ? mask_times_scale(sweep, position) : Matrix<T>{};
      copy_to_panels(layer_.saved_at(direction_, sweep, position, 0)[slot], sweep.alive(position),
                     pass_.hidden, factors, operands_.from(0, row * kLanes<T>));
    });
  }

  // m*s of all units at a step; absent if there is neither.
  Matrix<T> mask_times_scale(const Sweep& sweep, int64_t position) const {
    if (!all_scales_) return mask_;
    const Matrix<T> scales = all_scales_, mask = mask_;
    read_rows(sweep.rows(pass_.state_scale.values, position, 0), pass_.hidden, scales);
    elementwise<T>(mask ? sweep.alive(position) : 0, pass_.hidden, [=](auto at) FUSED_GRU_LAMBDA {
      at.store(scales, at.load(scales) * at.load(mask));
    });
    return scales;
  }

  // The end of the gates whose recurrent product is of m*g.
  int of_state() const { return pass_.reset_after ? gates_ : gates_ - 1; }

  bool packs(const Plan& plan, Tensor Weights::* matrix, int64_t columns) const {
    const auto usable = [&](int direction) {
      return is_padded<T>(pass_.weights[layer_.cell(direction)].*matrix, columns);
    };
    return plan.prepacked || !usable(0) || !usable(pass_.directions - 1);
  }

  Matrix<T> own(Matrix<T> all_units) const { return all_units.from(0, units_.first); }

  const Backward& pass_;
  const Layer<T>& layer_;
  const Tensor& grad_output_;
  const ScaleGradients<T>& grad_scales_;
  const Shared shared_;
  const int index_, gates_;
  const Variant variant_;
  const Columns<T> units_, columns_;
  BackwardWeights<T> weight_ih_, weight_hh_;
  SliceTotals<T> totals_;
  StepScales<T> scales_;
  int direction_ = 0;
  Tensor grad_input_;
  T* gain_;                // [r | z | n] of these units
  Matrix<T> sums_;         // (kSumRows, units), over the current block
  Matrix<T> carry_;        // (sequences, units): the gradient of the state
  Matrix<T> incoming_;     // (sequences, units): on its way into the carry
  Matrix<T> mask_;         // (sequences, H)
  Matrix<T> scale_grads_;  // (sequences, units)
  Matrix<T> all_scales_;   // (sequences, H): the state scale, for the gradient of weight_hh
  Matrix<T> operands_;     // panels of a block's inputs or states
  Matrix<T> stage_;        // inputs that have to be converted
  Matrix<T> grad_inputs_;  // (block rows, columns)
};

// `load(slice)` readies a slice for the job that the sweep belongs to.
template <class T, class Load>
void run_sweep(Team& team, BackwardSlice<T>* slices, const Sweep& sweep, const Plan& plan,
               bool reset_after, const Load& load) {
  const auto recur = [&](Team& crew, const Block& block) {
    // A step's product needs the gates of every slice, so it opens the next phase.
    int64_t last_row = 0;
    const auto arrive_at = [&](int64_t position, BackwardSlice<T>& slice) {
      if (position == 0) load(slice), slice.start(sweep);
      if (position > block.begin) slice.propagate(sweep, position - 1, last_row);
    };
    sweep.for_each_step(block, [&](int64_t position, int64_t offset) {
      const int64_t row = block.first_row + offset;
      crew.phase([&](int i) {
        arrive_at(position, slices[i]);
        slices[i].gates(sweep, position, row);
      });
      if (!reset_after) crew.phase([&](int i) { slices[i].reset_gate(sweep, position, row); });
      last_row = row;
    });
    crew.phase([&](int i) {
      arrive_at(block.end, slices[i]);
      slices[i].flush_sums();
      if (block.end == sweep.steps) slices[i].finish(sweep);
    });
  };
  const auto products = [&](Team& crew, const Block& block) {
    crew.phase([&](int i) {
      slices[i].weight_gradients(sweep, block);
      slices[i].input_gradient(sweep, block);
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
      cells.emplace_back(scratch, pass.grad_weights[layer.cell(direction)], layer, plan.parts,
                         layer.sequences.rows() / plan.parts / plan.block_rows);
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
