// One step of a GRU, forward and backward. Every time loop, on the CPU and the GPU, runs these
// functions. With x_j = W_ij x + b_ij and h_j = N(W_hj (m*g)) + b_hj for each gate j:
//
//   g  = s * h                    s is the state scale
//   r  = sigmoid(x_r + h_r)
//   z  = sigmoid(x_z + h_z)       or 1 - r, with coupled gates
//   n  = f(x_n + r * h_n)         if the reset comes after the product; f is tanh or ReLU
//   n  = f(x_n + h_n)             if it comes before: h_n is then formed from r*m*g
//   c  = (1 - z) * n + z * g
//   h' = g + a * (c - g)          a is the update scale, with zoneout in it
//
// A loop passes in a "unit": its view of one hidden unit of one sequence, or of a vector of them.
// The unit knows where values lie, and these functions what to do with them. It has a type Value:
//
//   Variant variant()
//   Value masked(Value)                                  applies the dropout mask m
//   Value update_scale(), state_scale()                  a and s, if the variant has them
//   forward:   Value input(Gate), recurrent(Gate), previous()      x_j, h_j and h
//              void save(Slot, Value)
//   backward:  Value saved(Slot)
//              void record(Gate, Value, Value)           the gradients of x_j and h_j
//              void record_update_scale(Value), record_state_scale(Value)
//              void hold(Value), Value held()            from one phase of a step to the next
#pragma once

#include "core/saved.h"

#ifdef __CUDACC__
#define FUSED_GRU_INLINE __device__ __forceinline__
#else
#define FUSED_GRU_INLINE inline __attribute__((always_inline))
#endif

namespace fused_gru {

// With coupled gates, kReset is the one gate and there is no kUpdate.
enum Gate { kReset, kUpdate, kCandidate, kGates };

// What makes a step differ from torch's, apart from the place of the reset. A unit that returns a
// constant one gets code without the branches.
struct Variant {
  bool coupled_gates = false, relu = false, scales_update = false, scales_state = false;

  bool is_plain() const { return !(coupled_gates || relu || scales_update || scales_state); }
};

// Where a gate's rows or columns are, counted in gates.
FUSED_GRU_INLINE int column_of(Gate gate, Variant variant) {
  return gate == kCandidate && variant.coupled_gates ? 1 : gate;
}

namespace step {

// A backend specialises this with static functions of V: sigmoid(x), tanh(x), sqrt(x), and
// if_less(a, b, yes, no) and if_equal(a, b, yes, no), which take `no` for NaN.
template <class V>
struct Math;

// r or z.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V gate(const Unit& unit, Gate which) {
  return Math<V>::sigmoid(unit.input(which) + unit.recurrent(which));
}

// g, from h.
template <class Unit, class V>
FUSED_GRU_INLINE V scaled(const Unit& unit, V previous) {
  return unit.variant().scales_state ? previous * unit.state_scale() : previous;
}

// c, in torch's order of operations, so that infinities give what they give there.
template <class V>
FUSED_GRU_INLINE V blend(V update, V candidate, V state) {
  return (state - candidate) * update + candidate;
}

// From z and the sum inside n to the next state.
template <class Unit, class V>
FUSED_GRU_INLINE V finish(Unit& unit, V update, V sum) {
  const V candidate =
      unit.variant().relu ? Math<V>::if_less(sum, V(0), V(0), sum) : Math<V>::tanh(sum);
  const V previous = unit.previous(), state = scaled(unit, previous);
  unit.save(kSavedUpdate, update);
  unit.save(kSavedCandidate, candidate);
  unit.save(kSavedPrevious, previous);
  const V next = blend(update, candidate, state);
  if (!unit.variant().scales_update) return next;
  // A select, so that a skipped step carries the state exactly. NaN in its input then stays out of
  // the output, though not out of the gradients.
  const V scale = unit.update_scale();
  return Math<V>::if_equal(scale, V(0), state, state + scale * (next - state));
}

// The whole step if the reset comes after the product. Returns the next state.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V forward(Unit& unit) {
  const V reset = gate(unit, kReset);
  const V update = unit.variant().coupled_gates ? V(1) - reset : gate(unit, kUpdate);
  const V recurrent = unit.recurrent(kCandidate);
  unit.save(kSavedReset, reset);
  unit.save(kSavedRecurrent, recurrent);
  return finish(unit, update, unit.input(kCandidate) + reset * recurrent);
}

// If the reset comes before, h_n needs r of every unit, so a step has two phases with that product
// between them. The first returns the product's operand, r*m*g.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V forward_reset(Unit& unit) {
  const V reset = gate(unit, kReset);
  const V operand = reset * unit.masked(scaled(unit, unit.previous()));
  // A saved gate may overwrite its input term, which coupled gates need again in the next phase.
  if (!unit.variant().coupled_gates) unit.save(kSavedReset, reset);
  unit.save(kSavedRecurrent, operand);
  return operand;
}

// The second phase returns the next state.
template <class Unit, class V = typename Unit::Value>
FUSED_GRU_INLINE V forward_candidate(Unit& unit) {
  const bool coupled = unit.variant().coupled_gates;
  const V value = gate(unit, coupled ? kReset : kUpdate);
  if (coupled) unit.save(kSavedReset, value);
  const V sum = unit.input(kCandidate) + unit.recurrent(kCandidate);
  return finish(unit, coupled ? V(1) - value : value, sum);
}

// From the gradient of a gate's value to that of its sum.
template <class V>
FUSED_GRU_INLINE V gate_backward(V grad, V gate) {
  return grad * (V(1) - gate) * gate;
}

// The gradients of the sums inside z and n.
template <class V>
struct SumGradients {
  V update, candidate;
};

// The way back through finish().
//
// In the functions from here on, `grad` comes in as the gradient of the next state, and leaves as
// that of g. The loop adds what comes through the products with m*g, and calls backward_state.
template <class Unit, class V>
FUSED_GRU_INLINE SumGradients<V> finish_backward(Unit& unit, V& grad) {
  const V update = unit.saved(kSavedUpdate), candidate = unit.saved(kSavedCandidate);
  const V gap = scaled(unit, unit.saved(kSavedPrevious)) - candidate;
  V of_next = grad;
  if (unit.variant().scales_update) {
    unit.record_update_scale(grad * gap * (update - V(1)));  // c - g is (z - 1) * (g - n)
    of_next = grad * unit.update_scale();
    grad = (grad - of_next) + of_next * update;
  } else {
    grad = grad * update;
  }
  const V of_update = gate_backward(of_next * gap, update),
          of_candidate = of_next * (V(1) - update);
  if (!unit.variant().coupled_gates) unit.record(kUpdate, of_update, of_update);
  return {of_update, unit.variant().relu ? Math<V>::if_equal(candidate, V(0), V(0), of_candidate)
                                         : of_candidate * (V(1) - candidate * candidate)};
}

// From the gradient of r * factor to that of the factor, recording r's on the way. A coupled z is
// the sigmoid of r's sum negated, so the gradient of z's sum counts against it.
template <class Unit, class V>
FUSED_GRU_INLINE V reset_backward(Unit& unit, V of_product, V factor, V of_update) {
  const V reset = unit.saved(kSavedReset), own = gate_backward(of_product * factor, reset);
  const V of_reset = unit.variant().coupled_gates ? own - of_update : own;
  unit.record(kReset, of_reset, of_reset);
  return of_product * reset;
}

// The whole step if the reset comes after the product.
template <class Unit, class V>
FUSED_GRU_INLINE void backward(Unit& unit, V& grad) {
  const SumGradients<V> sums = finish_backward(unit, grad);
  unit.record(kCandidate, sums.candidate,
              reset_backward(unit, sums.candidate, unit.saved(kSavedRecurrent), sums.update));
}

// If the reset comes before: this phase, the product that gives the gradient of r*m*g, and the
// next phase.
template <class Unit, class V>
FUSED_GRU_INLINE void backward_candidate(Unit& unit, V& grad) {
  const SumGradients<V> sums = finish_backward(unit, grad);
  unit.record(kCandidate, sums.candidate, sums.candidate);
  if (unit.variant().coupled_gates) unit.hold(sums.update);
}

template <class Unit, class V>
FUSED_GRU_INLINE void backward_reset(Unit& unit, V of_operand, V& grad) {
  const V factor = unit.masked(scaled(unit, unit.saved(kSavedPrevious)));
  const V of_update = unit.variant().coupled_gates ? unit.held() : V(0);
  grad = grad + unit.masked(reset_backward(unit, of_operand, factor, of_update));
}

// With a state scale: from the whole gradient of g to that of h.
template <class Unit, class V>
FUSED_GRU_INLINE void backward_state(Unit& unit, V& grad) {
  unit.record_state_scale(grad * unit.saved(kSavedPrevious));
  grad = grad * unit.state_scale();
}

}  // namespace step
}  // namespace fused_gru
