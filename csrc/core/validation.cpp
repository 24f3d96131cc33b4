#include "core/validation.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace fused_gru {
namespace {

// Expanded tensors can claim any size. These bounds keep sums and products of sizes in 64 bits.
constexpr int64_t kMaxWidth = int64_t{1} << 24, kMaxValues = int64_t{1} << 50;

std::string text_of(const int64_t* sizes, int rank) {
  std::string joined;
  for (int i = 0; i < rank; ++i) joined += (i ? ", " : "") + std::to_string(sizes[i]);
  return "(" + joined + ")";
}

int64_t integer_at(const Tensor& vector, int64_t index) {
  int64_t value;
  std::memcpy(&value, vector.at(0, 0, index), sizeof value);
  return value;
}

// Checks tensors against the sizes of a stack. An absent one stays absent.
struct Checker {
  const Stack& stack;
  const Dimensions& dimensions;
  bool mixed_dtypes;

  Tensor exact(const Argument& given, const char* name, const Shape& shape, Dtype dtype) const {
    if (!given) return {};
    if (given.rank != shape.rank || !std::equal(shape.size, shape.size + shape.rank, given.shape)) {
      throw Refusal(std::string(name) + " must have shape " + text_of(shape.size, shape.rank) +
                    ", not " + text_of(given.shape, given.rank));
    }
    if (given.device.type != stack.device.type || given.device.index != stack.device.index) {
      throw Refusal(std::string(name) + " is not on the input's device");
    }
    if (given.tensor.dtype != dtype) throw Refusal(std::string(name) + " has the wrong dtype");
    return given.tensor;
  }

  Tensor floating(const Argument& given, const char* name, const Shape& shape) const {
    const Dtype own = given.tensor.dtype, input = stack.input.dtype;
    const bool narrow = is_floating(own) && own != Dtype::float64 && input != Dtype::float64;
    return exact(given, name, shape, mixed_dtypes && narrow ? own : input);
  }

  Tensor sequence(const Argument& given, const char* name, int64_t width) const {
    return time_major(floating(given, name, dimensions.leading.with(width)), 0);
  }

  Scale scale(const Argument& given, const char* name) const {
    const bool shared = given.rank > 0 && given.shape[given.rank - 1] == 1;
    Scale found{sequence(given, name, shared ? 1 : stack.hidden), shared ? 1 : stack.hidden};
    if (shared) found.values.stride[2] = 0;
    return found;
  }

  Tensor state(const Argument& given, const char* name) const {
    Tensor tensor = floating(given, name, dimensions.state);
    if (!dimensions.has_batch) std::swap(tensor.stride[0], tensor.stride[1]);
    return tensor;
  }

  Tensor saved(const Argument& given) const {
    const Shape shape = Shape{}.with(stack.saved_layout().size());
    const Tensor tensor = exact(given, "saved", shape, stack.compute_dtype());
    const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
    if (tensor && !(tensor.stride[2] == 1 && aligned)) {
      throw Refusal("saved must be contiguous and aligned");
    }
    return tensor;
  }

  // Puts the stride of the steps at index `first`, and that of the batch after it.
  Tensor time_major(Tensor tensor, int first) const {
    if (dimensions.batch_first || !dimensions.has_batch) {
      std::swap(tensor.stride[first], tensor.stride[first + 1]);
    }
    return tensor;
  }
};

size_t tensors_per_cell(const Call& call) {
  return 2 + 2 * call.bias + (call.norm != Norm::none) + 2 * (call.norm == Norm::batch);
}

// Groups a flat list of weights, or of their gradients, by cell.
std::vector<Weights> cells_of(const std::vector<Argument>& flat, const Call& call,
                              const Checker& check) {
  const Stack& stack = check.stack;
  std::vector<Weights> cells(stack.layers * stack.directions);
  if (flat.size() != cells.size() * tensors_per_cell(call)) {
    throw Refusal("the number of weights does not fit the layers and directions");
  }
  const Shape rows = Shape{}.with(stack.gates() * stack.hidden);
  const Argument* next = flat.data();
  const auto matrix = [&](const Argument& given, const char* name, int64_t columns) {
    const bool quantized =
        call.frozen && given.tensor.dtype == Dtype::int8 && stack.compute_dtype() == Dtype::float32;
    return quantized ? check.exact(given, name, rows.with(columns), Dtype::int8)
                     : check.floating(given, name, rows.with(columns));
  };
  for (size_t i = 0; i < cells.size(); ++i) {
    const int64_t inputs = stack.inputs_of(i / stack.directions);
    cells[i].weight_ih = matrix(*next++, "weight_ih", inputs);
    cells[i].weight_hh = matrix(*next++, "weight_hh", stack.hidden);
    if (call.bias) {
      cells[i].bias_ih = check.floating(*next++, "bias_ih", rows);
      cells[i].bias_hh = check.floating(*next++, "bias_hh", rows);
    }
    if (call.norm != Norm::none) cells[i].gain_hh = check.floating(*next++, "gain_hh", rows);
    if (call.norm == Norm::batch) {
      cells[i].running_mean_hh = check.floating(*next++, "running_mean_hh", rows);
      cells[i].running_var_hh = check.floating(*next++, "running_var_hh", rows);
    }
  }
  return cells;
}

// A zero ends the steps, as in torch.
std::vector<int64_t> read_batch_sizes(const Argument& given, int64_t rows) {
  if (given.device.type != DeviceType::cpu || given.tensor.dtype != Dtype::int64 ||
      given.rank != 1) {
    throw Refusal("batch_sizes must be a 1-D int64 CPU tensor");
  }
  std::vector<int64_t> sizes;
  for (int64_t step = 0, most = rows; most > 0 && step < given.shape[0]; ++step) {
    const int64_t alive = integer_at(given.tensor, step);
    if (alive < 0 || alive > std::min(most, rows)) {
      throw Refusal("batch_sizes must never rise, or exceed the rows of the input");
    }
    if (alive > 0) sizes.push_back(alive);
    most = alive, rows -= alive;
  }
  if (rows != 0) throw Refusal("batch_sizes must add up to the rows of the input");
  return sizes;
}

// Sets the steps, batch and rows from the input.
Dimensions read_leading(const Call& call, Stack& stack) {
  const Argument& input = call.input;
  Dimensions found{};
  found.has_steps = !call.cell && !call.batch_sizes;
  const int batch_rank = input.rank - 1 - found.has_steps;
  if (batch_rank < int{bool(call.batch_sizes)} || batch_rank > 1) {
    throw Refusal("input has the wrong number of dimensions");
  }
  found.has_batch = batch_rank == 1;
  found.batch_first = call.batch_first && input.rank == 3;
  for (int i = 0; i < input.rank - 1; ++i) found.leading = found.leading.with(input.shape[i]);

  stack.steps = found.has_steps ? input.shape[found.batch_first] : 1;
  stack.batch = found.has_batch ? input.shape[found.has_steps && !found.batch_first] : 1;
  if (__builtin_mul_overflow(stack.steps, stack.batch, &stack.rows)) {
    throw Refusal("the problem is too large");
  }
  if (call.batch_sizes) {
    stack.batch_sizes = read_batch_sizes(call.batch_sizes, stack.rows);
    stack.steps = stack.batch_sizes.size();
    if (stack.packed()) stack.batch = stack.batch_sizes[0];
  }
  if (stack.steps == 0) throw Refusal("input has no steps");
  stack.saved_steps = call.batch_sizes ? call.batch_sizes.shape[0] : stack.steps;
  return found;
}

bool has_states_only(const Stack& stack, const Argument& saved) {
  SavedLayout layout = stack.saved_layout();
  layout.states_only = true;
  return stack.can_save_states_only() && saved.rank == 1 && saved.shape[0] == layout.size();
}

// Sets the inputs, hidden units, layers and directions.
void read_widths(const Call& call, Stack& stack) {
  stack.directions = call.bidirectional ? 2 : 1;
  stack.layers = call.weights.size() / tensors_per_cell(call) / stack.directions;
  if (stack.layers == 0) throw Refusal("there are too few weights for one layer");
  if (call.cell && (stack.layers * stack.directions > 1 || call.batch_sizes)) {
    throw Refusal("a cell's step takes one set of weights, and no packed sequence");
  }
  const Argument& weight_hh = call.weights[1];
  stack.inputs = call.input.shape[call.input.rank - 1];
  stack.hidden = weight_hh.rank == 2 ? weight_hh.shape[1] : 0;
  if (stack.inputs == 0 || stack.hidden == 0) throw Refusal("there are no inputs or no units");
  const int64_t widest = std::max(stack.inputs, stack.hidden);
  if (widest > kMaxWidth ||
      std::max(stack.rows, stack.saved_steps) > kMaxValues / widest / stack.layers) {
    throw Refusal("the problem is too large");
  }
}

void read_lengths_and_resets(const Call& call, const Checker& check, Stack& stack) {
  if (!check.dimensions.has_steps && (call.lengths || call.resets)) {
    throw Refusal("lengths and resets need an input with a dimension for the steps");
  }
  stack.lengths = check.exact(call.lengths, "lengths", Shape{}.with(stack.batch), Dtype::int64);
  stack.resets = check.time_major(
      check.exact(call.resets, "resets", check.dimensions.leading, Dtype::boolean), 1);
  if (!stack.lengths || stack.device.type != DeviceType::cpu) return;
  for (int64_t i = 0; i < stack.batch; ++i) {
    const int64_t length = integer_at(stack.lengths, i);
    if (length < 0 || length > stack.steps) {
      throw Refusal("lengths must lie between 0 and the number of steps");
    }
  }
}

// What both passes share.
Dimensions validate_stack(const Call& call, DeviceType device_type, Stack& stack) {
  if (!call.input || !is_floating(call.input.tensor.dtype)) {
    throw Refusal("input must be a tensor of a floating dtype");
  }
  if (call.input.device.type != device_type) throw Refusal("input is on another kind of device");
  static_cast<Options&>(stack) = call;
  stack.device = call.input.device;
  Dimensions dimensions = read_leading(call, stack);
  read_widths(call, stack);
  const int64_t cells = stack.layers * stack.directions;
  if (!call.cell) dimensions.state = dimensions.state.with(cells);
  if (dimensions.has_batch) dimensions.state = dimensions.state.with(stack.batch);
  dimensions.state = dimensions.state.with(stack.hidden);
  dimensions.has_h_n = !call.cell;
  dimensions.dtype = (call.hx ? call.hx : call.input).tensor.dtype;

  const Checker check{stack, dimensions, call.mixed_dtypes};
  stack.input = check.time_major(call.input.tensor, 0);
  if (std::any_of(call.weights.begin(), call.weights.end(), std::logical_not<>())) {
    throw Refusal("a weight is absent");
  }
  stack.weights = cells_of(call.weights, call, check);
  read_lengths_and_resets(call, check, stack);
  stack.masks = check.state(call.masks, "masks");
  stack.update_scale = check.scale(call.update_scale, "update_scale");
  stack.state_scale = check.scale(call.state_scale, "state_scale");
  if (!(call.zoneout >= 0 && call.zoneout <= 1)) throw Refusal("zoneout is not a probability");
  stack.zoneout_seeds =
      check.exact(call.zoneout_seeds, "zoneout_seeds", Shape{}.with(cells), Dtype::int64);
  return dimensions;
}

}  // namespace

Argument dense(const Shape& shape, Dtype dtype, Device device, bool transposed) {
  Argument argument{shape.rank, {shape.size[0], shape.size[1], shape.size[2]}, device, {}};
  argument.tensor.dtype = dtype;
  int64_t span = 1;
  for (int i = shape.rank - 1; i >= 0; --i) {
    const int axis = transposed && i < 2 ? 1 - i : i;
    argument.tensor.stride[3 - shape.rank + axis] = span;
    span *= std::max<int64_t>(shape.size[axis], 1);
  }
  return argument;
}

Dimensions validate(const Call& call, DeviceType device_type, Forward& pass) {
  const Dimensions dimensions = validate_stack(call, device_type, pass);
  pass.h0 = Checker{pass, dimensions, call.mixed_dtypes}.state(call.hx, "hx");
  return dimensions;
}

Results dense_results(const Forward& pass, const Dimensions& dimensions, bool save) {
  Results results;
  // With batch_first too, the output is time-major in memory, as nn.GRU's is.
  results.output = dense(dimensions.leading.with(pass.directions * pass.hidden), dimensions.dtype,
                         pass.device, dimensions.batch_first);
  if (dimensions.has_h_n) results.h_n = dense(dimensions.state, dimensions.dtype, pass.device);
  if (pass.norm == Norm::batch) {
    results.statistics = dense(statistics_shape(pass), pass.compute_dtype(), pass.device);
  }
  if (save) {
    results.saved =
        dense(Shape{}.with(pass.saved_layout().size()), pass.compute_dtype(), pass.device);
  }
  return results;
}

void attach(const Results& results, const Dimensions& dimensions, Forward& pass) {
  if (!results.output) throw Refusal("output is absent");
  const Checker check{pass, dimensions, true};
  pass.output = check.sequence(results.output, "output", pass.directions * pass.hidden);
  pass.h_n = check.state(results.h_n, "h_n");
  pass.statistics = check.floating(results.statistics, "statistics", statistics_shape(pass));
  pass.states_only = has_states_only(pass, results.saved);
  pass.saved = check.saved(results.saved);
}

void validate(const Call& call, const Argument& saved, const Gradients& gradients,
              DeviceType device_type, Backward& pass) {
  const Dimensions dimensions = validate_stack(call, device_type, pass);
  const Checker check{pass, dimensions, true};
  if (!saved) throw Refusal("saved is absent");
  pass.states_only = has_states_only(pass, saved);
  pass.saved = check.saved(saved);
  pass.grad_output = check.sequence(gradients.output, "grad_output", pass.directions * pass.hidden);
  pass.grad_h_n = check.state(gradients.h_n, "grad_h_n");
  pass.grad_input = check.sequence(gradients.input, "grad_input", pass.inputs);
  pass.grad_h0 = check.state(gradients.hx, "grad_hx");
  const auto of_scale = [&](const Argument& given, const char* name, const Scale& scale) {
    if (given && !scale && pass.rows > 0) throw Refusal(std::string(name) + " has no scale");
    return Scale{check.sequence(given, name, scale.width), scale.width};
  };
  pass.grad_update_scale = of_scale(gradients.update_scale, "grad_update_scale", pass.update_scale);
  pass.grad_state_scale = of_scale(gradients.state_scale, "grad_state_scale", pass.state_scale);
  pass.grad_weights = cells_of(gradients.weights, call, check);
}

}  // namespace fused_gru
