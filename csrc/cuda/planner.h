// From a layer's shape and the device's limits to a kernel family and its launch. Pure.
#pragma once

#include <optional>
#include <string>

#include "runtime.h"

namespace fused_gru::cuda {

enum class Family { step, block, grid };
constexpr const char* kFamilyNames[] = {"step", "block", "grid"};

// What the operands of matrix products are rounded to. Sums and the state are never below float32.
enum class Precision { float16, bfloat16, tf32, float32, float64 };
constexpr const char* kPrecisionNames[] = {"float16", "bfloat16", "tf32", "float32", "float64"};

constexpr Dtype storage_of(Precision precision) {
  constexpr Dtype kDtypes[] = {Dtype::float16, Dtype::bfloat16, Dtype::float32, Dtype::float32,
                               Dtype::float64};
  return kDtypes[static_cast<int>(precision)];
}

Precision precision_for(const Stack& stack, bool allow_tf32, const Limits& limits);

template <class T>
constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

// The grid family's geometry. A tile is 16 units of 8 or 16 sequences.
constexpr int kGridWarps = 8, kTileUnits = 16, kMaxTiles = 4;
constexpr int kChunkBytes = 64;                // of one row or column of a product: two mma deep
constexpr int kPartialPitch = kTileUnits + 4;  // keeps a warp's accumulators in different banks
constexpr int kPartialFloats = 3 * 16 * kPartialPitch;  // of one warp

struct Tiling {
  int unit_tiles, sequence_tiles;  // of one block; their product is 1, 2 or 4
  int tile_sequences;
  int slices, groups;  // blocks along the units, and along the sequences of one launch
  int chunks;          // that cover the hidden units

  constexpr int launch_sequences() const { return groups * sequence_tiles * tile_sequences; }
  constexpr int shared_bytes() const {
    return unit_tiles * chunks * 3 * kTileUnits * kChunkBytes + kGridWarps * kPartialFloats * 4;
  }
};

struct Problem {
  int steps, batch, hidden, directions;
  Precision precision;
  bool plain;  // whether the step is torch's, which is all that the persistent kernels take
  bool backward;
};

struct Plan {
  Family family;
  double microseconds;  // an estimate, good only for comparing plans
  int width = 0;        // block: the hidden size that the kernel is compiled for
  Tiling tiling{};      // grid

  std::string describe(const Problem& problem) const;
};

// The fastest plan, or else that of the `preferred` family if it fits.
Plan plan_for(const Problem& problem, const Limits& limits, std::optional<Family> preferred);

}  // namespace fused_gru::cuda
