#include "tiling.h"

#include <algorithm>

namespace fused_gru::cuda {

Tiling tiling_for(const Problem& problem, int index, int sequences) {
  const TileShape& shape = kTileShapes[index];
  const bool cluster = shape.family == Family::cluster, grid = shape.family == Family::grid;
  const int value_bytes = problem.operand_bytes(), own_items = shape.own_items(value_bytes);
  const int bundle_items = shape.bundle_items(value_bytes, problem.backward);

  Tiling tiling{};
  tiling.shape = index;
  tiling.sequences = divide_up(sequences, shape.places()) * shape.places();
  tiling.slices = divide_up(problem.hidden, shape.units);
  const int state_bytes = shape.units * shape.sequences * value_bytes;
  const int64_t sent =
      problem.backward ? int64_t{tiling.slices} * shape.result_bytes() : state_bytes;
  tiling.mail_bytes = grid ? 2 * tiling.slices * sent : 0;

  int results;
  if (problem.backward) {
    const int rounds = divide_up(tiling.slices * shape.row_tiles(), kTileWarps);
    tiling.bundles = divide_up(rounds * own_items, bundle_items);
    tiling.pitch = operand_pitch(3 * shape.units * value_bytes);
    // A cluster's inbox has one from each block. In a grid, each thread adds some up as they come.
    const int half = kClusterUnits / shape.units / 2;
    results = cluster ? divide_up(tiling.slices, half) * half
              : grid  ? kTileThreads * 16 / shape.result_bytes()
                      : 1;
  } else {
    tiling.bundles = divide_up(tiling.slices * own_items, shape.splits() * bundle_items);
    tiling.pitch = operand_pitch(tiling.bundles * shape.splits() * bundle_items * kFragmentBytes);
    results = 3 * shape.splits();
  }

  // Products take up to two octets at once.
  const int rows = std::min(divide_up(sequences, 2 * kOctet) * 2 * kOctet, shape.sequences);
  tiling.operand = 128;  // past a cluster's counters
  tiling.operand_bytes = rows * tiling.pitch;
  tiling.results = tiling.operand + (1 + cluster) * tiling.operand_bytes;
  tiling.results_bytes = results * shape.result_bytes();
  tiling.outbox = tiling.results + (1 + (cluster && problem.backward)) * tiling.results_bytes;
  tiling.inputs = tiling.outbox + (cluster && !problem.backward) * state_bytes;
  const int input_parts = problem.backward ? kSlots + 1 : kGates;  // with the output's gradient
  tiling.weights =
      tiling.inputs + shape.steps_ahead() * input_parts * shape.places() * kTileThreads * 4;
  tiling.items = tiling.bundles * bundle_items;
  tiling.stored_items =
      std::max(tiling.items - held_items(problem.precision == Precision::float32), 0);
  tiling.shared_bytes =
      tiling.weights + tiling.stored_items * shape.multiplying_warps() * kItemBytes;
  return tiling;
}

}  // namespace fused_gru::cuda
