#include "step.h"

namespace fused_gru::cuda {
namespace {

template <class T>
struct BackwardStep {
  BackwardLayer<T> layer;
  T* products;  // (D, B, H): the gradient of the last phase's operand
  T* carry;     // (D, B, H): the state's gradient, still without the products
  // (D, B, 3H): with a norm, the gradients of N(product). With coupled gates and the reset before,
  // the gradient of z's sum also waits there between the phases.
  T* terms;
  int position;
  Phase phase;
  GateRange gates;  // whose product follows this phase
};

// One sequence's rows at one step.
template <class T, class Stored>
struct Rows {
  const BackwardLayer<T>& layer;
  const Stored* saved;
  T* totals;
  T* terms;
  Stored* factors;

  FUSED_GRU_DEVICE void put_factor(int column, T value) const { put(factors[column], value); }

  // Stores the gradients of a gate's input term and of its recurrent term.
  FUSED_GRU_DEVICE void put_gate(Gate gate, int unit, const BackwardUnit<T>& own) const {
    const int hidden = layer.hidden, column = column_of(gate, layer.variant) * hidden + unit;
    put_factor(column, own.of_inputs[gate]);
    totals[column] += own.of_inputs[gate];
    if (gate == kCandidate) totals[kRecurrentTotal * hidden + unit] += own.of_recurrents[gate];
    if (layer.norm != Norm::none) {
      terms[column] = own.of_recurrents[gate];
    } else {
      put_factor(kRecurrentFactors * hidden + column, own.of_recurrents[gate]);
    }
  }

  // From the terms of gates [first, end) to the gradients of their products and gains.
  FUSED_GRU_DEVICE void normalise_backward(const Tensor& gain, int first, int end) const {
    const int hidden = layer.hidden;
    const auto for_each_term = [&](const auto& body) {
      for_each_unit(hidden, [&](int unit) {
#pragma unroll
        for (int gate = 0; gate < 3; ++gate) {
          if (gate < first || gate >= end) continue;
          const int column = gate * hidden + unit;
          body(gate, column, terms[column] * load<T>(gain, 0, 0, column),
               widen(saved[kSavedNormalised * hidden + column]));
        }
      });
    };
    T means[6] = {};
    for_each_term([&](int gate, int column, T grad, T standard) {
      totals[kGainTotals * hidden + column] += terms[column] * standard;
      means[gate] += grad;
      means[3 + gate] += grad * standard;
    });
    to_means(means, hidden);
    for_each_term([&](int gate, int column, T grad, T standard) {
      const T scale = widen(saved[kSavedScales * hidden + gate]);
      put_factor(kRecurrentFactors * hidden + column,
                 norm::backward(grad, standard, means[gate], means[3 + gate], scale));
    });
  }
};

// From the gradient of a step's scaled state to those of the state and of its scale.
template <class Stored, class T>
FUSED_GRU_DEVICE void unscale(const BackwardLayer<T>& layer, const Track& track, int step, int unit,
                              T& grad) {
  const int origin = origin_of(layer.sequences, step);
  const auto gates = Activations<T>::read(track.saved<Stored>(layer, origin) + unit, layer.hidden);
  BackwardUnit<T> own{options_at(layer, track, step, unit), gates};
  step::backward_state(own, grad);
  if (!layer.state_scale_grads) return;
  layer.state_scale_grads[track.row(layer, origin) * layer.hidden + unit] += own.of_state_scale;
}

template <class T, class Stored>
__global__ void __launch_bounds__(kStepThreads)
    step_backward(const __grid_constant__ BackwardStep<T> pass) {
  const BackwardLayer<T>& layer = pass.layer;
  const Sequences& sequences = layer.sequences;
  const Track track = track_of(sequences, blockIdx.x, blockIdx.z);
  const int hidden = layer.hidden, sequence = track.sequence, direction = track.direction;
  const T* products = track.own(layer, pass.products, hidden);
  T* carry = track.own(layer, pass.carry, hidden);
  T* totals = track.own(layer, layer.totals, layer.totals_width);

  // Finish the position before this one, now that its product is there.
  if (pass.position == 0 && pass.phase != Phase::gates) {
    for_each_unit(hidden, [&](int unit) {
      carry[unit] = load<T>(layer.grad_h_n, direction, sequence, unit);
      for (int column = unit; column < layer.totals_width; column += hidden) totals[column] = 0;
    });
  } else if (pass.phase != Phase::gates) {
    const int before = step_at(pass.position - 1, sequences.steps, !direction);
    const bool starts = track.starts(sequences, before);
    for_each_unit(hidden, [&](int unit) {
      if (before < track.length) {
        T grad = carried_back(false, carry[unit], track.mask(layer, unit), products[unit]);
        if (layer.variant.scales_state) unscale<Stored>(layer, track, before, unit, grad);
        carry[unit] = starts ? T(0) : grad;
      }
      if (pass.phase == Phase::boundary)
        store(layer.grad_h0, direction, sequence, unit, carry[unit]);
    });
  }
  if (pass.phase == Phase::boundary) return;

  const int step = step_at(pass.position, sequences.steps, !direction);
  if (step >= track.length && !is_padded(sequences)) return;
  const int origin = origin_of(sequences, step);
  const Rows<T, Stored> rows{
      layer, track.saved<Stored>(layer, origin), totals,
      pass.terms ? track.own(layer, pass.terms, layer.gates * hidden) : nullptr,
      track.factors<Stored>(layer, origin)};
  if (step >= track.length) {
    return for_each_unit(hidden, [&](int unit) {
      for (int column = unit; column < layer.factors.pitch; column += hidden) {
        rows.put_factor(column, 0);
      }
    });
  }

  for_each_unit(hidden, [&](int unit) {
    const Activations<T> gates = Activations<T>::read(rows.saved + unit, hidden);
    BackwardUnit<T> own{options_at(layer, track, step, unit), gates};
    const bool coupled = layer.variant.coupled_gates;
    if (pass.phase == Phase::gates) {
      if (coupled) own.hold(rows.terms[unit]);
      step::backward_reset(own, products[unit], carry[unit]);
      return rows.put_gate(kReset, unit, own);
    }
    T grad = carry[unit] + load<T>(layer.grad_output, origin, sequence, direction * hidden + unit);
    if (pass.phase == Phase::whole) {
      step::backward(own, grad);
      rows.put_gate(kReset, unit, own);
    } else {
      step::backward_candidate(own, grad);
      if (coupled) rows.terms[unit] = own.held();
      rows.put_factor(kResetOperandFactor * hidden + unit, own.saved(kSavedRecurrent));
    }
    if (!coupled) rows.put_gate(kUpdate, unit, own);
    rows.put_gate(kCandidate, unit, own);
    const T operand = own.masked(step::scaled(own, own.saved(kSavedPrevious)));
    rows.put_factor(kOperandFactor * hidden + unit, operand);
    carry[unit] = grad;
    if (layer.update_scale_grads) {
      layer.update_scale_grads[track.row(layer, origin) * hidden + unit] +=
          own.of_update_scale * zoneout_factor(layer, track, step, unit);
    }
  });
  if (layer.norm == Norm::layer) {
    rows.normalise_backward(layer.weights[direction].gain_hh, pass.gates.first, pass.gates.end);
  }
}

}  // namespace

template <class T>
void run_steps(Workspace& workspace, const BackwardLayer<T>& layer,
               const std::vector<int>& first_rows) {
  const Sequences& sequences = layer.sequences;
  const int hidden = layer.hidden;
  const int64_t tracks = int64_t{layer.directions} * sequences.batch;
  const Matrix products = workspace.matrix(tracks, hidden, workspace.sum_dtype());
  const bool has_terms = layer.norm != Norm::none || layer.variant.coupled_gates;
  const bool owes_start = layer.grad_h0 || layer.state_scale_grads;
  BackwardStep<T> pass{layer,
                       static_cast<T*>(products.data),
                       workspace.allocate<T>(tracks * hidden),
                       has_terms ? workspace.allocate<T>(tracks * layer.gates * hidden) : nullptr,
                       0,
                       Phase::whole,
                       {}};
  const auto run_kernel = [&] {
    with_stored_type<T>(workspace.operand_dtype(), [&](auto stored) {
      launch(workspace.queue, step_backward<T, decltype(stored)>, step_launch(layer), pass);
    });
  };
  const auto run = [&](Phase phase, int first_gate, int gates) {
    pass.phase = phase, pass.gates = {first_gate, first_gate + gates};
    run_kernel();
    if (layer.norm == Norm::batch)
      run_batch_norm(workspace.queue, layer, pass.position, pass.gates, pass.terms);
    // The very last product serves only the gradients of h0 and of the first step's state scale.
    if (first_gate == 0 && pass.position == sequences.steps - 1 && !owes_start) return;
    for (int direction = 0; direction < layer.directions; ++direction) {
      const StepRows rows(sequences, first_rows, pass.position, !direction);
      const Matrix grads = layer.factors.from(int64_t{direction} * layer.rows + rows.first,
                                              (kRecurrentFactors + first_gate) * hidden);
      workspace.multiply(grads, layer.recurrent[direction].from(first_gate * hidden, 0),
                         products.from(int64_t{direction} * sequences.batch, 0), rows.count, hidden,
                         gates * hidden);
    }
  };
  for (; pass.position < sequences.steps; ++pass.position) {
    if (layer.reset_after) {
      run(Phase::whole, 0, layer.gates);
    } else {
      run(Phase::candidate, layer.gates - 1, 1);
      run(Phase::gates, 0, layer.gates - 1);
    }
  }
  pass.phase = Phase::boundary;
  if (owes_start) run_kernel();
}

template void run_steps(Workspace&, const BackwardLayer<float>&, const std::vector<int>&);
template void run_steps(Workspace&, const BackwardLayer<double>&, const std::vector<int>&);

}  // namespace fused_gru::cuda
