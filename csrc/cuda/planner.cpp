// The times here are estimates for an H100, from its capacities and published latencies. None is
// measured. `bench/gpu.py --families` times each family beside the one that is chosen.
#include "planner.h"

#include <algorithm>

namespace fused_gru::cuda {
namespace {

constexpr double kCyclesPerMicrosecond = 1750;
// For one multiprocessor, when all are busy.
constexpr double kL2BytesPerCycle = 24, kLoneL2BytesPerCycle = 56, kMemoryBytesPerCycle = 11;

// Multiply-adds of one multiprocessor in a cycle, as cuBLAS reaches them on one step's product.
double blas_rate(Precision precision) {
  constexpr double kRates[] = {1600, 1600, 800, 90, 60};
  return kRates[static_cast<int>(precision)];
}

// Reading and writing one step's gates and their gradients.
double traffic_cycles(const Problem& problem, double sequences, const Limits& limits) {
  const double bytes = sequences * problem.directions * problem.hidden * 40;
  return bytes / (kMemoryBytesPerCycle * limits.processors);
}

Plan step_plan(const Problem& problem, const Limits& limits) {
  const double products = 3. * problem.hidden * problem.hidden * problem.batch * problem.directions;
  const double cycles = products / (blas_rate(problem.precision) * limits.processors) +
                        traffic_cycles(problem, problem.batch, limits);
  const double device = 2 + 3 * problem.directions + cycles / kCyclesPerMicrosecond;
  const double host = 3 + 6 * problem.directions;
  return {Family::step, problem.steps * std::max(device, host)};
}

std::optional<Plan> block_plan(const Problem& problem, const Limits& limits) {
  // Microseconds: to load the weights, for a step alone, and for a step among many.
  static constexpr struct {
    int width;
    double setup, latency, throughput;
  } kKernels[] = {{32, 0.5, 0.16, 0.05}, {64, 1.5, 0.22, 0.14}, {128, 4, 0.42, 0.42}};
  for (const auto& kernel : kKernels) {
    if (problem.hidden > kernel.width) continue;
    const double each =
        divide_up<int64_t>(int64_t{problem.batch} * problem.directions, limits.processors);
    const double step = std::max(kernel.latency, each * kernel.throughput);
    return Plan{Family::block, each * kernel.setup + problem.steps * step, kernel.width};
  }
  return {};
}

double grid_microseconds(const Problem& problem, const Tiling& tiling, const Limits& limits) {
  const int tiles = tiling.unit_tiles * tiling.sequence_tiles, octets = tiling.tile_sequences / 8;
  const double blocks = tiling.slices * tiling.groups * problem.directions;
  const double planes = problem.backward ? 3 : 1;
  // Each fragment of weights takes 4 cycles to leave shared memory, and each of h takes 2 from L1.
  const double fragments = 2. * tiles * tiling.chunks;
  const double mma = 3 * octets * (problem.precision == Precision::float32 ? 7 : 2);
  const double multiply = fragments * std::max(3 * 4 + planes * octets * 2, mma);
  const double bytes =
      planes * tiling.sequence_tiles * tiling.tile_sequences * tiling.chunks * kChunkBytes;
  const double exchange =
      bytes / std::min(kLoneL2BytesPerCycle, kL2BytesPerCycle * limits.processors / blocks);
  const double barrier = 2400 + 3 * blocks, gates = 250 * tiles;
  const double step = std::max(barrier + gates + std::max(multiply, exchange),
                               traffic_cycles(problem, tiling.launch_sequences(), limits));
  const double setup = 8000 + tiling.shared_bytes() / 12.;
  const int launches = divide_up(problem.batch, tiling.launch_sequences());
  return launches * (setup + problem.steps * step) / kCyclesPerMicrosecond;
}

std::optional<Plan> grid_plan(const Problem& problem, const Limits& limits) {
  const bool has_mma = limits.architecture >= (problem.precision == Precision::float16 ? 75 : 80);
  const int most_units = limits.processors * kMaxTiles * kTileUnits;
  if (!limits.cooperative || !has_mma || problem.hidden > most_units) return {};
  const int chunk_units = kChunkBytes / size_of(storage_of(problem.precision));
  std::optional<Plan> best;
  Tiling tiling{};
  tiling.chunks = divide_up(problem.hidden, chunk_units);
  for (tiling.unit_tiles = 1; tiling.unit_tiles <= kMaxTiles; tiling.unit_tiles *= 2) {
    // One block to a multiprocessor: a second would only share its pipes.
    tiling.slices = divide_up(tiling.chunks * chunk_units, tiling.unit_tiles * kTileUnits);
    const int most_groups = limits.processors / (tiling.slices * problem.directions);
    if (most_groups == 0 || tiling.shared_bytes() > limits.shared_bytes) continue;
    for (int sequences = 8; sequences * tiling.unit_tiles <= 16 * kMaxTiles; sequences *= 2) {
      tiling.tile_sequences = std::min(sequences, 16);
      tiling.sequence_tiles = sequences / tiling.tile_sequences;
      const int groups = divide_up(problem.batch, sequences);
      tiling.groups = divide_up(groups, divide_up(groups, most_groups));
      const double time = grid_microseconds(problem, tiling, limits);
      if (!best || time < best->microseconds) best = Plan{Family::grid, time, 0, tiling};
    }
  }
  return best;
}

}  // namespace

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
  return allow_tf32 ? Precision::tf32 : Precision::float32;
}

Plan plan_for(const Problem& problem, const Limits& limits, std::optional<Family> preferred) {
  Plan best = step_plan(problem, limits);
  const bool persistent = problem.plain && problem.precision != Precision::float64;
  if (!persistent || problem.batch == 0 || preferred == Family::step) return best;
  for (const auto& plan : {block_plan(problem, limits), grid_plan(problem, limits)}) {
    if (plan && plan->family == preferred) return *plan;
    if (plan && plan->microseconds < best.microseconds) best = *plan;
  }
  return best;
}

std::string Plan::describe(const Problem& problem) const {
  using std::to_string;
  const std::string name = kFamilyNames[static_cast<int>(family)];
  if (family == Family::step) return name + " (a matrix product and a kernel for each phase)";
  if (family == Family::block) {
    return name + " (" + to_string(int64_t{problem.batch} * problem.directions) + " blocks of " +
           to_string(width) + " units)";
  }
  const int launches = divide_up(problem.batch, tiling.launch_sequences());
  return name + " (" + (launches > 1 ? to_string(launches) + " launches of " : "") +
         to_string(tiling.slices * tiling.groups * problem.directions) + " blocks of " +
         to_string(tiling.unit_tiles * kTileUnits) + " units by " +
         to_string(tiling.sequence_tiles * tiling.tile_sequences) + " sequences)";
}

}  // namespace fused_gru::cuda
