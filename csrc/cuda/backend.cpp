// The CUDA backend: runs a stack one layer after another, and the large products around each loop.
#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "core/zoneout.h"
#include "layer.h"

namespace fused_gru::cuda {
namespace {

// cuBLAS counts rows in 32 bits, and so do the kernels. Offsets have 64.
constexpr int64_t kMaxRows = 2'000'000'000;

Queue queue_for(const Stack& stack) {
  if (stack.rows > kMaxRows) throw std::invalid_argument("the input has too many rows for cuBLAS");
  return {stack.device, host::current_stream(stack.device), runtime::limits(stack.device)};
}

// What the layers of a pass share.
template <class T>
class Layers {
 public:
  Layers(const Stack& stack, const Tensor& saved, bool backward)
      : stack_(stack),
        queue_(queue_for(stack)),
        problem_(problem_of(stack, settings.allow_tf32, queue_.limits, backward)),
        plan_(plan_for(problem_, queue_.limits, settings.choices)),
        blas_(queue_),
        shared_(workspace()),
        saved_(static_cast<T*>(saved.data)),
        sequences_{problem_.steps, problem_.batch, problem_.batch,
                   nullptr,        stack.lengths,  stack.resets} {
    if (!stack.packed()) return;
    first_rows_.assign(stack.steps + 1, 0);
    std::partial_sum(stack.batch_sizes.begin(), stack.batch_sizes.end(), first_rows_.begin() + 1);
    sequences_.rows_per_origin = 1;
    upload_packing(shared_, first_rows_, sequences_);
  }

  Workspace workspace() const { return {queue_, problem_.precision}; }
  int64_t width() const { return stack_.directions * stack_.hidden; }

  Extent sequence(int64_t columns) const {
    if (stack_.packed()) return {1, stack_.rows, columns};
    return {stack_.steps, stack_.batch, columns};
  }

  // A sequence tensor as the time loops index it: see Sequences.
  Tensor by_origin(Tensor tensor) const {
    if (stack_.packed()) tensor.stride[0] = tensor.stride[1];
    return tensor;
  }

  // One layer's part of a tensor of shape (L*D, B, H).
  Tensor slabs(const Tensor& tensor, int64_t index) const {
    return tensor.from(index * stack_.directions, 0, 0);
  }

  Layer<T> at(int64_t index, Workspace& workspace) const {
    const Weights* weights = &stack_.weights[index * stack_.directions];
    const SavedLayout layout = stack_.saved_layout();
    Layer<T> layer{};
    layer.sequences = sequences_;
    layer.hidden = problem_.hidden, layer.directions = problem_.directions;
    layer.gates = stack_.gates(), layer.rows = stack_.rows;
    layer.reset_after = stack_.reset_after, layer.norm = stack_.norm;
    layer.variant = stack_.variant();
    layer.weights[0] = weights[0], layer.weights[1] = weights[stack_.directions - 1];
    for (int direction = 0; direction < layer.directions; ++direction) {
      const Extent extent{1, layer.gates * stack_.hidden, stack_.hidden};
      layer.recurrent[direction] = workspace.operand(weights[direction].weight_hh, extent);
    }
    layer.masks = slabs(stack_.masks, index);
    layer.update_scale = by_origin(stack_.update_scale.values);
    layer.state_scale = by_origin(stack_.state_scale.values);
    layer.zoneout_seeds = stack_.zoneout_seeds.from(0, 0, index * stack_.directions);
    layer.zoneout_threshold = zoneout::threshold(stack_.zoneout);
    layer.zoneout_factor = 1 - stack_.zoneout;
    if (!saved_) return layer;
    layer.saved = saved_ + layout.rows_offset(index);
    layer.saved_width = shared_.pitch_for(layout.row_width());
    layer.saved_steps = saved_ + layout.steps_offset(index);
    layer.saved_step_count = layout.steps, layer.saved_step_width = layout.step_width();
    return layer;
  }

  // Zeros of shape (D, rows, H), if the scale wants a gradient.
  T* scale_grads(const Scale& result) {
    if (!result) return nullptr;
    const Extent extent{stack_.directions, stack_.rows, stack_.hidden};
    const Matrix zeros = shared_.matrix(extent.rows(), stack_.hidden, shared_.sum_dtype());
    shared_.copy({}, extent.on(zeros), extent);
    return static_cast<T*>(zeros.data);
  }

  // In the operands' dtype, which may be narrower than the room that it has.
  Tensor saved_output(int64_t index) const {
    T* data = saved_ + stack_.saved_layout().output_offset(index);
    return sequence(width()).on({data, shared_.operand_dtype(), width()});
  }

  // Room for what leaves layer `index` for its neighbour. Layers take two tensors in turn.
  Tensor between(int64_t index) {
    Tensor& tensor = between_[index % 2];
    if (!tensor)
      tensor = sequence(width()).on(
          shared_.matrix(stack_.rows, shared_.pitch_for(width()), shared_.operand_dtype()));
    return tensor;
  }

  template <class Pass>
  void run_time_loop(Workspace& workspace, const Pass& layer) {
    // A share of a GPU, as under MPS, has fewer multiprocessors than it reports.
    for (Choices fewer = settings.choices; !try_plan(workspace, layer); ++loops_refused) {
      const int blocks = plan_.tiling.teams * plan_.tiling.slices * problem_.directions;
      fewer.processors = blocks / 2;
      plan_ = plan_for(problem_, queue_.limits, fewer);
    }
    ++loops_run[static_cast<int>(plan_.family)];
  }

 private:
  // False if the device refuses it.
  template <class Pass>
  bool try_plan(Workspace& workspace, const Pass& layer) const {
    if (plan_.family == Family::step) {
      run_steps(workspace, layer, first_rows_);
    } else if constexpr (std::is_same_v<T, float>) {
      if (plan_.family != Family::block) return run_tiles(workspace, layer, plan_.tiling);
      run_blocks(workspace, layer, plan_.width);
    }
    return true;
  }

  const Stack& stack_;
  const Queue queue_;
  const Problem problem_;
  Plan plan_;
  const BlasLoan blas_;
  Workspace shared_;
  T* const saved_;
  Sequences sequences_;
  std::vector<int> first_rows_;
  Tensor between_[2];
};

// An empty batch leaves batch norm's running statistics as they are.
void keep_statistics(const Workspace& workspace, const Forward& pass) {
  const Extent row{1, 1, pass.gates() * pass.hidden};
  for (size_t cell = 0; cell < pass.weights.size(); ++cell) {
    workspace.copy(pass.weights[cell].running_mean_hh, pass.statistics.from(cell, 0, 0), row);
    workspace.copy(pass.weights[cell].running_var_hh, pass.statistics.from(cell, 1, 0), row);
  }
}

template <class T>
void forward_as(const Forward& pass) {
  Layers<T> layers(pass, pass.saved, false);
  const int64_t gates = pass.gates() * pass.hidden;
  if (pass.rows == 0) return keep_statistics(layers.workspace(), pass);
  Tensor input = pass.input;
  for (int64_t i = 0; i < pass.layers; ++i) {
    Workspace workspace = layers.workspace();
    const bool top = i == pass.layers - 1, direct = workspace.suits_time_loop(pass.output, false);
    const Tensor output = top && direct        ? pass.output
                          : !top && pass.saved ? layers.saved_output(i)
                                               : layers.between(i);
    ForwardLayer<T> layer{layers.at(i, workspace),          static_cast<bool>(pass.saved),
                          layers.slabs(pass.h0, i),         layers.slabs(pass.h_n, i),
                          layers.slabs(pass.statistics, i), layers.by_origin(output)};
    if (!layer.training) {
      layer.saved_width = workspace.pitch_for(gates);
      layer.saved =
          workspace
              .matrix(pass.directions * pass.rows, layer.saved_width, workspace.operand_dtype())
              .data;
    }
    const int64_t inputs = pass.inputs_of(i);
    const Matrix source = workspace.operand(input, layers.sequence(inputs));
    const Matrix terms{layer.saved, workspace.operand_dtype(), layer.saved_width};
    for (int direction = 0; direction < pass.directions; ++direction) {
      const Matrix weight =
          workspace.operand(layer.weights[direction].weight_ih, {1, gates, inputs});
      workspace.multiply(source, weight.transpose(), terms.from(direction * pass.rows, 0),
                         pass.rows, gates, inputs);
    }
    layers.run_time_loop(workspace, layer);
    if (top && !direct) workspace.copy(output, pass.output, layers.sequence(layers.width()));
    input = output;
  }
}

// The products that turn a layer's factors into the gradients of its input and weights.
template <class T>
void multiply_factors(Workspace& workspace, const BackwardLayer<T>& layer, const Extent& extent,
                      const Tensor& input, const Tensor& padding, const Tensor& grad_input,
                      const Weights* grads) {
  const int64_t hidden = layer.hidden, gates = layer.gates * hidden, rows = layer.rows;
  const Extent weight_ih{1, gates, extent.columns};
  const auto factors = [&](int direction, int column) {
    return layer.factors.from(direction * rows, column * hidden);
  };
  workspace.produce(grad_input, extent, [&](const Matrix& result) {
    for (int direction = 0; direction < layer.directions; ++direction) {
      const Matrix weight = workspace.operand(layer.weights[direction].weight_ih, weight_ih);
      workspace.multiply(factors(direction, 0), weight, result, rows, extent.columns, gates,
                         direction > 0);
    }
  });
  std::optional<Matrix> source;
  for (int direction = 0; direction < layer.directions; ++direction) {
    workspace.produce(grads[direction].weight_ih, weight_ih, [&](const Matrix& result) {
      // Padding may hold NaN, which a zero factor would not cancel.
      if (!source) source = workspace.operand(input, extent, padding);
      workspace.multiply(factors(direction, 0).transpose(), *source, result, gates, extent.columns,
                         rows);
    });
    workspace.produce(grads[direction].weight_hh, {1, gates, hidden}, [&](const Matrix& result) {
      const auto gate_rows = [&](int first, int count, int operand) {
        workspace.multiply(factors(direction, kRecurrentFactors + first).transpose(),
                           factors(direction, operand), result.from(first * hidden, 0),
                           count * hidden, hidden, rows);
      };
      gate_rows(0, layer.gates - !layer.reset_after, kOperandFactor);
      if (!layer.reset_after) gate_rows(layer.gates - 1, 1, kResetOperandFactor);
    });
  }
}

template <class T>
void backward_as(const Backward& pass) {
  Layers<T> layers(pass, pass.saved, true);
  const int64_t hidden = pass.hidden, lowest = pass.lowest_layer();
  T* const update_scale_grads = layers.scale_grads(pass.grad_update_scale);
  T* const state_scale_grads = layers.scale_grads(pass.grad_state_scale);
  Tensor grad_output = pass.grad_output;
  for (int64_t i = pass.layers - 1; i >= lowest; --i) {
    Workspace workspace = layers.workspace();
    const Weights* grads = &pass.grad_weights[i * pass.directions];
    if (pass.rows == 0) {
      for (const Weights* own = grads; own != grads + pass.directions; ++own) {
        workspace.copy({}, own->weight_ih, {1, pass.gates() * hidden, pass.inputs_of(i)});
        workspace.copy({}, own->weight_hh, {1, pass.gates() * hidden, hidden});
        for (const Tensor& vector : {own->bias_ih, own->bias_hh, own->gain_hh}) {
          workspace.copy({}, vector, {1, 1, pass.gates() * hidden});
        }
      }
      continue;
    }
    if (grad_output && !workspace.suits_time_loop(grad_output, true)) {
      const Tensor staged = layers.between(i + 1);
      workspace.copy(grad_output, staged, layers.sequence(layers.width()));
      grad_output = staged;
    }
    const int64_t factors =
        (1 + (pass.reset_after ? kOperandFactor : kResetOperandFactor)) * hidden;
    const int totals = (kGainTotals + pass.gates() * (pass.norm != Norm::none)) * hidden;
    const BackwardLayer<T> layer{
        layers.at(i, workspace),
        layers.by_origin(grad_output),
        layers.slabs(pass.grad_h_n, i),
        layers.slabs(pass.grad_h0, i),
        workspace.matrix(pass.directions * pass.rows, factors, workspace.operand_dtype()),
        workspace.allocate<T>(pass.directions * pass.batch * totals),
        totals,
        update_scale_grads,
        state_scale_grads};
    layers.run_time_loop(workspace, layer);
    add_totals(workspace.queue, layer, grads);
    const Tensor grad_input = i == lowest ? pass.grad_input : layers.between(i);
    multiply_factors(workspace, layer, layers.sequence(pass.inputs_of(i)),
                     i == 0 ? pass.input : layers.saved_output(i - 1),
                     i == 0 ? pass.lengths : Tensor{}, grad_input, grads);
    grad_output = grad_input;
  }
  const Queue queue = layers.workspace().queue;
  const Extent extent = layers.sequence(hidden);
  sum_scale_gradient(queue, update_scale_grads, pass.directions, extent, pass.grad_update_scale);
  sum_scale_gradient(queue, state_scale_grads, pass.directions, extent, pass.grad_state_scale);
}

bool is_double(const Stack& stack) { return stack.compute_dtype() == Dtype::float64; }

void forward(const Forward& pass) {
  is_double(pass) ? forward_as<double>(pass) : forward_as<float>(pass);
}

void backward(const Backward& pass) {
  is_double(pass) ? backward_as<double>(pass) : backward_as<float>(pass);
}

std::string explain(const Forward& stack, bool training) {
  const Limits limits = queue_for(stack).limits;
  const auto describe = [&](bool backward) {
    const Problem problem = problem_of(stack, settings.allow_tf32, limits, backward);
    return plan_for(problem, limits, settings.choices).describe(problem);
  };
  const Precision precision = problem_of(stack, settings.allow_tf32, limits, false).precision;
  return "compute_" + std::to_string(limits.architecture) + " " +
         kPrecisionNames[static_cast<int>(precision)] + " kernels; forward: " + describe(false) +
         (training ? "; backward: " + describe(true) : "");
}

}  // namespace

const Backend& backend() {
  static const Backend kernels{runtime::kDeviceType, forward, backward, explain};
  return kernels;
}

}  // namespace fused_gru::cuda
