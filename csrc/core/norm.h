// The equations of the normalisation: N(v) = gain * u, with u = (v - mean) * scale(variance). Layer
// norm takes the mean and variance over a gate's units, and batch norm over the live sequences.
// fused_gru/_norms.py is the same in torch, and gives the reasons for the constants.
#pragma once

#include "core/step.h"

namespace fused_gru::norm {

using step::Math;

constexpr double kEpsilon = 1e-5;
constexpr double kSilence = 1e-10;  // values with no more variance than this pass no gradient
constexpr double kFloor = 5e-3;     // the least variance that batch norm divides by
constexpr double kMomentum = 0.1;

template <class V>
FUSED_GRU_INLINE V scale(V variance) {
  return V(1) / Math<V>::sqrt(variance + V(kEpsilon));
}

// `value`, or zero where the variance is that of silence. NaN is not silence.
template <class V>
FUSED_GRU_INLINE V unless_silent(V variance, V value) {
  return Math<V>::if_less(variance, V(kSilence), V(0), value);
}

// Layer norm's scale for the way back.
template <class V>
FUSED_GRU_INLINE V backward_scale(V variance) {
  return unless_silent(variance, scale(variance));
}

// From the gradient of u to that of v, given the means of grad and of grad * u.
template <class V>
FUSED_GRU_INLINE V backward(V grad, V normalised, V mean_grad, V mean_product, V scale) {
  return (grad - mean_grad - normalised * mean_product) * scale;
}

// Batch norm of one unit at one step. Fewer than two live sequences have no variance, so there the
// running statistics stand in for the step's own, as constants.
template <class V>
struct BatchStep {
  bool measured;  // whether `variance` is the step's own
  V variance;

  FUSED_GRU_INLINE V floored() const {
    return Math<V>::if_less(variance, V(kFloor), V(kFloor), variance);
  }
  FUSED_GRU_INLINE V scale() const {
    return measured ? unless_silent(variance, norm::scale(floored())) : norm::scale(variance);
  }
  // The means for backward(), with zero for a statistic that does not depend on v.
  FUSED_GRU_INLINE V mean_grad(V mean) const { return measured ? mean : V(0); }
  FUSED_GRU_INLINE V mean_product(V mean) const {
    return measured ? Math<V>::if_less(variance, V(kFloor), V(0), mean) : V(0);
  }
};

// A running statistic after a call, given the sum of its values over the steps that measured it.
FUSED_GRU_INLINE double next_running(double running, double sum, double steps) {
  return steps > 0 ? running + kMomentum * (sum / steps - running) : running;
}

}  // namespace fused_gru::norm
