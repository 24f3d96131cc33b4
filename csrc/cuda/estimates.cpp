// The cycles of the persistent kernels are fitted to an interpreter of their sm_90 machine code.
// `python -m bench.gpu_plans` sets them beside the times of a real GPU: see docs/cuda.md. The
// host's times are from an H200 beside a Xeon, and the rest follows from an H100's capacities.
#include "estimates.h"

#include <algorithm>

namespace fused_gru::cuda {
namespace {

constexpr double kCyclesPerMicrosecond = 1750;
constexpr double kMemoryBytesPerCycle = 11;  // for one multiprocessor, when all are busy
constexpr double kLaunchMicroseconds = 4.5;  // on the host, and twice that for cuBLAS

// For one step of this many sequences, to read and write their gates and gradients.
double traffic_cycles(const Problem& problem, const Limits& limits, double sequences) {
  const double values = sequences * problem.hidden * (problem.backward ? 13 : 9);
  return values * problem.operand_bytes() / (kMemoryBytesPerCycle * limits.processors);
}

// One step as a product in cuBLAS and an elementwise kernel: the device's time, or the host's.
double launched_step_microseconds(const Problem& problem, const Limits& limits) {
  // Multiply-adds of one multiprocessor in a cycle, in the order of Precision.
  constexpr double kRates[] = {1600, 1600, 800, 90, 60};
  const double sequences = 1. * problem.batch * problem.directions;
  const double products = 3. * problem.hidden * problem.hidden * sequences;
  const double cycles =
      products / (kRates[static_cast<int>(problem.precision)] * limits.processors) +
      traffic_cycles(problem, limits, sequences);
  const double host = kLaunchMicroseconds * (1 + 2 * problem.directions);
  return std::max(5 + cycles / kCyclesPerMicrosecond, host);
}

// If a block takes one sequence, how many of them each multiprocessor gets.
double sequences_each(const Problem& problem, const Limits& limits) {
  return divide_up<int64_t>(int64_t{problem.batch} * problem.directions, limits.processors);
}

// The cycles of a tiled kernel's step are a sum of these, each times its count.
struct TiledCosts {
  double tile, cluster, grid;      // fixed
  double place;                    // for each of a warp scheduler's warps
  double item, strict_item;        // for each octet and each of a scheduler's warps
  double stored_item;              // for each warp
  double cluster_byte, grid_byte;  // received
  double grid_round;               // of loads in flight together
  double setup;
};

double tiled_step_cycles(const Problem& problem, const Tiling& tiling, const TiledCosts& costs) {
  const TileShape& shape = kTileShapes[tiling.shape];
  const int warps = shape.multiplying_warps(), places = shape.places();
  const double items = shape.sequences / kOctet * tiling.items * divide_up(warps, 4);
  const double work =
      costs.place * places * divide_up(tiling.sequences / places * shape.units, 4 * 32) +
      items * (problem.precision == Precision::float32 ? costs.strict_item : costs.item) +
      costs.stored_item * tiling.stored_items * warps;
  const int row_bytes =
      tiling.slices * shape.units * (problem.backward ? 4 : problem.operand_bytes());
  const int received = row_bytes * tiling.sequences;
  if (shape.family == Family::tile) return work + costs.tile;
  if (shape.family == Family::cluster) return work + costs.cluster + costs.cluster_byte * received;
  const int rounds = divide_up(row_bytes * shape.sequences, 32 << 10);
  return work + costs.grid + costs.grid_byte * received + costs.grid_round * rounds;
}

}  // namespace

double step_microseconds(const Problem& problem, const Limits& limits) {
  return problem.steps * launched_step_microseconds(problem, limits);
}

double block_microseconds(const Problem& problem, const Limits& limits, int width) {
  // In cycles: loading the weights, a step alone, and a step among many. Then how many blocks share
  // a multiprocessor.
  static constexpr struct {
    double setup, latency, throughput, together;
  } kKernels[] = {{6000, 450, 110, 8}, {9000, 480, 290, 3}, {19000, 940, 940, 1}};
  const auto& kernel = kKernels[width / 64];
  const double each = sequences_each(problem, limits);
  const double step =
      std::max({kernel.latency, each * kernel.throughput,
                traffic_cycles(problem, limits, 1. * problem.batch * problem.directions)});
  return (kernel.setup * std::max(1., each / kernel.together) + problem.steps * step) /
         kCyclesPerMicrosecond;
}

double tiled_microseconds(const Problem& problem, const Limits& limits, const Tiling& tiling,
                          int teams_at_once) {
  constexpr TiledCosts kForward{360, 590, 2760, 140, 22, 80, 8, 0.020, 0.027, 0, 5000};
  constexpr TiledCosts kBackward{360, 615, 2340, 120, 33, 88, 10.5, 0.017, 0.022, 510, 1300};
  const TiledCosts& costs = problem.backward ? kBackward : kForward;
  const int64_t teams = int64_t{divide_up(problem.batch, tiling.sequences)} * problem.directions;
  const double at_once = std::min<int64_t>(teams, teams_at_once) * tiling.sequences;
  const double step =
      std::max(tiled_step_cycles(problem, tiling, costs), traffic_cycles(problem, limits, at_once));
  const double setup = costs.setup + tiling.items * (problem.operand_bytes() == 2 ? 1000 : 720);
  return divide_up<int64_t>(teams, teams_at_once) * (setup + problem.steps * step) /
         kCyclesPerMicrosecond;
}

// torch has cuDNN run dense input in one launch up to H = 192 forward and 128 backward. A public
// profile on an A100 has that at 1.1 us a step for H = 128. Any other step is two launches.
double cudnn_microseconds(const Problem& problem, const Limits& limits, bool packed) {
  constexpr double kDescriptors = 20;  // which torch makes anew for each pass
  double step = launched_step_microseconds(problem, limits);
  if (!packed && problem.precision != Precision::float64 &&
      problem.hidden <= (problem.backward ? 128 : 192)) {
    const double size = problem.hidden / 128.;
    step = std::max(0.4 + 0.7 * size, 1.1 * size * size * sequences_each(problem, limits));
  }
  return kDescriptors + problem.steps * step;
}

}  // namespace fused_gru::cuda
