// The layout of what a forward pass saves for backward, on the CPU and the GPU alike.
//
// It is one array of the compute dtype, layer after layer. A layer has a row for each step of each
// sequence, one direction after the other. Then come batch norm's rows for each step, in the same
// order, and the layer's output, which is the next one's input. The last layer's output is not
// saved, so the caller may change it in place.
//
// Where that would exceed most_saved_bytes(), a row on the CPU holds only the previous state, and
// backward forms the gates again. A copy of the weights then follows the last layer, because a
// program may edit those in place that backward does not otherwise read.
#pragma once

#include <algorithm>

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

// Half of the machine's memory. nn.GRU would need more than all of it for such a pass.
int64_t most_saved_bytes();
// For tests and tuning. A negative count restores the default.
void force_most_saved_bytes(int64_t bytes);

// Sizes and offsets count values.
struct SavedLayout {
  int64_t rows, steps, hidden, layers, directions;
  Norm norm;
  bool states_only = false;
  int64_t inputs = 0;  // of the first layer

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

  // The copy of a cell has weight_ih, weight_hh and the two biases, in rows that are padded to
  // whole vectors.
  static int64_t padded(int64_t columns) { return ceil_div(columns, kStripeWidth) * kStripeWidth; }
  int64_t weights_offset(int64_t cell) const {
    const int64_t first = std::min(cell, directions);
    return output_offset(layers - 1) + first * cell_size(inputs) +
           (cell - first) * cell_size(directions * hidden);
  }

  int64_t size() const { return weights_offset(states_only ? layers * directions : 0); }

 private:
  int64_t cell_size(int64_t columns) const {
    return 3 * hidden * (padded(columns) + padded(hidden)) + 2 * padded(3 * hidden);
  }
  int64_t layer_size() const {
    return directions * (rows * (row_width() + hidden) + steps * step_width());
  }
};

}  // namespace fused_gru
