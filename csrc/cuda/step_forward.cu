#include "step.h"

namespace fused_gru::cuda {
namespace {

template <class T>
struct ForwardStep {
  ForwardLayer<T> layer;
  T* products;     // (D, B, 3H)
  T* state;        // (D, B, H)
  Tensor operand;  // (D, B, H): what the next product multiplies
  int position;
  Phase phase;
  GateRange gates;  // whose products this phase has
};

// Replaces the products of gates [first, end) by N(product).
template <class T>
FUSED_GRU_DEVICE void normalise(const ForwardLayer<T>& layer, const Track& track, T* products,
                                T* saved, int first, int end) {
  const int hidden = layer.hidden;
  const auto for_each_product = [&](const auto& body) {
    for_each_unit(hidden, [&](int unit) {
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) {
        if (gate >= first && gate < end) body(gate, gate * hidden + unit);
      }
    });
  };
  T means[3] = {}, variances[3] = {};
  for_each_product([&](int gate, int column) { means[gate] += products[column]; });
  to_means(means, hidden);
  for_each_product([&](int gate, int column) {
    variances[gate] += (products[column] - means[gate]) * (products[column] - means[gate]);
  });
  to_means(variances, hidden);
  for_each_product([&](int gate, int column) {
    const T standard = (products[column] - means[gate]) * norm::scale(variances[gate]);
    products[column] = standard * load<T>(layer.weights[track.direction].gain_hh, 0, 0, column);
    if (!layer.training) return;
    saved[kSavedNormalised * hidden + column] = standard;
    if (column == gate * hidden) {
      saved[kSavedScales * hidden + gate] = norm::backward_scale(variances[gate]);
    }
  });
}

template <class T, class Stored>
__global__ void __launch_bounds__(kStepThreads)
    step_forward(const __grid_constant__ ForwardStep<T> pass) {
  const ForwardLayer<T>& layer = pass.layer;
  const Sequences& sequences = layer.sequences;
  const Track track = track_of(sequences, blockIdx.x, blockIdx.z);
  const int hidden = layer.hidden, sequence = track.sequence, direction = track.direction;
  const int step = step_at(pass.position, sequences.steps, direction);
  const bool starts = track.starts(sequences, step);
  // Hands a state to the product of some step of this sequence.
  const auto publish = [&](int unit, T value, int to_step) {
    const UnitOptions<T> options = options_at(layer, track, to_step, unit);
    store(pass.operand, direction, sequence, unit, options.masked(step::scaled(options, value)));
  };

  if (pass.phase == Phase::boundary) {
    return for_each_unit(hidden, [&](int unit) {
      const T initial = load<T>(layer.h0, direction, sequence, unit);
      if (track.length > 0) {
        publish(unit, starts ? T(0) : initial, step_at(0, track.length, direction));
      } else {
        store(pass.operand, direction, sequence, unit, T(0));
        store(layer.h_n, direction, sequence, unit, initial);
      }
    });
  }
  const int origin = origin_of(sequences, step);
  if (step >= track.length) {
    if (!is_padded(sequences)) return;
    return for_each_unit(hidden,
                         [&](int unit) { store_output<Stored>(layer, track, origin, unit, T(0)); });
  }

  Stored* saved = track.saved<Stored>(layer, origin);
  T* state = track.own(layer, pass.state, hidden);
  T* products = track.own(layer, pass.products, layer.gates * hidden);
  if (layer.norm == Norm::layer) {
    normalise(layer, track, products, track.saved<T>(layer, origin), pass.gates.first,
              pass.gates.end);
  }
  const bool first = step == step_at(0, track.length, direction);
  const bool last = step == step_at(track.length - 1, track.length, direction);
  const int next_step = direction ? step - 1 : step + 1;
  const bool next_starts = track.starts(sequences, next_step);
  for_each_unit(hidden, [&](int unit) {
    const Biases<T> biases = biases_of(layer, direction, unit, layer.variant);
    const T previous = starts  ? T(0)
                       : first ? load<T>(layer.h0, direction, sequence, unit)
                               : state[unit];
    // With coupled gates, `update` is the candidate's column. The equations ignore what it loads.
    const int update = hidden + unit, candidate = (layer.gates - 1) * hidden + unit;
    const T inputs[] = {widen(saved[unit]), widen(saved[update]), widen(saved[candidate])};
    const T terms[] = {products[unit], products[update], products[candidate]};
    const ForwardUnit<T, Stored> own{
        options_at(layer, track, step, unit),    inputs, terms, biases, previous,
        layer.training ? saved + unit : nullptr, hidden};
    if (pass.phase == Phase::gates) {
      return store(pass.operand, direction, sequence, unit, step::forward_reset(own));
    }
    const T next = pass.phase == Phase::whole ? step::forward(own) : step::forward_candidate(own);
    store_output<Stored>(layer, track, origin, unit, next);
    if (last) return store(layer.h_n, direction, sequence, unit, next);
    state[unit] = next;
    publish(unit, next_starts ? T(0) : next, next_step);
  });
}

}  // namespace

template <class T>
void run_steps(Workspace& workspace, const ForwardLayer<T>& layer,
               const std::vector<int>& first_rows) {
  const Sequences& sequences = layer.sequences;
  const int hidden = layer.hidden;
  const Extent states{layer.directions, sequences.batch, hidden};
  const Matrix products =
      workspace.matrix(states.rows(), layer.gates * hidden, workspace.sum_dtype());

  // A single plain step multiplies h0 where it lies, and saves a launch.
  const bool lone = sequences.steps == 1 && layer.reset_after && !layer.masks &&
                    !sequences.lengths && !sequences.resets && !layer.state_scale;
  const auto h0 =
      Workspace::in_place(lone ? layer.h0 : Tensor{}, states, workspace.operand_dtype());
  const Matrix operand =
      h0 ? *h0 : workspace.matrix(states.rows(), hidden, workspace.operand_dtype());

  ForwardStep<T> pass{layer,
                      static_cast<T*>(products.data),
                      workspace.allocate<T>(states.rows() * hidden),
                      h0 ? Tensor{} : states.on(operand),
                      0,
                      Phase::boundary,
                      {}};
  const bool batch_norm = layer.norm == Norm::batch;
  double* const sums =
      batch_norm ? workspace.allocate<double>(kBatchNormSums * layer.directions * products.pitch)
                 : nullptr;
  const auto run_kernel = [&] {
    with_stored_type<T>(workspace.operand_dtype(), [&](auto stored) {
      launch(workspace.queue, step_forward<T, decltype(stored)>, step_launch(layer), pass);
    });
  };
  const auto run = [&](Phase phase, int first_gate, int gates) {
    for (int direction = 0; direction < layer.directions; ++direction) {
      const int64_t slab = int64_t{direction} * sequences.batch;
      const StepRows rows(sequences, first_rows, pass.position, direction);
      workspace.multiply(operand.from(slab, 0),
                         layer.recurrent[direction].from(first_gate * hidden, 0).transpose(),
                         products.from(slab, first_gate * hidden), rows.count, gates * hidden,
                         hidden);
    }
    pass.phase = phase, pass.gates = {first_gate, first_gate + gates};
    if (batch_norm)
      run_batch_norm(workspace.queue, layer, pass.position, pass.gates, pass.products, sums);
    run_kernel();
  };
  if (!h0) run_kernel();
  for (; pass.position < sequences.steps; ++pass.position) {
    if (layer.reset_after) {
      run(Phase::whole, 0, layer.gates);
    } else {
      run(Phase::gates, 0, layer.gates - 1);
      run(Phase::candidate, layer.gates - 1, 1);
    }
  }
}

template void run_steps(Workspace&, const ForwardLayer<float>&, const std::vector<int>&);
template void run_steps(Workspace&, const ForwardLayer<double>&, const std::vector<int>&);

}  // namespace fused_gru::cuda
