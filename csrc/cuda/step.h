// The step family takes any shape, dtype and option. Each phase of a step is a cuBLAS product for
// each direction and one kernel for both. A block works on one sequence in one direction.
#pragma once

#include <algorithm>

#include "unit.h"

namespace fused_gru::cuda {

// With the reset before, a step has two phases: r, and then z and n.
enum class Phase { whole, gates, candidate, boundary };

constexpr int kStepThreads = 256;

// The units of this thread. With layer norm one block has them all.
template <class Body>
FUSED_GRU_DEVICE void for_each_unit(int hidden, const Body& body) {
  const int stride = gridDim.y * blockDim.x;
  for (int unit = blockIdx.y * blockDim.x + threadIdx.x; unit < hidden; unit += stride) body(unit);
}

// Turns each thread's sums over its units into the means over all units.
template <class T, int kCount>
FUSED_GRU_DEVICE void to_means(T (&sums)[kCount], int hidden) {
  T* partials = shared_memory<T>();
  const int warps = blockDim.x / 32;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int lanes = 16; lanes > 0; lanes /= 2) sums[i] += shuffle_xor(sums[i], lanes);
    if (threadIdx.x % 32 == 0) partials[i * warps + threadIdx.x / 32] = sums[i];
  }
  sync_block();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    T sum = 0;
    for (int warp = 0; warp < warps; ++warp) sum += partials[i * warps + warp];
    sums[i] = sum / hidden;
  }
  sync_block();
}

template <class T>
Launch step_launch(const Layer<T>& layer) {
  const int threads = std::min(divide_up(layer.hidden, 32) * 32, kStepThreads);
  const int parts = layer.layer_norm ? 1 : std::min(divide_up(layer.hidden, threads), 1024);
  constexpr int kPartialBytes = 6 * (kStepThreads / 32) * sizeof(T);
  return {{layer.sequences.batch, parts, layer.directions}, threads, kPartialBytes};
}

// The rows of one step, on the host.
struct StepRows {
  int first, count;

  StepRows(const Sequences& sequences, const std::vector<int>& first_rows, int position,
           bool descending) {
    const int step = descending ? sequences.steps - 1 - position : position;
    first = first_rows.empty() ? step * sequences.batch : first_rows[step];
    count = first_rows.empty() ? sequences.batch : first_rows[step + 1] - first;
  }
};

template <class T>
std::vector<Matrix> recurrent_weights(Workspace& workspace, const Layer<T>& layer) {
  std::vector<Matrix> weights;
  for (int direction = 0; direction < layer.directions; ++direction) {
    const Extent extent{1, 3 * layer.hidden, layer.hidden};
    weights.push_back(workspace.operand(layer.weights[direction].weight_hh, extent));
  }
  return weights;
}

}  // namespace fused_gru::cuda
