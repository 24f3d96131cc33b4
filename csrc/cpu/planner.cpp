#include "cpu/planner.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>

namespace fused_gru::cpu {
namespace {

// Costs in cycles, fitted to the times of every plan on random shapes. The costs of traffic between
// cores are those of a server whose cores share no cache, because using too many threads loses more
// than using too few.

// A launch wakes all of the host's threads, with or without work, and waits for the last.
constexpr double kLaunch = 26000, kLaunchPerThread = 500;
constexpr double kBarrier = 1800, kBarrierPerMember = 100;  // at the end of a team's phase
constexpr double kStep = 200;
constexpr double kGatesPerVector = 30, kCopyPerVector = 4;
constexpr double kPackPerVector = 3, kReadPerVector = 1;
constexpr double kSumPerVector = 6;  // writing a part's gradient and adding it to the total
// Bytes that one core moves in a cycle. The time from L3 comes on top of that from L2.
constexpr double kFromL2 = 28, kFromL3 = 48, kFromOtherCore = 3;

// Scratch may take some values for each row and unit, which keeps the peak under nn.GRU's. Or it
// may exceed that of one thread by a few megabytes, so that small problems lose no speed.
constexpr double kScratchValues = 3, kSpareBytes = 4 << 20, kSpareBytesPerThread = 384 << 10;
// Layer norm has only parts to keep many threads busy.
constexpr double kSpareBytesWithoutSlices = 512 << 20;

// `problem` is a Problem or a SingleStep.
template <class Sizes>
int64_t vectors(int64_t values, const Sizes& problem, const Machine& machine) {
  return ceil_div(values * problem.value_bytes, machine.vector_bytes);
}

// Batch norm needs all sequences of a step in one place: one part, and one sweep.
bool keeps_batch_whole(const Problem& problem) { return problem.norm == Norm::batch; }

// Layer norm needs all units of a row in one place.
int most_slices(const Problem& problem, const Machine& machine) {
  return problem.norm == Norm::layer ? 1 : vectors(problem.hidden, problem, machine);
}

// A norm amplifies the rounding of operands beyond the accuracy rule. So does a layer of few
// units, which spends most of its time on the gates anyway.
bool suits_bfloat16(const Problem& problem) {
  return problem.bfloat16_products && problem.norm == Norm::none &&
         problem.hidden >= kLeastBfloat16Units;
}

std::atomic<bool> int8_dot_forbidden{false};

bool uses_int8_dot(const Machine& machine) { return machine.has_int8_dot && !int8_dot_forbidden; }

// Frozen weights decide the format themselves.
Plan with_format(const Problem& problem, const Machine& machine, Plan plan, bool bfloat16) {
  plan.prepacked |= problem.prepacked != nullptr;
  plan.format = problem.prepacked            ? problem.prepacked->weight_hh.format
                : bfloat16 && plan.prepacked ? GemmFormat::bfloat16
                                             : GemmFormat::native;
  plan.int8_dot = uses_int8_dot(machine);
  return plan;
}

// A format's time for arithmetic, and the size of its weights, over those of float32.
struct Cost {
  double arithmetic, size;
};

Cost cost_of(GemmFormat format, bool int8_dot) {
  switch (format) {
    case GemmFormat::native:
      return {1, 1};
    case GemmFormat::bfloat16:
      return {0.5, 0.5};
    case GemmFormat::int8:
      return {int8_dot ? 0.25 : 0.5, 0.25};
    case GemmFormat::sparse_int8:
      return {int8_dot ? 0.2 : 0.3, 0.1};
    default:
      return {1, 0.5};
  }
}

// Fills in the blocking of a plan that says how to spread the work. A block has at most
// `most_rows`, unless one step needs more.
Plan blocked(const Problem& problem, const Machine& machine, Plan plan,
             int64_t most_rows = INT64_MAX) {
  const int64_t units = ceil_div(vectors(problem.hidden, problem, machine), plan.slices);
  const int64_t row_bytes = problem.gates * units * machine.vector_bytes;
  const int64_t batch = std::max<int64_t>(problem.batch, 1);
  const int64_t rows = std::max({ceil_div(problem.rows, plan.parts), problem.steps, int64_t{1}});
  const bool ragged = problem.rows != problem.steps * problem.batch;

  // Small weights stay in L1 along with a small block. Large ones come from further away once for
  // each step, block or both, and need many rows to pay for the trip.
  const bool distant = row_bytes * (problem.inputs + problem.hidden) > machine.l2_bytes / 2;
  const int64_t in_l1 = (8 << 10) / row_bytes / machine.tile_rows * machine.tile_rows;
  plan.sequences = std::min(ragged ? batch : ceil_div(batch, plan.parts),
                            distant ? 128 : std::max<int64_t>(in_l1, 32));
  plan.sequences = keeps_batch_whole(problem) ? batch : std::min(plan.sequences, most_rows);
  // A pipeline idles for one block at each end.
  int64_t wanted = plan.pipelined ? std::clamp<int64_t>(rows / 10, 12, 192) / 12 * 12
                   : distant      ? 128
                                  : std::max<int64_t>(in_l1, problem.backward ? 128 : 48);
  // In backward, slices have two barriers for each block, which should be few beside the steps'.
  if (plan.slices > 1 && problem.backward && !distant) {
    wanted = std::max(wanted, std::min<int64_t>(8 * plan.sequences, 256));
  }
  // A block's rows are the K of the weights' gradients, and bfloat16 halves it.
  const bool bfloat16 = machine.fast_bfloat16 && suits_bfloat16(problem);
  const int64_t longer = bfloat16 && problem.backward && !plan.pipelined ? 2 : 1;
  plan.block_rows = std::max(std::min({longer * wanted, rows, most_rows}), plan.sequences);
  // int8 products are so fast that their results' trips to L2 show. If the weights stay there, a
  // block is one step of one tile's rows, whose results stay in L1.
  const bool int8 = problem.prepacked && problem.prepacked->weight_hh.format >= GemmFormat::int8;
  if (int8 && plan.team_size() == 1 && 2 * plan.sequences >= machine.tile_rows &&
      row_bytes * (problem.inputs + problem.hidden) / 4 <= machine.l2_bytes * 3 / 4) {
    plan.block_rows = plan.sequences = std::min(plan.sequences, machine.tile_rows);
  }
  // Packing costs as much as a few rows, and more if the copy leaves the cache. bfloat16 needs it.
  const int64_t in_floats = distant && problem.steps == 1 ? 64 : 24;
  plan.prepacked = rows > (bfloat16 ? kLeastBfloat16Rows - 1 : in_floats) ||
                   (!problem.usable_in_place && (problem.backward || problem.steps > 2));
  return with_format(problem, machine, plan, bfloat16);
}

// The large pieces of a plan's scratch, in values.
double scratch_values(const Problem& problem, const Plan& plan) {
  const double inputs = problem.inputs, hidden = problem.hidden, gates = problem.gates * hidden;
  const double weights = gates * (inputs + hidden), packed = plan.prepacked && !problem.prepacked;
  const double rows = plan.block_rows, sequences = plan.sequences;
  if (!problem.backward) {
    const double of_team =
        packed * weights + (plan.buffer_rows() + sequences) * gates + 2 * sequences * hidden;
    return plan.teams() * (of_team + plan.slices * rows * inputs);
  }
  const double of_slice = rows * (inputs + std::max(inputs, hidden)) + 2 * sequences * hidden;
  const double of_team = packed * weights + 2 * plan.buffer_rows() * gates + plan.slices * of_slice;
  const int totals = plan.parts * (plan.summing_period(problem.rows) ? 2 : 1);
  return plan.teams() * of_team + (totals - 1) * problem.directions * weights;
}

double launch_cycles(const Machine& machine, int workers) {
  return kLaunch + kLaunchPerThread * (machine.threads + workers);
}

double barrier_cycles(int members) { return kBarrier + kBarrierPerMember * members; }

// Rows times some vectors of weights, which are read `trips` times, at two FMAs in a cycle.
double product_cycles(const Machine& machine, double rows, double weights, double trips) {
  const double bytes = weights * machine.vector_bytes;
  const double near = std::min(bytes, 0.75 * machine.l2_bytes);
  return std::max(rows * weights / 2, trips * bytes / kFromL2) + trips * (bytes - near) / kFromL3;
}

// The time of the slowest worker.
double cycles(const Problem& problem, const Machine& machine, const Plan& plan) {
  const double all_units = vectors(problem.hidden, problem, machine);
  const double units = ceil_div(all_units, plan.slices);
  const int64_t batch = ceil_div(problem.batch, plan.parts);
  const double rows = std::max<double>(problem.steps, 1.0 * problem.rows * batch / problem.batch);
  const double steps = problem.steps * ceil_div(batch, plan.sequences);
  const double blocks = std::ceil(rows / plan.block_rows);

  // Vectors of weights that a worker multiplies each row by.
  const double recurrent = problem.gates * units * problem.hidden,
               projection = problem.gates * units * problem.inputs;
  const auto product_in = [&](GemmFormat format, double weights, double trips) {
    const Cost cost = cost_of(format, plan.int8_dot);
    return product_cycles(machine, rows * cost.arithmetic / cost.size, weights * cost.size, trips);
  };
  const auto product = [&](double weights, double trips) {
    return product_in(plan.format, weights, trips);
  };
  const double stepping =
      product(recurrent, steps) + rows * units * kGatesPerVector + steps * kStep;
  // Every slice gathers whole rows. In backward the input's columns are shared out too.
  const double inputs = vectors(problem.inputs, problem, machine);
  double bulk = rows * inputs * kCopyPerVector;
  if (problem.backward) {
    const double padded_rows = problem.gates * units * machine.vector_bytes / problem.value_bytes;
    bulk += product(problem.gates * problem.hidden * ceil_div(inputs, plan.slices), blocks) +
            product(padded_rows * (inputs + all_units), blocks) + rows * all_units * kCopyPerVector;
  } else {
    const GemmFormat format = problem.prepacked ? problem.prepacked->weight_ih.format : plan.format;
    bulk += product_in(format, projection, blocks);
  }

  // For each vector of a row that passes between the members of a team.
  const double exchange = rows * machine.vector_bytes / kFromOtherCore;
  double time = stepping + bulk;
  if (plan.pipelined) {
    time = std::max(stepping, bulk) + std::min(stepping, bulk) / blocks + (blocks + 1) * kBarrier +
           exchange * (problem.backward ? 6 : 3) * units;
  } else if (plan.slices > 1) {
    const double barriers = steps * (problem.reset_after ? 1 : 2) + blocks * (1 + problem.backward);
    time += barriers * barrier_cycles(plan.slices) +
            exchange * (problem.backward ? 6 : 1) * (all_units - units);
  }
  if (!problem.prepacked) {
    time += (recurrent + projection) * (plan.prepacked ? kPackPerVector : kReadPerVector);
  }
  if (problem.backward && plan.parts > 1) time += (recurrent + projection) * kSumPerVector;
  if (!plan.split_directions) time *= problem.directions;
  return plan.workers() == 1
             ? time
             : time + (1 + problem.backward) * launch_cycles(machine, plan.workers());
}

// The time of the slowest worker, without the launch.
double cycles(const SingleStep& step, const Machine& machine, int parts, int slices) {
  const double all_units = vectors(step.hidden, step, machine), units = ceil_div(all_units, slices);
  const double rows = ceil_div(step.batch, parts);
  const double weights = step.gates * units * (step.inputs + (2 * step.layers - 1) * step.hidden);
  const Cost cost = cost_of(step.prepacked.value_or(GemmFormat::native), uses_int8_dot(machine));
  const double exchange = rows * (all_units - units) * machine.vector_bytes / kFromOtherCore;
  return product_cycles(machine, rows * cost.arithmetic / cost.size, weights * cost.size, 1) +
         step.layers *
             (rows * units * kGatesPerVector + (slices > 1) * (barrier_cycles(slices) + exchange));
}

std::atomic<bool> is_forced{false};
std::mutex forced_mutex;
Plan forced;

}  // namespace

Plan plan_for(const Problem& problem, const Machine& machine) {
  Plan best = blocked(problem, machine, {false, 1, 1});
  if (machine.threads == 1 || problem.rows == 0) return best;
  double least = cycles(problem, machine, best);
  // Launching must cost less than all threads together could save.
  if (least - least / machine.threads < (1 + problem.backward) * kLaunch) return best;

  const double spare_bytes = problem.norm == Norm::layer
                                 ? kSpareBytesWithoutSlices
                                 : kSpareBytes + kSpareBytesPerThread * machine.threads;
  const double room = std::max(kScratchValues * problem.rows * problem.hidden * problem.directions,
                               scratch_values(problem, best) + spare_bytes / problem.value_bytes);
  const int most_parts =
      keeps_batch_whole(problem) ? 1 : std::min<int64_t>(problem.batch, machine.threads);
  const auto consider = [&](bool split, int parts, int slices, bool pipelined) {
    Plan spread{split, std::min(parts, most_parts), slices};
    spread.pipelined = pipelined;
    Plan plan = blocked(problem, machine, spread);
    // Smaller blocks may make it fit.
    for (const int64_t rows : {96, 64, 48, 32}) {
      if (scratch_values(problem, plan) <= room) break;
      const Plan other = blocked(problem, machine, spread, rows);
      if (scratch_values(problem, other) < scratch_values(problem, plan)) plan = other;
    }
    // One part copies no weights, so the only way to save more would be to leave threads idle.
    if (plan.parts > 1 && scratch_values(problem, plan) > room) return;
    const double time = cycles(problem, machine, plan);
    if (time < least) least = time, best = plan;
  };
  for (int split = 0; split < problem.directions; ++split) {
    // Every way to use about all threads, then half of them, and so on.
    for (int workers = machine.threads >> split; workers >= 1; workers /= 2) {
      if (workers > 1) consider(split, workers / 2, 1, true);
      for (int slices = std::min(workers, most_slices(problem, machine)); slices >= 1;) {
        consider(split, workers / slices, slices, false);
        slices = workers / (workers / slices + 1);
      }
    }
  }
  return best;
}

Plan plan_for(const SingleStep& step, const Machine& machine) {
  const auto time = [&](int slices) {
    return cycles(step, machine, 1, slices) + (slices > 1) * launch_cycles(machine, slices);
  };
  int best = 1;
  const int most = std::min<int64_t>(machine.threads, vectors(step.hidden, step, machine));
  for (int slices = most; slices > 1; slices /= 2) {
    if (time(slices) < time(best)) best = slices;
  }
  Plan plan{false, 1, best, step.batch, step.batch};
  plan.prepacked = step.prepacked.has_value();
  plan.format = step.prepacked.value_or(plan.format);
  plan.int8_dot = uses_int8_dot(machine);
  return plan;
}

std::optional<Plan> choose_plan(const SingleStep& step, const Machine& machine) {
  Plan plan = plan_for(step, machine);
  if (!is_forced) return plan;
  const std::lock_guard lock(forced_mutex);
  if (forced.prepacked || forced.pipelined || forced.parts > 1) return {};
  const int64_t units = vectors(step.hidden, step, machine);
  plan.slices = std::clamp<int64_t>(forced.slices, 1, std::min<int64_t>(units, 256));
  return plan;
}

Plan choose_plan(const Problem& problem, const Machine& machine) {
  if (!is_forced) return plan_for(problem, machine);
  const std::lock_guard lock(forced_mutex);
  Plan plan = forced;
  plan.split_directions &= problem.directions == 2;
  plan.parts = std::clamp(plan.parts, 1, keeps_batch_whole(problem) ? 1 : 256);
  if (keeps_batch_whole(problem) && plan.sequences != 0) plan.sequences = INT64_MAX;
  plan.slices = std::clamp(plan.slices, 1, std::min(most_slices(problem, machine), 256));
  plan.pipelined &= plan.slices == 1;
  if (plan.sequences == 0) {
    plan = blocked(problem, machine, plan);
  } else {
    plan.sequences = std::clamp<int64_t>(plan.sequences, 1, std::max<int64_t>(problem.batch, 1));
    plan.block_rows = std::max(std::min(plan.block_rows, problem.rows), plan.sequences);
  }
  return with_format(problem, machine, plan, machine.has_bfloat16 && suits_bfloat16(problem));
}

StreamPlan plan_stream(Problem layer, const SingleStep& step, const Machine& machine) {
  layer.steps = 64, layer.rows = layer.steps * layer.batch;  // for the blocking
  if (is_forced) {
    Plan plan = choose_plan(layer, machine);
    plan.pipelined = false;
    return {plan, 0};
  }
  // Whoever gives a stream threads calls it often enough that they are still awake.
  const auto launch = [&](const Plan& plan) { return launch_cycles(machine, plan.workers()) / 3; };
  // Parts win a close race, because their time does not depend on how far apart the cores are.
  const auto time = [&](const Plan& plan) {
    return cycles(step, machine, plan.parts, plan.slices) * (plan.slices > 1 ? 1.1 : 1) +
           (plan.workers() > 1) * launch(plan) / 8;
  };
  Plan best{false, 1, 1};
  for (int parts = std::min<int64_t>(machine.threads, step.batch); parts >= 1; parts /= 2) {
    for (int slices = std::min(machine.threads / parts, most_slices(layer, machine)); slices >= 1;
         slices /= 2) {
      if (const Plan plan{false, parts, slices}; time(plan) < time(best)) best = plan;
    }
  }
  const double saved = cycles(step, machine, 1, 1) - cycles(step, machine, best.parts, best.slices);
  return {blocked(layer, machine, best),
          static_cast<int64_t>(launch(best) / std::max(saved, 1.0)) + 1};
}

void forbid_int8_dot(bool forbidden) { int8_dot_forbidden = forbidden; }

void force_plan(const Plan* plan) {
  const std::lock_guard lock(forced_mutex);
  if (plan) forced = *plan;
  is_forced = plan != nullptr;
}

int64_t Plan::summing_period(int64_t rows) const {
  constexpr int64_t kShortest = 32;
  const int64_t blocks = rows / parts / block_rows;
  return blocks < 2 * kShortest ? 0 : std::max<int64_t>(kShortest, std::sqrt(blocks));
}

std::string Plan::describe() const {
  constexpr const char* kFormats[] = {"",         " in bfloat16",   " in float16", " in bfloat16",
                                      " in int8", " in sparse int8"};
  std::string spread;
  const auto add = [&](int64_t count, const char* what) {
    if (count > 1) spread += (spread.empty() ? "" : " x ") + std::to_string(count) + what;
  };
  add(split_directions ? 2 : 1, " directions");
  add(parts, " parts of the batch");
  add(slices, " slices of the units");
  add(pipelined ? 2 : 1, " stages of a pipeline");
  return (spread.empty() ? "1 thread" : spread) + ", blocks of " + std::to_string(block_rows) +
         " rows, weights " + (prepacked ? "prepacked" : "in place") +
         kFormats[static_cast<int>(format)] +
         (format >= GemmFormat::int8 && int8_dot ? " with dot products" : "");
}

}  // namespace fused_gru::cpu
