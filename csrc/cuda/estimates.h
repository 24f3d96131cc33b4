// How many microseconds a time loop takes, as the planner expects it.
#pragma once

#include "tiling.h"

namespace fused_gru::cuda {

double step_microseconds(const Problem& problem, const Limits& limits);
double block_microseconds(const Problem& problem, const Limits& limits, int width);
// `teams_at_once` counts those of both directions.
double tiled_microseconds(const Problem& problem, const Limits& limits, const Tiling& tiling,
                          int teams_at_once);
// The least that cuDNN may take, with what its call costs beyond ours.
double cudnn_microseconds(const Problem& problem, const Limits& limits, bool packed);

}  // namespace fused_gru::cuda
