// Turns a call into the descriptor of a pass. A descriptor names only memory that its tensors own.
#pragma once

#include <stdexcept>

#include "core/call.h"

namespace fused_gru {

// Why the kernels cannot take a call as it is. Nothing has been written when it is thrown.
struct Refusal : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Shape {
  int rank = 0;
  int64_t size[3] = {0, 0, 0};

  // This shape with one more dimension at the end.
  Shape with(int64_t last) const {
    Shape longer = *this;
    longer.size[longer.rank++] = last;
    return longer;
  }
};

// Describes a dense tensor that has no memory yet. With `transposed`, its second dimension is the
// outermost in memory.
Argument dense(const Shape& shape, Dtype dtype, Device device, bool transposed = false);

// Where a call's own tensors have their steps, batch and cells. A backend sees each as time-major,
// with a size of 1 for a dimension that the call leaves out.
struct Dimensions {
  Shape leading;     // the input's shape without its features
  Shape state;       // that of hx and h_n
  bool has_steps;    // false for a cell's step, and for a packed sequence
  bool has_batch;    // false for unbatched input
  bool batch_first;  // only with both
  bool has_h_n;      // false for a cell's step, whose output is its next state
  Dtype dtype;       // of the output and h_n: that of hx, or else of the input
};

inline Shape statistics_shape(const Stack& stack) {
  return {3, {stack.layers * stack.directions, 2, stack.gates() * stack.hidden}};
}

// A forward pass takes two steps, so that a host can allocate the results between them.
Dimensions validate(const Call& call, DeviceType device_type, Forward& pass);
void attach(const Results& results, const Dimensions& dimensions, Forward& pass);

// The results that a validated pass needs, without memory. fused_gru/_operators.py gives fake
// tensors the same shapes and strides.
Results dense_results(const Forward& pass, const Dimensions& dimensions, bool save);

void validate(const Call& call, const Argument& saved, const Gradients& gradients,
              DeviceType device_type, Backward& pass);

}  // namespace fused_gru
