#include "planner.h"

#include <algorithm>
#include <tuple>

#include "estimates.h"

namespace fused_gru::cuda {
namespace {

// Teams that can run at once, in both directions together. A block has a multiprocessor to itself.
int teams_at_once(const Problem& problem, const Limits& limits, const Choices& choices,
                  const TileShape& shape) {
  if (limits.architecture < (problem.precision == Precision::float16 ? 75 : 80)) return 0;
  // A step has at most 8H factors for each sequence.
  if (int64_t{problem.batch} * problem.hidden > kLongestStride / 8) return 0;
  const int slices = divide_up(problem.hidden, shape.units);
  if ((shape.family == Family::tile) != (slices == 1)) return 0;
  if (shape.family == Family::tile) return limits.processors;
  if (shape.family == Family::cluster) {
    return problem.hidden <= kClusterUnits ? limits.clusters[slices] : 0;
  }
  const int processors = limits.cooperative ? std::min(limits.processors, choices.processors) : 0;
  return processors / (slices * problem.directions) * problem.directions;
}

std::optional<Plan> tiled_plan(const Problem& problem, const Limits& limits, const Choices& choices,
                               int index) {
  const TileShape& shape = kTileShapes[index];
  const int at_once = teams_at_once(problem, limits, choices, shape);
  if (at_once == 0 || (choices.shape >= 0 && index != choices.shape)) return {};
  // Waves of teams run one after another. The sequences spread evenly over them.
  const int64_t each_way = std::max(at_once / problem.directions, 1);
  const int64_t waves = divide_up<int64_t>(problem.batch, shape.sequences * each_way);
  const int sequences = choices.sequences > 0 ? std::min(choices.sequences, shape.sequences)
                                              : divide_up<int64_t>(problem.batch, waves * each_way);
  Tiling tiling = tiling_for(problem, index, sequences);
  if (tiling.shared_bytes > limits.shared_bytes) return {};
  tiling.teams = divide_up(problem.batch, tiling.sequences);
  if (shape.family == Family::grid) tiling.teams = std::min<int>(tiling.teams, each_way);
  return Plan{shape.family, tiled_microseconds(problem, limits, tiling, at_once), 0, tiling};
}

Precision precision_for(const Stack& stack, bool allow_tf32, const Limits& limits) {
  const Dtype input = stack.input.dtype;
  if (input == Dtype::float64) return Precision::float64;
  // A norm amplifies the rounding of operands, so it gets more bits than a 16-bit input has. With
  // ReLU, any rounding switches some gradients on or off, so it gets all the bits.
  const bool has_norm = stack.norm != Norm::none;
  if (input != Dtype::float32 && stack.variant().relu) return Precision::float32;
  if (input == Dtype::float16) return has_norm ? Precision::float32 : Precision::float16;
  if (limits.architecture < 80) return Precision::float32;
  if (input == Dtype::bfloat16) return has_norm ? Precision::tf32 : Precision::bfloat16;
  // cuDNN multiplies a lone sequence in float32, as the block family does with up to 128 units.
  if (stack.batch == 1 && stack.hidden > 128) return Precision::float32;
  return allow_tf32 ? Precision::tf32 : Precision::float32;
}

bool cudnn_takes(const Stack& stack, const Limits& limits) {
  // It counts a tensor's values in 32 bits.
  const int64_t widest = std::max(stack.inputs, kSlots * stack.directions * stack.hidden);
  const bool fits =
      stack.rows > 0 && stack.steps <= 65535 && stack.rows < (int64_t{1} << 31) / widest;
  return fits && (stack.input.dtype != Dtype::bfloat16 || limits.architecture >= 80);
}

}  // namespace

Problem problem_of(const Stack& stack, bool allow_tf32, const Limits& limits, bool backward) {
  return {static_cast<int>(stack.steps),
          static_cast<int>(stack.batch),
          static_cast<int>(stack.hidden),
          static_cast<int>(stack.directions),
          precision_for(stack, allow_tf32, limits),
          stack.reset_after && stack.norm == Norm::none && stack.variant().is_plain(),
          backward};
}

Plan plan_for(const Problem& problem, const Limits& limits, const Choices& choices) {
  Plan best{Family::step, step_microseconds(problem, limits)};
  if (!problem.plain || problem.precision == Precision::float64 || problem.batch == 0) return best;
  const auto rank = [&](const Plan& plan) {
    const bool excluded = choices.excluded >> static_cast<int>(plan.family) & 1;
    return std::tuple(excluded, plan.family != choices.preferred, plan.microseconds);
  };
  const auto consider = [&](const Plan& plan) {
    const bool allowed = is_default(plan.family) || plan.family == choices.preferred;
    if (allowed && !std::get<0>(rank(plan)) && rank(plan) < rank(best)) best = plan;
  };
  if (problem.hidden <= 128) {
    const int width = problem.hidden <= 32 ? 32 : problem.hidden <= 64 ? 64 : 128;
    consider({Family::block, block_microseconds(problem, limits, width), width});
  }
  for (int shape = 0; shape < kShapes; ++shape) {
    if (const auto plan = tiled_plan(problem, limits, choices, shape)) consider(*plan);
  }
  return best;
}

std::string why_cudnn(const Stack& stack, bool training, bool allow_tf32, const Limits& limits,
                      const Choices& choices) {
  if (!cudnn_takes(stack, limits)) return {};
  double ours = 0, theirs = 0;
  Family slowest{};
  for (int backward = 0; backward <= training; ++backward) {
    const Problem problem = problem_of(stack, allow_tf32, limits, backward);
    const Plan plan = plan_for(problem, limits, choices);
    if (plan.microseconds > ours) slowest = plan.family;
    ours += plan.microseconds;
    theirs += cudnn_microseconds(problem, limits, stack.packed());
  }
  // The estimates are good to about a quarter.
  if (1.25 * ours < theirs) return {};
  return std::string("the ") + kFamilyNames[static_cast<int>(slowest)] +
         " family would not clearly be faster";
}

std::string Plan::describe(const Problem& problem) const {
  using std::to_string;
  const std::string name = kFamilyNames[static_cast<int>(family)];
  if (family == Family::step) return name + " (a matrix product and a kernel for each phase)";
  if (family == Family::block) {
    return name + " (" + to_string(int64_t{problem.batch} * problem.directions) + " blocks of " +
           to_string(width) + " units)";
  }
  const int teams = divide_up(problem.batch, tiling.sequences);
  const int launches = divide_up(teams, tiling.teams);
  return name + " (" + (launches > 1 ? to_string(launches) + " launches of " : "") +
         to_string(int64_t{tiling.teams} * tiling.slices * problem.directions) + " blocks of " +
         to_string(kTileShapes[tiling.shape].units) + " units by " + to_string(tiling.sequences) +
         " sequences)";
}

}  // namespace fused_gru::cuda
