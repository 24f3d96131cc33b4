// One step of a GRU, forward and backward. Every time loop, on the CPU and the GPU, runs these
// functions. With x_g = W_ig x + b_ig and h_g = N(W_hg (m*h)) + b_hg for each gate g:
//
//   r  = sigmoid(x_r + h_r)
//   z  = sigmoid(x_z + h_z)
//   n  = tanh(x_n + r * h_n)      if the reset comes after the product
//   n  = tanh(x_n + h_n)          if it comes before: h_n is then formed from r*m*h
//   h' = (1 - z) * n + z * h
//
// A loop passes in a "unit": its view of one hidden unit of one sequence, or of a vector of them.
// The unit knows where values lie, and these functions what to do with them. It has a type Value:
//
//   Value masked(Value)                   applies the dropout mask m
//   forward:   Value input(Gate), recurrent(Gate), previous()      x_g, h_g and h
//              void save(Slot, Value)
//   backward:  Value saved(Slot)
//              void record(Gate, Value, Value)                     the gradients of x_g and h_g
#pragma once

#include "core/saved.h"

#ifdef __CUDACC__
#define FUSED_GRU_INLINE __device__ __forceinline__
#else
#define FUSED_GRU_INLINE inline __attribute__((always_inline))
#endif

namespace fused_gru {

enum Gate { kReset, kUpdate, kCandidate, kGates };

namespace step {

// A backend specialises this with static sigmoid(V), tanh(V) and sqrt(V).
template <class V>
struct Math;

// r or z.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V gate(const Unit& unit, Gate which) {
  return Math<V>::sigmoid(unit.input(which) + unit.recurrent(which));
}

// In torch's order of operations, so that infinities give what they give there.
template <class V>
FUSED_GRU_INLINE V next_state(V update, V candidate, V previous) {
  return (previous - candidate) * update + candidate;
}

// From z and the sum inside n to the next state.
template <class Unit, class V>
FUSED_GRU_INLINE V finish(Unit& unit, V update, V sum) {
  const V candidate = Math<V>::tanh(sum), previous = unit.previous();
  unit.save(kSavedUpdate, update);
  unit.save(kSavedCandidate, candidate);
  unit.save(kSavedPrevious, previous);
  return next_state(update, candidate, previous);
}

// The whole step if the reset comes after the product. Returns the next state.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V forward(Unit& unit) {
  const V reset = gate(unit, kReset), update = gate(unit, kUpdate);
  const V recurrent = unit.recurrent(kCandidate);
  unit.save(kSavedReset, reset);
  unit.save(kSavedRecurrent, recurrent);
  return finish(unit, update, unit.input(kCandidate) + reset * recurrent);
}

// If the reset comes before, h_n needs r of every unit, so a step has two phases with that product
// between them. The first returns the product's operand, r*m*h.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V forward_reset(Unit& unit) {
  const V reset = gate(unit, kReset), operand = reset * unit.masked(unit.previous());
  unit.save(kSavedReset, reset);
  unit.save(kSavedRecurrent, operand);
  return operand;
}

// The second phase returns the next state.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V forward_candidate(Unit& unit) {
  return finish(unit, gate(unit, kUpdate), unit.input(kCandidate) + unit.recurrent(kCandidate));
}

// From the gradient of a gate's value to that of its sum.
template <class V>
FUSED_GRU_INLINE V gate_backward(V grad, V gate) {
  return grad * (V(1) - gate) * gate;
}

// The way back through finish(). Returns the gradient of the sum inside n.
//
// In all the functions from here on, `grad` comes in as the gradient of the next state, and leaves
// as that of the previous one. The loop adds what comes through the products with m*h.
template <class Unit, class V>
FUSED_GRU_INLINE V finish_backward(Unit& unit, V& grad) {
  const V update = unit.saved(kSavedUpdate), candidate = unit.saved(kSavedCandidate);
  const V of_update = gate_backward(grad * (unit.saved(kSavedPrevious) - candidate), update);
  const V of_sum = grad * (V(1) - update) * (V(1) - candidate * candidate);
  grad = grad * update;
  unit.record(kUpdate, of_update, of_update);
  return of_sum;
}

// From the gradient of r * factor to that of the factor, recording r's on the way.
template <class Unit, class V>
FUSED_GRU_INLINE V reset_backward(Unit& unit, V of_product, V factor) {
  const V reset = unit.saved(kSavedReset), of_reset = gate_backward(of_product * factor, reset);
  unit.record(kReset, of_reset, of_reset);
  return of_product * reset;
}

// The whole step if the reset comes after the product.
template <class Unit, class V>
FUSED_GRU_INLINE void backward(Unit& unit, V& grad) {
  const V of_sum = finish_backward(unit, grad);
  unit.record(kCandidate, of_sum, reset_backward(unit, of_sum, unit.saved(kSavedRecurrent)));
}

// If the reset comes before: this phase, the product that gives the gradient of r*m*h, and the
// next phase.
template <class Unit, class V>
FUSED_GRU_INLINE void backward_candidate(Unit& unit, V& grad) {
  const V of_sum = finish_backward(unit, grad);
  unit.record(kCandidate, of_sum, of_sum);
}

template <class Unit, class V>
FUSED_GRU_INLINE void backward_reset(Unit& unit, V of_operand, V& grad) {
  const V masked = unit.masked(unit.saved(kSavedPrevious));
  grad = grad + unit.masked(reset_backward(unit, of_operand, masked));
}

}  // namespace step
}  // namespace fused_gru
