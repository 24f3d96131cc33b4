// From float32 weights to int8 with a scale for each row. Matrices here are contiguous and finite.
#pragma once

#include "core/tensor.h"

namespace fused_gru {

// The most inputs whose products with int8 weights add up within 32 bits.
constexpr int64_t kMaxInt8Inputs = 1 << 16;

// int8, or a wider dtype where 8 bits would lose a product's small inputs. `takes_features` says
// that they come from outside the stack, so that they may have any sizes.
Dtype narrowest_dtype(const float* weights, int64_t rows, int64_t inputs, bool takes_features);

// A row's largest weight becomes 127 or -127.
void quantize(const float* weights, int64_t rows, int64_t inputs, int8_t* values, float* scales);

}  // namespace fused_gru
