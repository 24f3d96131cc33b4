// Batch norm in training, for the step family. A block takes 32 columns of one direction, and its
// warps share out the sequences. With a norm, nothing is stored in 16 bits.
#include "step.h"

namespace fused_gru::cuda {
namespace {

constexpr int kWarps = kStepThreads / 32;

// One thread's column, and its share of the sequences that are alive at the step.
template <class T>
struct Column {
  const Layer<T>& layer;
  int direction, step, index;
  bool exists;

  // Calls body(track).
  template <class Body>
  FUSED_GRU_DEVICE void for_each_track(const Body& body) const {
    for (int i = threadIdx.x / 32; exists && i < layer.sequences.batch; i += kWarps) {
      const Track track = track_of(layer.sequences, i, direction);
      if (step < track.length) body(track);
    }
  }

  // The sum of term(track) over all live sequences, in a fixed order.
  template <class Term>
  FUSED_GRU_DEVICE T sum(const Term& term) const {
    T* partials = shared_memory<T>();
    T total = 0;
    for_each_track([&](const Track& track) { total += term(track); });
    partials[threadIdx.x] = total;
    sync_block();
    total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += partials[warp * 32 + threadIdx.x % 32];
    sync_block();
    return total;
  }

  FUSED_GRU_DEVICE T* saved_variance() const {
    const int64_t row = int64_t{direction} * layer.saved_step_count + step;
    return layer.saved_steps + row * layer.saved_step_width + index;
  }
  FUSED_GRU_DEVICE T* saved_normalised(const Track& track) const {
    const int origin = origin_of(layer.sequences, step);
    return track.saved<T>(layer, origin) + kSavedNormalised * layer.hidden + index;
  }
  FUSED_GRU_DEVICE T parameter(const Tensor& vector) const {
    return exists ? load<T>(vector, 0, 0, index) : T(1);
  }
};

template <class T>
FUSED_GRU_DEVICE Column<T> own_column(const Layer<T>& layer, const GateRange& gates, int position,
                                      bool backward) {
  const int direction = blockIdx.z;
  const int index = gates.first * layer.hidden + blockIdx.x * 32 + threadIdx.x % 32;
  const int step = step_at(position, layer.sequences.steps, direction != backward);
  return {layer, direction, step, index, index < gates.end * layer.hidden};
}

template <class Pass, class T>
struct Job {
  Pass layer;
  T* values;
  double* sums;
  int position;
  GateRange gates;
};

template <class T>
__global__ void __launch_bounds__(kStepThreads)
    batch_norm_forward(const __grid_constant__ Job<ForwardLayer<T>, T> job) {
  const ForwardLayer<T>& layer = job.layer;
  const Column<T> column = own_column(layer, job.gates, job.position, false);
  const Weights& weights = layer.weights[column.direction];
  const int width = layer.gates * layer.hidden;
  const auto value = [&](const Track& track) -> T& {
    return track.own(layer, job.values, width)[column.index];
  };

  const T running[] = {column.parameter(weights.running_mean_hh),
                       column.parameter(weights.running_var_hh)};
  const T count = column.sum([](const Track&) { return T(1); });
  const T divisor = count > 0 ? count : T(1);
  // The second sum removes the rounding error of the first, so equal sequences have no variance.
  T mean = column.sum(value) / divisor;
  mean += column.sum([&](const Track& track) { return value(track) - mean; }) / divisor;
  const T variance = column.sum([&](const Track& track) {
    return (value(track) - mean) * (value(track) - mean);
  }) / divisor;
  const bool measured = count >= 2;
  const norm::BatchStep<T> step{measured, measured ? variance : running[1]};

  const T centre = measured ? mean : running[0], scale = step.scale();
  const T gain = column.parameter(weights.gain_hh);
  column.for_each_track([&](const Track& track) {
    const T normalised = (value(track) - centre) * scale;
    if (layer.training) *column.saved_normalised(track) = normalised;
    value(track) = normalised * gain;
  });

  if (threadIdx.x >= 32 || !column.exists) return;
  if (layer.training) *column.saved_variance() = step.variance;
  double* sums = job.sums + (int64_t{column.direction} * width + column.index) * kBatchNormSums;
  const double terms[] = {mean, step.floored(), 1};
  for (int i = 0; i < kBatchNormSums; ++i) {
    sums[i] = (job.position > 0 ? sums[i] : 0) + (measured ? terms[i] : 0);
  }
  for (int i = 0; i < 2 && job.position == layer.sequences.steps - 1; ++i) {
    const T next = norm::next_running(running[i], sums[i], sums[2]);
    store(layer.statistics, column.direction, i, column.index, next);
  }
}

template <class T>
__global__ void __launch_bounds__(kStepThreads)
    batch_norm_backward(const __grid_constant__ Job<BackwardLayer<T>, T> job) {
  const BackwardLayer<T>& layer = job.layer;
  const Column<T> column = own_column(layer, job.gates, job.position, true);
  const auto grad = [&](const Track& track) {
    return track.own(layer, job.values, layer.gates * layer.hidden)[column.index];
  };
  const auto product = [&](const Track& track) {
    return grad(track) * *column.saved_normalised(track);
  };

  const T count = column.sum([](const Track&) { return T(1); });
  const T mean = column.sum(grad) / count, mean_product = column.sum(product) / count;
  if (!column.exists) return;
  const norm::BatchStep<T> step{count >= 2, *column.saved_variance()};
  const T scale = step.scale() * column.parameter(layer.weights[column.direction].gain_hh);
  const int origin = origin_of(layer.sequences, column.step);
  column.for_each_track([&](const Track& track) {
    T* totals = track.own(layer, layer.totals, layer.totals_width);
    totals[kGainTotals * layer.hidden + column.index] += product(track);
    const T found = norm::backward(grad(track), *column.saved_normalised(track),
                                   step.mean_grad(mean), step.mean_product(mean_product), scale);
    track.factors<T>(layer, origin)[kRecurrentFactors * layer.hidden + column.index] = found;
  });
}

template <class T>
Launch launch_for(const Layer<T>& layer, const GateRange& gates) {
  const int blocks = divide_up((gates.end - gates.first) * layer.hidden, 32);
  return {{blocks, 1, layer.directions}, kStepThreads, kStepThreads * sizeof(T)};
}

}  // namespace

template <class T>
void run_batch_norm(const Queue& queue, const ForwardLayer<T>& layer, int position, GateRange gates,
                    T* products, double* sums) {
  launch(queue, batch_norm_forward<T>, launch_for(layer, gates),
         Job<ForwardLayer<T>, T>{layer, products, sums, position, gates});
}

template <class T>
void run_batch_norm(const Queue& queue, const BackwardLayer<T>& layer, int position,
                    GateRange gates, T* terms) {
  launch(queue, batch_norm_backward<T>, launch_for(layer, gates),
         Job<BackwardLayer<T>, T>{layer, terms, nullptr, position, gates});
}

template void run_batch_norm(const Queue&, const ForwardLayer<float>&, int, GateRange, float*,
                             double*);
template void run_batch_norm(const Queue&, const ForwardLayer<double>&, int, GateRange, double*,
                             double*);
template void run_batch_norm(const Queue&, const BackwardLayer<float>&, int, GateRange, float*);
template void run_batch_norm(const Queue&, const BackwardLayer<double>&, int, GateRange, double*);

}  // namespace fused_gru::cuda
