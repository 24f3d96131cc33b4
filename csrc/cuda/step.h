// The step family takes any shape, dtype and option. Each phase of a step is a cuBLAS product for
// each direction and one kernel for both. A block works on one sequence in one direction.
#pragma once

#include <algorithm>

#include "core/zoneout.h"
#include "unit.h"

namespace fused_gru::cuda {

// With the reset before, a step has two phases: r, and then z and n. `boundary` takes no step:
// it reads h0 before the first one forward, and writes its gradient after the last one backward.
enum class Phase { whole, gates, candidate, boundary };

constexpr int kStepThreads = 256;

// Gates [first, end), counted as their columns are.
struct GateRange {
  int first, end;
};

// Zoneout's factor of the update scale: 0 or 1 in training.
template <class T>
FUSED_GRU_DEVICE T zoneout_factor(const Layer<T>& layer, const Track& track, int step, int unit) {
  const Tensor& seeds = layer.zoneout_seeds;
  if (!seeds.data) return layer.zoneout_factor;
  const uint64_t seed = static_cast<const uint64_t*>(seeds.data)[track.direction * seeds.stride[2]];
  const int drawn = zoneout::draw<uint32_t>(zoneout::row_key(seed, step, track.sequence), unit);
  return drawn >= layer.zoneout_threshold;
}

// At a step where the sequence is alive.
template <class T>
FUSED_GRU_DEVICE UnitOptions<T> options_at(const Layer<T>& layer, const Track& track, int step,
                                           int unit) {
  const int origin = origin_of(layer.sequences, step);
  const T update = load<T>(layer.update_scale, origin, track.sequence, unit, 1);
  return {layer.variant, track.mask(layer, unit), update * zoneout_factor(layer, track, step, unit),
          load<T>(layer.state_scale, origin, track.sequence, unit, 1)};
}

// step_batch_norm.cu. The first replaces the products (D, B, 3H) of some gates by N of them, and
// adds their statistics to `sums`. The second turns the gradients of those into factors.
constexpr int kBatchNormSums = 3;  // for each direction and column: means, variances and steps
template <class T>
void run_batch_norm(const Queue& queue, const ForwardLayer<T>& layer, int position, GateRange gates,
                    T* products, double* sums);
template <class T>
void run_batch_norm(const Queue& queue, const BackwardLayer<T>& layer, int position,
                    GateRange gates, T* terms);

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
  const int parts =
      layer.norm == Norm::layer ? 1 : std::min(divide_up(layer.hidden, threads), 1024);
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

}  // namespace fused_gru::cuda
