// The backward time loop of one layer. Steps leave the gradients of their gates in a block, and
// each full block goes through the products that give the gradients of the weights and the input.
#include "cpu/gradients.h"
#include "cpu/workers.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

template <class T>
struct BackwardWork {
  const Backward& pass;
  const Layer<T>& layer;
  const Tensor& grad_output;
  bool wants_input;
};

// The matrices of one step of a slice, each with one row for each live sequence.
template <class T>
struct BackwardRows {
  int64_t count, units;
  int64_t gate_pitch;                      // from one gate to the next in a row of gradients
  Matrix<T> input_grads, recurrent_grads;  // of x_g and of h_g
  Matrix<T> sums;                          // their column sums, which are the biases' gradients
  Matrix<T> mask;
  Saved<T> saved;

  Matrix<T> of_gate(Matrix<T> grads, int gate) const {
    return {grads.data + gate * gate_pitch, grads.pitch};
  }
};

// A few registers of those, as the unit of core/step.h.
template <class T, class At>
struct BackwardUnit {
  using Value = typename At::V;
  const BackwardRows<T>& rows;
  At at;

  FUSED_GRU_INLINE Value masked(Value value) const { return at.masked(value, rows.mask); }
  FUSED_GRU_INLINE Value saved(Slot slot) const { return at.load_exact(rows.saved[slot]); }
  FUSED_GRU_INLINE void record(Gate gate, Value of_input, Value of_recurrent) const {
    at.store(rows.of_gate(rows.input_grads, gate), of_input);
    at.store(rows.of_gate(rows.recurrent_grads, gate), of_recurrent);
    at.accumulate(rows.sums[kBiasIhSums + int{gate}], of_input);
    at.accumulate(rows.sums[kBiasHhSums + int{gate}], of_recurrent);
  }
};

// Calls body(unit, the state's gradient, what comes in beside it), which updates that gradient.
template <class T, class Body>
FUSED_GRU_INLINE void for_each_unit(const BackwardRows<T>& rows, Matrix<T> carry,
                                    Matrix<T> incoming, const Body& body) {
  elementwise<T>(rows.count, rows.units, [=](auto at) FUSED_GRU_LAMBDA {
    const BackwardUnit<T, decltype(at)> unit{rows, at};
    auto grad = at.load(carry);
    body(unit, grad, at.load(incoming));
    at.store(carry, grad);
  });
}

// One slice of the hidden units, and of the input's columns, for one team.
template <class T>
class BackwardSlice {
 public:
  // What the slices of a team hand each other. Both are (buffer rows, [r | z | n] of all units).
  struct Shared {
    Matrix<T> input_grads;      // of W_i x
    Matrix<T> recurrent_grads;  // of the recurrent products

    Shared(Scratch& scratch, const Plan& plan, const BackwardWork<T>& work) {
      const int64_t gates = kGates * vectors_for<T>(work.pass.hidden) * kLanes<T>;
      input_grads = scratch.matrix<T>(plan.buffer_rows(), gates);
      recurrent_grads = scratch.matrix<T>(plan.buffer_rows(), gates);
    }
  };

  BackwardSlice(Scratch& scratch, const Plan& plan, const Shared& shared, int index,
                const BackwardWork<T>& work)
      : pass_(work.pass),
        layer_(work.layer),
        grad_output_(work.grad_output),
        shared_(shared),
        units_(Columns<T>::share(pass_.hidden, index, plan.slices)),
        columns_(Columns<T>::share(work.wants_input ? layer_.inputs() : 0, index, plan.slices)),
        weight_ih_(scratch, pass_.hidden, columns_,
                   packs(plan, &Weights::weight_ih, layer_.inputs()), plan.format,
                   work.wants_input ? plan.block_rows : 0),
        weight_hh_(scratch, pass_.hidden, units_, packs(plan, &Weights::weight_hh, pass_.hidden),
                   plan.format, plan.sequences),
        totals_(scratch, plan, layer_.inputs(), pass_.hidden, units_) {
    gain_ = scratch.take<T>(kGates * units_.padded());
    sums_ = scratch.matrix<T>(kSumRows, units_.count);
    carry_ = scratch.matrix<T>(plan.sequences, units_.count);
    incoming_ = scratch.matrix<T>(plan.sequences, units_.count);
    if (pass_.masks) mask_ = scratch.matrix<T>(plan.sequences, pass_.hidden);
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
    if (weights.gain_hh) read_gates(weights.gain_hh, pass_.hidden, units_, gain_);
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
    const bool reset_after = pass_.reset_after;
    for_each_unit(rows, carry_, incoming_,
                  [=](auto& unit, auto& grad, auto of_output) FUSED_GRU_LAMBDA {
                    grad = grad + of_output;
                    reset_after ? step::backward(unit, grad) : step::backward_candidate(unit, grad);
                  });
    unnormalise(rows, reset_after ? kReset : kUpdate, kGates);
  }

  // If the reset comes before the product, r's gradient needs the candidate's of every unit.
  void reset_gate(const Sweep& sweep, int64_t position, int64_t row) {
    const BackwardRows<T> rows = rows_at(sweep, position, row);
    weight_hh_.apply(shared_.recurrent_grads.from(row, 0), rows.count, kCandidate, kGates, {},
                     incoming_);
    for_each_unit(rows, carry_, incoming_,
                  [](auto& unit, auto& grad, auto of_operand)
                      FUSED_GRU_LAMBDA { step::backward_reset(unit, of_operand, grad); });
    unnormalise(rows, kReset, kUpdate);
  }

  // Completes the gradient of the state that a step started from.
  void propagate(const Sweep& sweep, int64_t position, int64_t row) {
    const bool first_step = position == sweep.steps - 1;
    if (first_step && !pass_.grad_h0) return;
    const int64_t rows = sweep.alive(position);
    const Matrix<T> grads = shared_.recurrent_grads.from(row, 0);

    Hints hints{.backwards = position % 2 == 1};
    if (rows >= NativeTile::kRows && !first_step) {
      hints = step_hints(position, saved_at(sweep, position + 1),
                         incoming_rows(sweep, position + 1), units_.count, 1);
    }
    if (!mask_) {
      weight_hh_.apply(grads, rows, kReset, of_state(), carry_, carry_, &hints);
    } else {
      weight_hh_.apply(grads, rows, kReset, of_state(), {}, incoming_, &hints);
      const Matrix<T> carry = carry_, incoming = incoming_, mask = own(mask_);
      elementwise<T>(rows, units_.count, [=](auto at) FUSED_GRU_LAMBDA {
        at.store(carry, at.load(carry) + at.load(incoming) * at.load(mask));
      });
    }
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
      gather_states(sweep, block, kSavedPrevious, mask_);
      add(total, shared_.recurrent_grads, pass_.hidden, kReset, of_state());
      if (!pass_.reset_after) {
        gather_states(sweep, block, kSavedRecurrent, {});
        add(total, shared_.recurrent_grads, pass_.hidden, kCandidate, kGates);
      }
    }
    if (const Matrix<T> total = totals_.recent().weight_ih) {
      sweep.for_each_step(block, [&](int64_t position, int64_t row) {
        read_to_panels(sweep.rows(layer_.input, position, 0), layer_.inputs(), stage_, operands_,
                       row);
      });
      add(total, shared_.input_grads, layer_.inputs(), kReset, kGates);
    }
  }

  void input_gradient(const Sweep& sweep, const Block& block) {
    if (columns_.count == 0) return;
    weight_ih_.apply(shared_.input_grads.from(block.first_row, 0), block.rows, kReset, kGates, {},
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
            .mask = own(mask_),
            .saved = saved_at(sweep, position)};
  }

  FUSED_GRU_INLINE Saved<T> saved_at(const Sweep& sweep, int64_t position) const {
    return layer_.saved_by(direction_).from(sweep.first_row(position), units_.first);
  }

  FUSED_GRU_INLINE Rows incoming_rows(const Sweep& sweep, int64_t position) const {
    return sweep.rows(grad_output_, position, direction_ * pass_.hidden + units_.first);
  }

  FUSED_GRU_INLINE void unnormalise(const BackwardRows<T>& rows, int first, int last) {
    for (int gate = first; pass_.norm == Norm::layer && gate < last; ++gate) {
      normalise_backward(rows.of_gate(rows.recurrent_grads, gate), rows.count, units_.count,
                         gain_ + gate * units_.padded(), sums_[kGainSums + gate],
                         rows.saved.norm(gate));
    }
  }

  // Copies what a recurrent product multiplied, for a block's rows, into the operands.
  void gather_states(const Sweep& sweep, const Block& block, Slot slot, Matrix<T> mask) {
    const Matrix<T> states = layer_.saved_by(direction_)[slot];
    sweep.for_each_step(block, [&](int64_t position, int64_t row) {
      copy_to_panels(states.from(sweep.first_row(position), 0), sweep.alive(position), pass_.hidden,
                     mask, operands_.from(0, row * kLanes<T>));
    });
  }

  // The end of the gates whose recurrent product is of m*h.
  int of_state() const { return pass_.reset_after ? kGates : kCandidate; }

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
  const Shared shared_;
  const Columns<T> units_, columns_;
  BackwardWeights<T> weight_ih_, weight_hh_;
  SliceTotals<T> totals_;
  int direction_ = 0;
  Tensor grad_input_;
  T* gain_;                // [r | z | n] of these units
  Matrix<T> sums_;         // (kSumRows, units), over the current block
  Matrix<T> carry_;        // (sequences, units): the gradient of the state
  Matrix<T> incoming_;     // (sequences, units): on its way into the carry
  Matrix<T> mask_;         // (sequences, H)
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
                    const Tensor& grad_input) {
  const Plan plan = layer.plan(true);
  Scratch scratch;
  Workers<BackwardSlice<T>> workers(plan);
  std::vector<CellGradients<T>> cells;
  Tensor grad_inputs[2] = {grad_input, {}};  // by direction
  const int64_t reverse_values =
      pass.directions == 2 && grad_input ? pass.rows * layer.inputs() : 0;
  scratch.allocate([&] {
    workers.carve(scratch, BackwardWork<T>{pass, layer, grad_output, bool(grad_input)});
    cells.clear();
    for (int direction = 0; direction < pass.directions; ++direction) {
      cells.emplace_back(scratch, pass.grad_weights[layer.cell(direction)], layer.inputs(),
                         pass.hidden, plan.parts,
                         layer.sequences.rows() / plan.parts / plan.block_rows);
    }
    // Each direction has its own gradient of the input. The forward direction's goes straight into
    // the result, unless that has a narrower dtype and would round it before the two are added.
    for (int i = grad_input.dtype == kDtype<T>; reverse_values > 0 && i < 2; ++i) {
      grad_inputs[i] = layer.sequences.tensor_on(scratch.take<T>(reverse_values), layer.inputs());
    }
  });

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

  constexpr int64_t kValuesPerThread = 1 << 15;
  const int64_t work = reverse_values + pass.directions * cells[0].work();
  const int shares = std::clamp<int64_t>(work / kValuesPerThread, 1, plan.workers());
  parallel(shares, [&](int share) {
    for (const CellGradients<T>& cell : cells) cell.finish(share, shares);
    if (grad_inputs[1]) add_directions(layer, grad_inputs, grad_input, share, shares);
  });
}

template void backward_layer(const Backward&, const Layer<float>&, const Tensor&, const Tensor&);
template void backward_layer(const Backward&, const Layer<double>&, const Tensor&, const Tensor&);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
