// What the planner knows of one pass over one layer.
#pragma once

#include "runtime.h"

namespace fused_gru::cuda {

enum class Family { step, block, tile, cluster, grid };
constexpr const char* kFamilyNames[] = {"step", "block", "tile", "cluster", "grid"};
constexpr int kFamilies = 5;

// The others run only where they are asked for by name. See docs/cuda.md for why.
constexpr bool is_default(Family family) { return family != Family::cluster; }

// What the operands of matrix products are rounded to. Sums and the state are never below float32.
enum class Precision { float16, bfloat16, tf32, float32, float64 };
constexpr const char* kPrecisionNames[] = {"float16", "bfloat16", "tf32", "float32", "float64"};

constexpr Dtype storage_of(Precision precision) {
  constexpr Dtype kDtypes[] = {Dtype::float16, Dtype::bfloat16, Dtype::float32, Dtype::float32,
                               Dtype::float64};
  return kDtypes[static_cast<int>(precision)];
}

template <class T>
constexpr T divide_up(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

struct Problem {
  int steps, batch, hidden, directions;
  Precision precision;
  bool plain;  // whether the step is torch's, which is all that the persistent kernels take
  bool backward;

  int operand_bytes() const { return size_of(storage_of(precision)); }
};

}  // namespace fused_gru::cuda
