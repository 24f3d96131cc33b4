// Turns Python arguments into the structs of arguments.h. All validation is here: a call that gets
// through names only memory that its tensors own. Any other raises ValueError and writes nothing.
#include "bindings.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "arguments.h"
#include "torch_abi.h"

namespace py = pybind11;

namespace fused_gru {
namespace {

using torch_abi::Shape;
using torch_abi::View;

[[noreturn]] void refuse(const std::string& problem) { throw std::invalid_argument(problem); }

std::string text(const int64_t* first, const int64_t* last) {
  std::string joined;
  for (; first != last; ++first) joined += (joined.empty() ? "" : ", ") + std::to_string(*first);
  return "(" + joined + ")";
}

// The fields of native.Form.
struct Form {
  bool bidirectional, batch_first, bias, reset_after, layer_norm;
  bool mixed;  // whether tensors may differ in dtype, as under autocast
  bool bfloat16_autocast;

  explicit Form(const py::tuple& fields) {
    if (fields.size() != 7) refuse("form must have 7 fields");
    size_t i = 0;
    for (bool* field : {&bidirectional, &batch_first, &bias, &reset_after, &layer_norm, &mixed,
                        &bfloat16_autocast}) {
      *field = py::bool_(py::object(fields[i++]));
    }
  }

  size_t tensors_per_cell() const { return 2 + 2 * bias + layer_norm; }
};

// Fills in a Stack, and then checks a pass's other tensors against it.
class Reader {
 public:
  Reader(Stack& stack, const py::tuple& form, py::handle input, const py::tuple& weights,
         py::handle batch_sizes, py::handle lengths, py::handle resets, py::handle masks)
      : stack_(stack), form_(form) {
    stack.directions = form_.bidirectional ? 2 : 1;
    stack.reset_after = form_.reset_after;
    stack.layer_norm = form_.layer_norm;
    stack.bfloat16_autocast = form_.bfloat16_autocast;
    read_input(input, batch_sizes);
    read_weights(weights);
    if ((stack.packed() || one_step_) && !(lengths.is_none() && resets.is_none())) {
      refuse("lengths and resets need a 3-D input");
    }
    if (one_step_ && stack.weights.size() != 1) refuse("a 2-D input needs exactly one cell");
    stack.lengths = exact(lengths, "lengths", {stack.batch}, Dtype::int64);
    stack.resets = exact(resets, "resets", {leading_[0], leading_[1]}, Dtype::boolean);
    if (swapped_) std::swap(stack.resets.stride[1], stack.resets.stride[2]);
    stack.masks = state(masks, "masks");
  }

  // Each of these gives an absent tensor for None.
  Tensor sequence(py::handle object, const char* name, int64_t width) const {
    if (stack_.packed() || one_step_) return floating(object, name, {stack_.rows, width});
    Tensor tensor = floating(object, name, {leading_[0], leading_[1], width});
    if (swapped_) std::swap(tensor.stride[0], tensor.stride[1]);
    return tensor;
  }

  Tensor state(py::handle object, const char* name) const {
    if (one_step_) return floating(object, name, {stack_.batch, stack_.hidden});
    return floating(object, name, {stack_.layers * stack_.directions, stack_.batch, stack_.hidden});
  }

  Tensor saved(py::handle object) const {
    const int64_t width = saved_width();
    const Tensor tensor = exact(object, "saved", {stack_.rows, width}, stack_.compute_dtype());
    const bool contiguous = tensor.stride[2] == 1 && (stack_.rows < 2 || tensor.stride[1] == width);
    const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
    if (tensor && !(contiguous && aligned)) refuse("saved must be contiguous and aligned");
    return tensor;
  }

  // New results, on the device of `like`. ops.py has the same shapes for fake tensors.
  py::object new_output(py::handle like) const {
    const int64_t width = stack_.directions * stack_.hidden;
    if (stack_.packed() || one_step_) return torch_abi::new_empty(like, {stack_.rows, width});
    if (!swapped_) return torch_abi::new_empty(like, {stack_.steps, stack_.batch, width});
    // Time-major in memory even with batch_first, as nn.GRU's is.
    return torch_abi::new_empty_strided(like, {stack_.batch, stack_.steps, width},
                                        {width, stack_.batch * width, 1});
  }

  py::object new_state(py::handle like) const {
    if (one_step_) return py::none();
    return torch_abi::new_empty(like,
                                {stack_.layers * stack_.directions, stack_.batch, stack_.hidden});
  }

  py::object new_saved(py::handle like) const {
    return torch_abi::new_empty(like, {stack_.rows, saved_width()}, stack_.compute_dtype());
  }

  std::vector<Weights> cells(const py::tuple& flat) const {
    std::vector<Weights> cells(stack_.layers * stack_.directions);
    if (flat.size() != cells.size() * form_.tensors_per_cell()) {
      refuse("the number of weights does not fit the layers and directions");
    }
    const int64_t hidden = stack_.hidden, gates = 3 * hidden;
    Py_ssize_t position = 0;
    const auto next = [&](const char* name, Shape shape) {
      return floating(PyTuple_GET_ITEM(flat.ptr(), position++), name, shape);
    };
    for (size_t i = 0; i < cells.size(); ++i) {
      const bool first = static_cast<int64_t>(i) < stack_.directions;
      const int64_t inputs = first ? stack_.inputs : stack_.directions * hidden;
      cells[i].weight_ih = next("weight_ih", {gates, inputs});
      cells[i].weight_hh = next("weight_hh", {gates, hidden});
      if (form_.bias) {
        cells[i].bias_ih = next("bias_ih", {gates});
        cells[i].bias_hh = next("bias_hh", {gates});
      }
      if (form_.layer_norm) cells[i].gain_hh = next("gain_hh", {gates});
    }
    return cells;
  }

 private:
  // Expanded tensors can claim any size. These bounds keep sums and products of sizes in 64 bits.
  static constexpr int64_t kMaxWidth = int64_t{1} << 24, kMaxValues = int64_t{1} << 50;

  static bool is_floating(Dtype dtype) { return dtype != Dtype::int64 && dtype != Dtype::boolean; }

  int64_t saved_width() const {
    return saved_per_row(stack_.hidden, stack_.layers, stack_.directions, stack_.layer_norm);
  }

  void read_input(py::handle input, py::handle batch_sizes) {
    const View view = torch_abi::view(input, "input");
    if (view.device.type != backend::device_type()) refuse("input is on another kind of device");
    if (!is_floating(view.tensor.dtype)) refuse("input must have a floating dtype");
    if (view.rank < 2) refuse("input must have 2 or 3 dimensions");
    stack_.device = view.device;
    stack_.input = view.tensor;
    stack_.inputs = view.shape[view.rank - 1];
    std::copy_n(view.shape, 2, leading_);
    if (!batch_sizes.is_none()) {
      if (view.rank != 2) refuse("packed input must have 2 dimensions");
      stack_.rows = view.shape[0];
      read_batch_sizes(batch_sizes);
    } else if (view.rank == 2) {
      one_step_ = true;
      stack_.steps = 1;
      stack_.rows = stack_.batch = view.shape[0];
    } else {
      swapped_ = form_.batch_first;
      if (swapped_) std::swap(stack_.input.stride[0], stack_.input.stride[1]);
      stack_.steps = view.shape[swapped_];
      stack_.batch = view.shape[!swapped_];
      if (__builtin_mul_overflow(stack_.steps, stack_.batch, &stack_.rows)) {
        refuse("input is too large");
      }
    }
    if (stack_.steps == 0 || stack_.inputs == 0) refuse("input has no steps or no features");
  }

  void read_batch_sizes(py::handle object) {
    const View view = torch_abi::view(object, "batch_sizes");
    if (view.device.type != DeviceType::cpu || view.tensor.dtype != Dtype::int64 ||
        view.rank != 1 || view.shape[0] == 0) {
      refuse("batch_sizes must be a 1-D int64 CPU tensor that is not empty");
    }
    int64_t left = stack_.rows, previous = left;
    for (int64_t step = 0; step < view.shape[0]; ++step) {
      int64_t alive;
      std::memcpy(&alive, view.tensor.at(0, 0, step), sizeof alive);
      if (alive < 1 || alive > std::min(previous, left)) {
        refuse("batch_sizes must be positive, never rise, and add up to the rows of the input");
      }
      stack_.batch_sizes.push_back(previous = alive);
      left -= alive;
    }
    if (left != 0) refuse("batch_sizes must add up to the rows of the input");
    stack_.steps = view.shape[0];
    stack_.batch = stack_.batch_sizes[0];
  }

  void read_weights(const py::tuple& flat) {
    stack_.layers = flat.size() / form_.tensors_per_cell() / stack_.directions;
    if (stack_.layers == 0) refuse("there are too few weights for one layer");
    const View weight_hh = torch_abi::view(flat[1], "weight_hh");
    stack_.hidden = weight_hh.rank == 2 ? weight_hh.shape[1] : 0;
    if (stack_.hidden == 0) refuse("weight_hh must be a matrix that is not empty");
    const int64_t widest = std::max(stack_.inputs, stack_.hidden);
    if (widest > kMaxWidth || stack_.rows > kMaxValues / widest / stack_.layers) {
      refuse("the problem is too large");
    }
    stack_.weights = cells(flat);
    for (const Weights& cell : stack_.weights) {
      if (!cell.weight_ih || !cell.weight_hh || (form_.layer_norm && !cell.gain_hh)) {
        refuse("a weight is None");
      }
    }
  }

  Tensor shaped(py::handle object, const char* name, Shape shape) const {
    const View view = torch_abi::view(object, name);
    if (!std::equal(shape.begin(), shape.end(), view.shape, view.shape + view.rank)) {
      refuse(std::string(name) + " must have shape " + text(shape.begin(), shape.end()) + ", not " +
             text(view.shape, view.shape + view.rank));
    }
    if (view.device.type != stack_.device.type || view.device.index != stack_.device.index) {
      refuse(std::string(name) + " is not on the input's device");
    }
    return view.tensor;
  }

  Tensor exact(py::handle object, const char* name, Shape shape, Dtype dtype) const {
    if (object.is_none()) return {};
    const Tensor tensor = shaped(object, name, shape);
    if (tensor.dtype != dtype) refuse(std::string(name) + " has the wrong dtype");
    return tensor;
  }

  Tensor floating(py::handle object, const char* name, Shape shape) const {
    if (!form_.mixed || stack_.input.dtype == Dtype::float64) {
      return exact(object, name, shape, stack_.input.dtype);
    }
    if (object.is_none()) return {};
    const Tensor tensor = shaped(object, name, shape);
    if (!is_floating(tensor.dtype) || tensor.dtype == Dtype::float64) {
      refuse(std::string(name) + " must be float32, float16 or bfloat16, like the input");
    }
    return tensor;
  }

  Stack& stack_;
  const Form form_;
  int64_t leading_[2];     // the input's first two sizes
  bool swapped_ = false;   // batch comes before steps
  bool one_step_ = false;  // a cell's call: nothing has a dimension for steps or layers
};

// Returns the output and h_n. If `output` is None it allocates both, in the dtype of h0 or else of
// the input; a cell's step has no h_n. If `saved` is True, it allocates and returns that too.
py::tuple forward(const py::tuple& form, py::handle input, const py::tuple& weights,
                  py::handle batch_sizes, py::handle lengths, py::handle resets, py::handle masks,
                  py::handle h0, py::object output, py::object h_n, py::object saved) {
  Forward pass;
  const Reader read(pass, form, input, weights, batch_sizes, lengths, resets, masks);
  pass.h0 = read.state(h0, "hx");
  if (output.is_none()) {
    const py::handle like = h0.is_none() ? input : h0;
    output = read.new_output(like);
    h_n = read.new_state(like);
  }
  const bool allocates_saved = saved.ptr() == Py_True;
  if (allocates_saved) saved = read.new_saved(input);
  pass.output = read.sequence(output, "output", pass.directions * pass.hidden);
  pass.h_n = read.state(h_n, "h_n");
  pass.saved = read.saved(saved);
  {
    const py::gil_scoped_release release;
    backend::forward(pass);
  }
  return allocates_saved ? py::tuple(py::make_tuple(output, h_n, saved))
                         : py::tuple(py::make_tuple(output, h_n));
}

void backward(const py::tuple& form, py::handle input, const py::tuple& weights,
              py::handle batch_sizes, py::handle lengths, py::handle resets, py::handle masks,
              py::handle saved, py::handle grad_output, py::handle grad_h_n, py::handle grad_input,
              py::handle grad_h0, const py::tuple& grad_weights) {
  Backward pass;
  const Reader read(pass, form, input, weights, batch_sizes, lengths, resets, masks);
  if (saved.is_none()) refuse("saved is None");
  pass.saved = read.saved(saved);
  pass.grad_output = read.sequence(grad_output, "grad_output", pass.directions * pass.hidden);
  pass.grad_h_n = read.state(grad_h_n, "grad_h_n");
  pass.grad_input = read.sequence(grad_input, "grad_input", pass.inputs);
  pass.grad_h0 = read.state(grad_h0, "grad_h0");
  pass.grad_weights = read.cells(grad_weights);
  const py::gil_scoped_release release;
  backend::backward(pass);
}

std::string explain(const py::tuple& form, py::handle input, const py::tuple& weights,
                    py::handle batch_sizes, py::handle lengths, py::handle resets, py::handle masks,
                    bool training) {
  Stack stack;
  const Reader read(stack, form, input, weights, batch_sizes, lengths, resets, masks);
  return backend::explain(stack, training);
}

}  // namespace

void bind_passes(py::module_& module) {
  torch_abi::load();
  module.def("forward", forward);
  module.def("explain", explain);
  module.def("backward", backward);
  module.def("saved_per_row", [](int32_t hidden, int16_t layers, bool bidirectional, bool norm) {
    return saved_per_row(hidden, layers, bidirectional ? 2 : 1, norm);
  });
}

}  // namespace fused_gru
