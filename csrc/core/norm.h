// The equations of the normalisation: N(v) = gain * u, with u = (v - mean) * scale(variance).
#pragma once

#include "core/step.h"

namespace fused_gru::norm {

template <class S>
FUSED_GRU_INLINE S scale(S variance) {
  return S(1) / step::Math<S>::sqrt(variance + S(1e-5));
}

// The scale for the way back. A silent input has no variance, and each such step would multiply
// the gradient by gain / sqrt(1e-5), so no gradient passes through it.
template <class S>
FUSED_GRU_INLINE S backward_scale(S variance) {
  return variance <= S(1e-10) ? S(0) : scale(variance);
}

// From the gradient of u to that of v, given the means of grad and of grad * u.
template <class V>
FUSED_GRU_INLINE V backward(V grad, V normalised, V mean_grad, V mean_product, V scale) {
  return (grad - mean_grad - normalised * mean_product) * scale;
}

}  // namespace fused_gru::norm
