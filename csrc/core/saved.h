// The layout of what a forward pass saves for backward, on the CPU and the GPU alike.
//
// It is one array of the compute dtype, layer after layer. A layer has a row for each step of each
// sequence, one direction after the other. Then come batch norm's rows for each step, in the same
// order, and the layer's output, which is the next one's input. The last layer's output is not
// saved, so the caller may change it in place.
//
// Where memory is short, a row on the CPU may hold only the previous state. Backward then forms the
// gates again, and so reads every weight and bias.
#pragma once

#include "core/tensor.h"

namespace fused_gru {

enum class Norm { none, layer, batch };

// A row starts with H values for each slot.
enum Slot {
  kSavedReset,
  kSavedUpdate,
  kSavedCandidate,
  kSavedRecurrent,  // h_n of step.h if the reset comes after the product, and r*m*g if before
  kSavedPrevious,   // h: zero after a reset, and neither scaled nor masked
  kSlots
};

// With a norm, H normalised products follow for each gate, from this slot on.
constexpr int kSavedNormalised = kSlots;
// With layer norm, each gate's scale comes last, in 16 values that keep the rows aligned.
constexpr int kSavedScales = kSavedNormalised + 3, kScalesWidth = 16;

// With batch norm the CPU's threads share out the units. Writing parts of the same rows, they would
// keep taking cache lines from each other. So there a direction's rows are cut into stripes of this
// many units, and each stripe has all its rows together.
constexpr int kStripeWidth = 16;

// Sizes and offsets count values.
struct SavedLayout {
  int64_t rows, steps, hidden, layers, directions;
  Norm norm;
  bool states_only = false;

  bool has_stripes() const { return norm == Norm::batch && hidden > kStripeWidth; }
  int64_t row_width() const {
    if (norm == Norm::none) return states_only ? hidden : kSlots * hidden;
    if (has_stripes()) return kSavedScales * ceil_div(hidden, kStripeWidth) * kStripeWidth;
    return kSavedScales * hidden + (norm == Norm::layer ? kScalesWidth : 0);
  }
  // With batch norm, each step has a row of H variances for each gate.
  int64_t step_width() const { return norm == Norm::batch ? 3 * hidden : 0; }

  int64_t rows_offset(int64_t layer) const { return layer * layer_size(); }
  int64_t steps_offset(int64_t layer) const {
    return rows_offset(layer) + directions * rows * row_width();
  }
  int64_t output_offset(int64_t layer) const {
    return steps_offset(layer) + directions * steps * step_width();
  }
  int64_t size() const { return output_offset(layers - 1); }

 private:
  int64_t layer_size() const {
    return directions * (rows * (row_width() + hidden) + steps * step_width());
  }
};

}  // namespace fused_gru
