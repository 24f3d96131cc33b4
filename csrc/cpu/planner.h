// Decides how one layer's pass is spread over threads and blocked for the caches.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/instruction_sets.h"

namespace fused_gru::cpu {

struct Problem {
  int64_t steps, batch;
  int64_t rows;  // without padding
  int64_t inputs, hidden, directions;
  bool reset_after;
  Norm norm;
  bool backward;
  int64_t value_bytes;
  int gates = 3;
  bool usable_in_place = true;     // whether a product can read W_hh with no conversion
  bool bfloat16_products = false;  // whether operands may be rounded to bfloat16
  const PrepackedWeights::Cell* prepacked = nullptr;  // if the weights are frozen
};

// One step through all layers.
struct SingleStep {
  int64_t batch, inputs, hidden, layers, gates;
  int64_t value_bytes;
  std::optional<GemmFormat> prepacked = {};  // if the weights are frozen
};

struct Machine {
  int threads;
  int64_t vector_bytes, tile_rows, l2_bytes;
  bool has_bfloat16 = false;   // whether it can multiply in bfloat16
  bool fast_bfloat16 = false;  // whether that is twice as fast as float32
  bool has_int8_dot = false;
};

// Each part of the batch, in one direction or both, goes to a team, and teams never wait for each
// other. The members of a team each take a slice of the hidden units, with a barrier at every step.
// Or they form a pipeline, where one takes the steps and the other the products of whole blocks,
// with a barrier at every block.
struct Plan {
  bool split_directions;
  int parts;
  int slices;
  int64_t sequences = 0;   // the most that a team takes through the steps together
  int64_t block_rows = 0;  // the most rows in a block of steps; at least `sequences`
  bool prepacked = false;  // whether weights are multiplied from panels, or in place
  bool pipelined = false;  // only with one slice
  GemmFormat format = GemmFormat::native;  // any other needs prepacked weights
  bool int8_dot = false;  // whether int8 products use the instruction for dot products

  int team_size() const { return pipelined ? 2 : slices; }
  int64_t buffer_rows() const { return pipelined ? 2 * block_rows : block_rows; }
  int teams() const { return split_directions ? 2 * parts : parts; }
  int workers() const { return teams() * team_size(); }
  // After how many blocks a part moves its gradients into a second total, or 0: see gradients.h.
  int64_t summing_period(int64_t rows) const;
  std::string describe() const;
};

// Pure functions. A single step has one team, of slices, and packs nothing.
Plan plan_for(const Problem& problem, const Machine& machine);
Plan plan_for(const SingleStep& step, const Machine& machine);

// The same, unless a plan is forced.
Plan choose_plan(const Problem& problem, const Machine& machine);
// Absent if the forced plan is not of a single step's kind.
std::optional<Plan> choose_plan(const SingleStep& step, const Machine& machine);

// A stream has one plan for calls of any length, because another would round differently.
struct StreamPlan {
  Plan plan;
  int64_t steps_for_threads;  // with fewer, launching costs more than it saves
};
// `layer` is the last of them.
StreamPlan plan_stream(Problem layer, const SingleStep& step, const Machine& machine);

// For tests and tuning: makes every later call, on any thread, take the valid plan nearest to this
// one: with the planner's own blocking if `sequences` is 0, and in bfloat16 wherever it can be.
// Null gives the choice back to the planner.
void force_plan(const Plan* plan);

// For the same: makes later plans do without int8 dot products, as on an older processor.
void forbid_int8_dot(bool forbidden);

}  // namespace fused_gru::cpu
