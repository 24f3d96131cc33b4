// The layout of what a forward pass saves for backward, on the CPU and the GPU alike.
//
// It is one array of the compute dtype. Each layer has the rows of its directions, one direction
// after the other, and then its output, which is the next layer's input. The last layer's output is
// not saved, so the caller may change it in place. A row belongs to one step of one sequence.
#pragma once

#include <cstdint>

namespace fused_gru {

enum class Norm { none, layer, batch };

// A row starts with H values for each slot.
enum Slot {
  kSavedReset,
  kSavedUpdate,
  kSavedCandidate,
  kSavedRecurrent,  // h_n of step.h if the reset comes after the product, and r*m*h if before
  kSavedPrevious,   // the state that the step started from: zero after a reset, and not masked
  kSlots
};

// With a norm, H normalised products follow for each gate, from this slot on.
constexpr int kSavedNormalised = kSlots;
// With layer norm, each gate's scale comes last, in 16 values that keep the rows aligned.
constexpr int kSavedScales = kSavedNormalised + 3, kScalesWidth = 16;

// Sizes and offsets count values.
struct SavedLayout {
  int64_t rows, hidden, layers, directions;
  Norm norm;

  int64_t row_width() const {
    return norm == Norm::layer ? kSavedScales * hidden + kScalesWidth : kSlots * hidden;
  }
  int64_t cell_offset(int64_t layer, int64_t direction) const {
    return layer * layer_size() + direction * rows * row_width();
  }
  int64_t output_offset(int64_t layer) const { return cell_offset(layer, directions); }
  int64_t size() const { return output_offset(layers - 1); }

 private:
  int64_t layer_size() const { return directions * rows * (row_width() + hidden); }
};

}  // namespace fused_gru
