// One thread's work on one hidden unit at one step: the equations of core/step.h, and where their
// values go.
#pragma once

#include <cmath>

#include "access.h"
#include "core/norm.h"

namespace fused_gru::step {

template <class T>
struct Selects {
  static FUSED_GRU_DEVICE T if_less(T a, T b, T yes, T no) { return a < b ? yes : no; }
  static FUSED_GRU_DEVICE T if_equal(T a, T b, T yes, T no) { return a == b ? yes : no; }
};

template <>
struct Math<float> : Selects<float> {
  static FUSED_GRU_DEVICE float sigmoid(float value) {
    return cuda::fast_reciprocal(1 + cuda::fast_exp2(value * -1.4426950408889634f));
  }
  static FUSED_GRU_DEVICE float tanh(float value) { return ::tanhf(value); }
  static FUSED_GRU_DEVICE float sqrt(float value) { return ::sqrtf(value); }
};

template <>
struct Math<double> : Selects<double> {
  static FUSED_GRU_DEVICE double sigmoid(double value) { return 1 / (1 + ::exp(-value)); }
  static FUSED_GRU_DEVICE double tanh(double value) { return ::tanh(value); }
  static FUSED_GRU_DEVICE double sqrt(double value) { return ::sqrt(value); }
};

}  // namespace fused_gru::step

namespace fused_gru::cuda {

template <class T>
struct Biases {
  T input[kGates];  // those of r and z include b_hh
  T recurrent;      // b_hn
};

template <class T>
FUSED_GRU_DEVICE Biases<T> biases_of(const Layer<T>& layer, int direction, int unit,
                                     Variant variant = {}) {
  const Weights& weights = layer.weights[direction];
  const auto bias = [&](const Tensor& tensor, Gate gate) {
    return load<T>(tensor, 0, 0, column_of(gate, variant) * layer.hidden + unit);
  };
  return {{bias(weights.bias_ih, kReset) + bias(weights.bias_hh, kReset),
           bias(weights.bias_ih, kUpdate) + bias(weights.bias_hh, kUpdate),
           bias(weights.bias_ih, kCandidate)},
          bias(weights.bias_hh, kCandidate)};
}

// What the forward pass saves of one unit.
template <class T>
struct Activations {
  T slots[kSlots];

  // From memory in which they lie `pitch` apart.
  template <class Stored>
  static FUSED_GRU_DEVICE Activations read(const Stored* first, int pitch) {
    Activations found;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) found.slots[slot] = widen(first[slot * pitch]);
    return found;
  }

  template <class Stored>
  FUSED_GRU_DEVICE void write(Stored* first, int pitch) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) put(first[slot * pitch], slots[slot]);
  }

  FUSED_GRU_DEVICE T next_state() const {
    return step::blend(slots[kSavedUpdate], slots[kSavedCandidate], slots[kSavedPrevious]);
  }
};

// What a unit's step has beside its gates. The default is a plain step, as the persistent kernels
// take it.
template <class T>
struct UnitOptions {
  using Value = T;
  Variant kind = {};
  T mask = 1, update = 1, state = 1;

  FUSED_GRU_DEVICE Variant variant() const { return kind; }
  FUSED_GRU_DEVICE T masked(T value) const { return value * mask; }
  FUSED_GRU_DEVICE T update_scale() const { return update; }
  FUSED_GRU_DEVICE T state_scale() const { return state; }
};

// The unit of core/step.h for a forward step.
template <class T, class Stored = T>
struct ForwardUnit : UnitOptions<T> {
  const T (&inputs)[kGates];
  const T (&products)[kGates];
  const Biases<T>& biases;
  T before;
  Stored* saved;  // null to save nothing
  int pitch;

  FUSED_GRU_DEVICE T input(Gate gate) const { return inputs[gate] + biases.input[gate]; }
  FUSED_GRU_DEVICE T recurrent(Gate gate) const {
    return gate == kCandidate ? products[gate] + biases.recurrent : products[gate];
  }
  FUSED_GRU_DEVICE T previous() const { return before; }
  FUSED_GRU_DEVICE void save(Slot slot, T value) const {
    if (saved) put(saved[slot * pitch], value);
  }
};

// A whole step in registers, for the persistent kernels.
template <class T>
FUSED_GRU_DEVICE Activations<T> activations_of(const T (&inputs)[kGates],
                                               const T (&products)[kGates], const Biases<T>& biases,
                                               T previous) {
  Activations<T> found;
  const ForwardUnit<T> unit{{}, inputs, products, biases, previous, found.slots, 1};
  step::forward(unit);
  return found;
}

template <class Stored, class T>
FUSED_GRU_DEVICE void store_output(const ForwardLayer<T>& layer, const Track& track, int origin,
                                   int unit, T value) {
  put(track.in<Stored>(layer.output, layer.hidden, unit)[origin * layer.output.stride[0]], value);
}

// The gradients of the gates' sums and of n's recurrent term.
template <class T>
struct Gradients {
  T reset, update, candidate, recurrent;

  FUSED_GRU_DEVICE Gradients operator+(const Gradients& other) const {
    return {reset + other.reset, update + other.update, candidate + other.candidate,
            recurrent + other.recurrent};
  }
};

// The unit of core/step.h for a backward step. It keeps what is recorded, for the kernel to store.
template <class T>
struct BackwardUnit : UnitOptions<T> {
  const Activations<T>& activations;
  T of_inputs[kGates] = {}, of_recurrents[kGates] = {};
  T of_update_scale = 0, of_state_scale = 0, kept = 0;

  FUSED_GRU_DEVICE T saved(Slot slot) const { return activations.slots[slot]; }
  FUSED_GRU_DEVICE void record(Gate gate, T of_input, T of_recurrent) {
    of_inputs[gate] = of_input, of_recurrents[gate] = of_recurrent;
  }
  FUSED_GRU_DEVICE void record_update_scale(T grad) { of_update_scale = grad; }
  FUSED_GRU_DEVICE void record_state_scale(T grad) { of_state_scale = grad; }
  FUSED_GRU_DEVICE void hold(T value) { kept = value; }
  FUSED_GRU_DEVICE T held() const { return kept; }
};

// The way back through activations_of. `grad` goes in as the next state's gradient, and comes out
// as the previous state's, still without what comes through the product.
template <class T>
FUSED_GRU_DEVICE Gradients<T> gradients_of(const Activations<T>& activations, T& grad) {
  BackwardUnit<T> unit{{}, activations};
  step::backward(unit, grad);
  return {unit.of_inputs[kReset], unit.of_inputs[kUpdate], unit.of_inputs[kCandidate],
          unit.of_recurrents[kCandidate]};
}

// The gradient of the state before a step. A select, because 0 * NaN would cross a reset.
template <class T>
FUSED_GRU_DEVICE T carried_back(bool starts, T direct, T mask, T product) {
  return starts ? T(0) : direct + mask * product;
}

// Without a norm, and with the reset after.
struct Factors {
  float at[kOperandFactor + 1];
};

FUSED_GRU_DEVICE Factors factors_of(const Gradients<float>& grads, float operand) {
  return {{grads.reset, grads.update, grads.candidate, grads.reset, grads.update, grads.recurrent,
           operand}};
}

// `first` is the unit's place in a row of factors.
template <class Stored>
FUSED_GRU_DEVICE void put_factors(Stored* first, int hidden, const Gradients<float>& grads,
                                  float operand) {
  const Factors factors = factors_of(grads, operand);
#pragma unroll
  for (int i = 0; i <= kOperandFactor; ++i) put(first[i * hidden], factors.at[i]);
}

template <class T>
FUSED_GRU_DEVICE void store_totals(const BackwardLayer<T>& layer, const Track& track, int unit,
                                   const Gradients<T>& totals) {
  T* first = track.own(layer, layer.totals, layer.totals_width) + unit;
  first[0] = totals.reset;
  first[layer.hidden] = totals.update;
  first[2 * layer.hidden] = totals.candidate;
  first[kRecurrentTotal * layer.hidden] = totals.recurrent;
}

}  // namespace fused_gru::cuda
