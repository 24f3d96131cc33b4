// From a layer's shape and the device's limits to a kernel family and its launch. Pure.
#pragma once

#include <limits>
#include <optional>
#include <string>

#include "tiling.h"

namespace fused_gru::cuda {

Problem problem_of(const Stack& stack, bool allow_tf32, const Limits& limits, bool backward);

struct Plan {
  Family family;
  double microseconds;  // an estimate for the time loop
  int width = 0;        // block: the hidden size that the kernel is compiled for
  Tiling tiling{};      // tile, cluster and grid

  std::string describe(const Problem& problem) const;
};

// What narrows the planner's choice.
struct Choices {
  unsigned excluded = 0;  // a bit for each family that has failed its self-check
  // For the self-check, the tests and tuning.
  std::optional<Family> preferred;
  int processors = std::numeric_limits<int>::max();  // the most that a grid may take
  int shape = -1;                                    // the only one of kTileShapes, unless negative
  int sequences = 0;                                 // of a team, if positive
};

// The fastest plan, or else the fastest of the preferred family if one fits.
Plan plan_for(const Problem& problem, const Limits& limits, const Choices& choices);

// For a call that torch's GRU takes too: why it should go to cuDNN. Empty if the kernels should
// clearly be faster, or if cuDNN cannot take it. Timing both would make results differ between
// runs.
std::string why_cudnn(const Stack& stack, bool training, bool allow_tf32, const Limits& limits,
                      const Choices& choices);

}  // namespace fused_gru::cuda
