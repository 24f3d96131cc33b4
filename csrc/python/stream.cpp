// A stream of core/frozen.h, for tensors and numpy arrays. fused_gru/_stream.py wraps it.
#include "python/stream.h"

#include <pybind11/gil_safe_call_once.h>

#include <algorithm>

#include "python/tensors.h"

namespace py = pybind11;

namespace fused_gru::python {
namespace {

// A tensor, or an object with Python's buffer protocol.
class Array {
 public:
  Array(py::handle object, const char* name, bool writes) {
    if (!PyObject_CheckBuffer(object.ptr())) {
      const char* problem = read_tensor(object, name, argument);
      if (!problem && argument && argument.device.type == DeviceType::cpu) return;
      if (!py::isinstance(object, py::module_::import("torch").attr("Tensor"))) {
        throw py::type_error(std::string(name) + " must be a tensor or a numpy array");
      }
      if (problem && object.attr("is_cpu").cast<bool>()) {
        throw py::type_error(std::string(name) + " " + problem);
      }
      throw std::runtime_error(std::string(name) + " must be on the CPU");
    }
    if (PyObject_GetBuffer(object.ptr(), &view_, writes ? PyBUF_RECORDS : PyBUF_RECORDS_RO) != 0) {
      throw py::error_already_set();
    }
    held_.reset(&view_);
    std::string_view format = view_.format;
    if (format.starts_with('=') || format.starts_with('<')) format.remove_prefix(1);
    if ((format != "f" && format != "d" && format != "e") || view_.ndim > 3) {
      throw py::type_error(std::string(name) +
                           " must hold floats in native byte order, in at most 3 dimensions");
    }
    argument.rank = view_.ndim;
    argument.tensor.data = view_.buf;
    argument.tensor.dtype = format == "f"   ? Dtype::float32
                            : format == "d" ? Dtype::float64
                                            : Dtype::float16;
    for (int i = 0; i < view_.ndim; ++i) {
      if (view_.strides[i] % view_.itemsize != 0) {
        throw py::value_error(std::string(name) + " has strides that are not whole values");
      }
      argument.shape[i] = view_.shape[i];
      argument.tensor.stride[3 - view_.ndim + i] = view_.strides[i] / view_.itemsize;
    }
  }

  const char* format() const { return view_.format; }
  bool is_tensor() const { return !held_; }
  int64_t stride(int axis) const { return argument.tensor.stride[3 - argument.rank + axis]; }

  // Whether the two lie in the same range of addresses.
  bool may_overlap(const Array& other) const {
    return edge(-1) <= other.edge(1) && other.edge(-1) <= edge(1);
  }

  Argument argument;

 private:
  // The address of the lowest (-1) or highest (1) value.
  intptr_t edge(int side) const {
    int64_t offset = 0;
    for (int i = 0; i < argument.rank; ++i) {
      if (side * stride(i) > 0) offset += (argument.shape[i] - 1) * stride(i);
    }
    return reinterpret_cast<intptr_t>(argument.tensor.data) +
           offset * size_of(argument.tensor.dtype);
  }

  Py_buffer view_;
  std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> held_{nullptr, PyBuffer_Release};
};

// A plain static could deadlock, because an import lets other threads run.
const py::object& numpy_empty() {
  constinit static py::gil_safe_call_once_and_store<py::object> empty;
  const auto find = [] { return py::module_::import("numpy").attr("empty"); };
  return empty.call_once_and_store_result(find).get_stored();
}

py::tuple shape_of(const Argument& argument) {
  py::tuple shape(argument.rank);
  for (int i = 0; i < argument.rank; ++i) shape[i] = argument.shape[i];
  return shape;
}

}  // namespace

// Other threads get an error while one uses the stream.
class BoundStream::Turn {
 public:
  explicit Turn(BoundStream& stream) : busy_(stream.busy_) {
    if (busy_.exchange(true, std::memory_order_acquire)) {
      throw std::runtime_error("another thread is using this stream; give each thread its own");
    }
  }
  ~Turn() { busy_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool>& busy_;
};

BoundStream::BoundStream(const InstructionSet& kernels, const Call& call,
                         std::shared_ptr<const PrepackedWeights> weights, int64_t batch,
                         int threads)
    : weights_(std::move(weights)),
      sizes_(weights_->made_for),
      batch_(batch),
      batch_first_(call.batch_first),
      stream_(open_stream(kernels, call, *weights_, batch, threads)) {}

void BoundStream::check_dtype(const Argument& argument, const char* name) const {
  const Dtype dtype = argument.tensor.dtype;
  if (is_floating(dtype) && (dtype == Dtype::float64) == (sizes_.dtype == Dtype::float64)) return;
  const char* wanted = sizes_.dtype == Dtype::float64 ? "float64" : "float32";
  throw py::type_error(std::string(name) + " has the wrong dtype: convert it to " + wanted);
}

py::object BoundStream::process(py::handle input_object, py::object out) {
  const Array input(input_object, "input", false);
  const Argument& given = input.argument;
  check_dtype(given, "input");
  const bool swapped = given.rank == 3 && batch_first_;
  const int64_t batch = given.rank < 2 ? 1 : given.shape[given.rank - 2 - swapped];
  if (given.rank < 1 || batch != batch_ || given.shape[given.rank - 1] != sizes_.inputs) {
    const auto wanted = batch_first_
                            ? "input must have shape ({0}, {1}) or ({0}, steps, {1}), got {2}"
                            : "input must have shape ({0}, {1}) or (steps, {0}, {1}), got {2}";
    throw py::value_error(py::str(wanted).format(batch_, sizes_.inputs, shape_of(given)));
  }
  Shape shape{given.rank, {given.shape[0], given.shape[1], given.shape[2]}};
  shape.size[given.rank - 1] = sizes_.hidden;
  Argument result = dense(shape, given.tensor.dtype, {DeviceType::cpu, 0});

  std::optional<Array> output;
  if (out.is_none() && input.is_tensor()) {
    out = new_tensor(result);
  } else {
    if (out.is_none()) {
      out = numpy_empty()(shape_of(result), input.format());
    }
    const Argument& room = output.emplace(out, "out", true).argument;
    check_dtype(room, "out");
    if (room.rank != result.rank || !std::ranges::equal(room.shape, result.shape)) {
      const py::str message("out must have shape {}, got {}");
      throw py::value_error(message.format(shape_of(result), shape_of(room)));
    }
    for (int i = 0; i < room.rank; ++i) {
      if (room.shape[i] > 1 && output->stride(i) == 0 &&
          std::ranges::count(room.shape, 0) == 3 - room.rank) {
        throw py::value_error("out is expanded, so its values share memory");
      }
    }
    if (room.tensor && given.tensor && input.may_overlap(*output)) {
      return process(input_object.attr(input.is_tensor() ? "clone" : "copy")(), out);
    }
    result.tensor = room.tensor;
  }

  Tensor from = given.tensor, to = result.tensor;
  if (swapped) std::swap(from.stride[0], from.stride[1]), std::swap(to.stride[0], to.stride[1]);
  const int64_t steps = given.rank == 3 ? given.shape[swapped] : 1;
  const Turn turn(*this);
  // Getting the GIL back from a busy thread takes milliseconds, so a short call keeps it.
  constexpr double kShortWork = 1 << 18;
  std::optional<py::gil_scoped_release> release;
  if (1.0 * steps * batch * sizes_.cells * sizes_.hidden * (sizes_.inputs + sizes_.hidden) >
      kShortWork) {
    release.emplace();
  }
  stream_->process(from, to, steps);
  return out;
}

py::object BoundStream::state() {
  const Shape shape{3, {sizes_.cells, batch_, sizes_.hidden}};
  Argument state = dense(shape, sizes_.dtype, {DeviceType::cpu, 0});
  py::object tensor = new_tensor(state);
  const Turn turn(*this);
  stream_->get_state(state.tensor);
  return tensor;
}

void BoundStream::set_state(py::handle object) {
  const Array state(object, "state", false);
  const Argument& given = state.argument;
  check_dtype(given, "state");
  const int64_t wanted[] = {sizes_.cells, batch_, sizes_.hidden};
  if (!std::ranges::equal(given.shape, wanted)) {
    const py::str message("state must have shape ({}, {}, {}), got {}");
    throw py::value_error(message.format(wanted[0], wanted[1], wanted[2], shape_of(given)));
  }
  const Turn turn(*this);
  stream_->set_state(given.tensor);
}

void BoundStream::reset(const py::list& flags) {
  if (std::ssize(flags) != batch_) throw py::value_error("expected a flag for each sequence");
  const Turn turn(*this);
  for (int64_t i = 0; i < batch_; ++i) {
    if (flags[i].ptr() == Py_True) stream_->reset(i);
  }
}

}  // namespace fused_gru::python
