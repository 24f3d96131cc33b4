// The small kernels around the time loops: copies, the layout of packed input, and sums.
#include <algorithm>

#include "access.h"

namespace fused_gru::cuda {
namespace {

constexpr int kThreads = 256;

struct Copy {
  Tensor source, target, lengths;
  int outer, inner, columns;
  int lanes;  // threads that share a row: a power of two
};

template <class T>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Copy copy) {
  const int thread = threadIdx.x, row = blockIdx.x * (kThreads / copy.lanes) + thread / copy.lanes;
  const int i = row / copy.inner, j = row % copy.inner;
  if (i >= copy.outer) return;
  const bool valid = i < length_of(copy.lengths, j, copy.outer);
  for (int k = thread % copy.lanes; k < copy.columns; k += copy.lanes) {
    store(copy.target, i, j, k, valid ? load<T>(copy.source, i, j, k) : T(0));
  }
}

// Steps in a row with the same number of live sequences. They travel as a kernel's argument, which
// needs no pinned memory and no wait, and which a graph captures by value.
struct Runs {
  struct Run {
    int begin, end, first_row, alive, alive_after;
  };
  static constexpr int kCapacity = 192;  // arguments may take 4 KB

  Run runs[kCapacity];
  int* first_rows;
  int64_t* lengths;
};

__global__ void __launch_bounds__(kThreads) packing_kernel(const __grid_constant__ Runs all) {
  const Runs::Run& run = all.runs[blockIdx.x];
  for (int step = run.begin + threadIdx.x; step < run.end; step += kThreads) {
    all.first_rows[step] = run.first_row + (step - run.begin) * run.alive;
  }
  for (int i = run.alive_after + threadIdx.x; i < run.alive; i += kThreads)
    all.lengths[i] = run.end;
}

template <class T>
struct Totals {
  const T* totals;
  int batch, hidden, gates, width;
  Weights grads[2];
};

// A block adds up 32 columns, in a fixed order.
template <class T>
__global__ void __launch_bounds__(kThreads) totals_kernel(const __grid_constant__ Totals<T> all) {
  constexpr int kWarps = kThreads / 32;
  const int thread = threadIdx.x, column = blockIdx.x * 32 + thread % 32, direction = blockIdx.y;
  T* partials = shared_memory<T>();
  T sum = 0;
  if (column < all.width) {
    const T* first = all.totals + int64_t{direction} * all.batch * all.width + column;
#pragma unroll 8
    for (int i = thread / 32; i < all.batch; i += kWarps) sum += first[int64_t{i} * all.width];
  }
  partials[thread] = sum;
  sync_block();
  if (thread >= 32 || column >= all.width) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += partials[warp * 32 + thread];
  const Weights& grads = all.grads[direction];
  const int part = column / all.hidden;
  if (part < all.gates) store(grads.bias_ih, 0, 0, column, sum);
  if (part < all.gates - 1) store(grads.bias_hh, 0, 0, column, sum);
  if (part == kRecurrentTotal) {
    store(grads.bias_hh, 0, 0, (all.gates - 1) * all.hidden + column % all.hidden, sum);
  }
  if (part >= kGainTotals) store(grads.gain_hh, 0, 0, column - kGainTotals * all.hidden, sum);
}

template <class T>
struct ScaleSum {
  const T* grads;
  int directions, rows, inner, hidden;
  Tensor result;
  bool shared;  // whether the units share one value
};

// A warp takes a row.
template <class T>
__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ ScaleSum<T> all) {
  const int lane = threadIdx.x % 32, row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (row >= all.rows) return;
  T total = 0;
  for (int unit = lane; unit < all.hidden; unit += 32) {
    T sum = 0;
    for (int64_t i = 0; i < all.directions; ++i)
      sum += all.grads[(i * all.rows + row) * all.hidden + unit];
    if (!all.shared) store(all.result, row / all.inner, row % all.inner, unit, sum);
    total += sum;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) total += shuffle_xor(total, lanes);
  if (all.shared && lane == 0) store(all.result, row / all.inner, row % all.inner, 0, total);
}

}  // namespace

void Workspace::copy(const Tensor& source, const Tensor& target, const Extent& extent,
                     const Tensor& lengths) const {
  if (!target) return;
  int lanes = 1;
  while (lanes < std::min<int64_t>(extent.columns, kThreads)) lanes *= 2;
  const int blocks = divide_up<int64_t>(extent.rows(), kThreads / lanes);
  const Copy copy{source,
                  target,
                  lengths,
                  static_cast<int>(extent.outer),
                  static_cast<int>(extent.inner),
                  static_cast<int>(extent.columns),
                  lanes};
  launch(queue, target.dtype == Dtype::float64 ? copy_kernel<double> : copy_kernel<float>,
         {{blocks, 1, 1}, kThreads}, copy);
}

void upload_packing(Workspace& workspace, const std::vector<int>& first_rows,
                    Sequences& sequences) {
  const int steps = sequences.steps;
  const auto alive = [&](int step) {
    return step < steps ? first_rows[step + 1] - first_rows[step] : 0;
  };
  Runs all{{}, workspace.allocate<int>(steps), workspace.allocate<int64_t>(sequences.batch)};
  for (int begin = 0, end = 0, count = 0; begin < steps; begin = end) {
    while (alive(end) == alive(begin)) ++end;
    all.runs[count++] = {begin, end, first_rows[begin], alive(begin), alive(end)};
    if (count == Runs::kCapacity || end == steps) {
      launch(workspace.queue, packing_kernel, {{count, 1, 1}, kThreads}, all);
      count = 0;
    }
  }
  sequences.first_rows = all.first_rows;
  sequences.lengths = {all.lengths, Dtype::int64, {0, 0, 1}};
}

template <class T>
void add_totals(const Queue& queue, const BackwardLayer<T>& layer, const Weights* grads) {
  Totals<T> all{layer.totals, layer.sequences.batch, layer.hidden,
                layer.gates,  layer.totals_width,    {}};
  std::copy_n(grads, layer.directions, all.grads);
  const auto wanted = [](const Weights& own) { return own.bias_ih || own.bias_hh || own.gain_hh; };
  if (std::none_of(grads, grads + layer.directions, wanted)) return;
  launch(queue, totals_kernel<T>,
         {{divide_up(all.width, 32), layer.directions, 1}, kThreads, kThreads * sizeof(T)}, all);
}

template <class T>
void sum_scale_gradient(const Queue& queue, const T* grads, int directions, const Extent& extent,
                        const Scale& result) {
  if (!grads) return;
  const int rows = extent.rows();
  const ScaleSum<T> all{grads,
                        directions,
                        rows,
                        static_cast<int>(extent.inner),
                        static_cast<int>(extent.columns),
                        result.values,
                        result.width == 1};
  launch(queue, scale_kernel<T>, {{divide_up(rows, kThreads / 32), 1, 1}, kThreads}, all);
}

template void sum_scale_gradient(const Queue&, const float*, int, const Extent&, const Scale&);
template void sum_scale_gradient(const Queue&, const double*, int, const Extent&, const Scale&);
template void add_totals(const Queue&, const BackwardLayer<float>&, const Weights*);
template void add_totals(const Queue&, const BackwardLayer<double>&, const Weights*);

}  // namespace fused_gru::cuda
