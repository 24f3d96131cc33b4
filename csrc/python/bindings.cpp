// The passes, for Python. Each has two steps. Reading has the core validate a call, and gives a
// descriptor or the reason for refusing, so that the router can decide before anything runs.
// Running takes the descriptor.
#include "python/bindings.h"

#include "python/pool.h"
#include "python/records.h"
#include "torch/abi.h"

namespace py = pybind11;

namespace fused_gru::python {
namespace {

struct Readers {
  RecordReader<Call> call{"Call"};
  RecordReader<Results> results{"Results"};
  RecordReader<Gradients> gradients{"Gradients"};
};

const Readers* readers;  // set once, and never released

// A descriptor keeps the tensors alive whose memory it names.
struct ForwardDescriptor {
  Forward pass;
  Dimensions dimensions;
  py::object call;
  std::shared_ptr<const PrepackedWeights> weights;
};

struct BackwardDescriptor {
  Backward pass;
  py::object call, saved, gradients;
};

// The name of a capsule, as a unique address: another extension module has its own.
template <class Descriptor>
char capsule_name[] = "fused_gru descriptor";

// A capsule with the descriptor that fill(descriptor, problems) makes, or the reason for refusing.
template <class Descriptor, class Fill>
py::object descriptor_or_refusal(const Fill& fill) {
  auto descriptor = std::make_unique<Descriptor>();
  Problems problems;
  try {
    fill(*descriptor, problems);
  } catch (const Refusal& refusal) {
    problems.first = refusal.what();
  }
  if (!problems.first.empty()) return py::str(problems.first);
  return py::capsule(descriptor.release(), capsule_name<Descriptor>, [](PyObject* capsule) {
    delete static_cast<Descriptor*>(PyCapsule_GetPointer(capsule, capsule_name<Descriptor>));
  });
}

template <class Descriptor>
Descriptor& descriptor_in(py::handle capsule, const Backend& backend) {
  if (PyCapsule_CheckExact(capsule.ptr()) &&
      PyCapsule_GetName(capsule.ptr()) == capsule_name<Descriptor>) {
    void* found = PyCapsule_GetPointer(capsule.ptr(), capsule_name<Descriptor>);
    auto& descriptor = *static_cast<Descriptor*>(found);
    if (descriptor.pass.device.type == backend.device_type) return descriptor;
  }
  throw py::type_error("expected a descriptor that these kernels have read");
}

// torch's own CPU RNNs read this setting in each pass, compiled or not. Asking takes a microsecond,
// so a pass that is too small to gain from bfloat16 does not.
void follow_fp32_precision(Stack& pass) {
  const bool float32 = pass.device.type == DeviceType::cpu && pass.input.dtype == Dtype::float32;
  if (!float32 || pass.rows < kLeastBfloat16Rows || pass.hidden < kLeastBfloat16Units) return;
  pass.bfloat16_autocast |= allows_bfloat16_products();
}

py::object read_backward(const Backend& backend, py::object record, py::object saved_tensor,
                         py::object gradients_record) {
  return descriptor_or_refusal<BackwardDescriptor>([&](auto& own, Problems& problems) {
    Call call;
    Argument saved;
    Gradients gradients;
    readers->call.read(record, call, problems);
    problems.read(saved_tensor, "saved", saved);
    readers->gradients.read(gradients_record, gradients, problems);
    if (!problems.first.empty()) return;
    validate(call, saved, gradients, backend.device_type, own.pass);
    follow_fp32_precision(own.pass);
    own.call = record, own.saved = saved_tensor, own.gradients = gradients_record;
  });
}

// Gives memory to each of the results that is present, and returns the fields of Results.
py::tuple new_tensors(Results& results) {
  const auto allocate = [](Argument& result) { return result ? new_tensor(result) : py::none(); };
  return py::make_tuple(allocate(results.output), allocate(results.h_n),
                        allocate(results.statistics),
                        results.saved ? new_saved_tensor(results.saved) : py::none());
}

// Writes into `given` if that is a Results, and else into new tensors.
py::object forward(const Backend& backend, py::handle descriptor, bool save, py::object given,
                   bool states_only) {
  auto& own = descriptor_in<ForwardDescriptor>(descriptor, backend);
  const torch_abi::ProfilerRange range("fused_gru::forward");
  Results results;
  if (given.is_none()) {
    own.pass.states_only = states_only;
    results = dense_results(own.pass, own.dimensions, save);
    given = new_tensors(results);
  } else {
    Problems problems;
    readers->results.read(given, results, problems);
    if (!problems.first.empty()) throw Refusal(problems.first);
  }
  attach(results, own.dimensions, own.pass);
  {
    const py::gil_scoped_release release;
    backend.forward(own.pass);
  }
  return given;
}

void backward(const Backend& backend, py::handle descriptor) {
  const Backward& pass = descriptor_in<BackwardDescriptor>(descriptor, backend).pass;
  const torch_abi::ProfilerRange range("fused_gru::backward");
  const py::gil_scoped_release release;
  backend.backward(pass);
}

// A tensor like each of `sources` that `needs` marks, and None for the others.
py::list empty_like_each(const py::tuple& sources, const py::tuple& needs) {
  py::list made(std::min(sources.size(), needs.size()));
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(made.ptr()); ++i) {
    const bool needed = PyTuple_GET_ITEM(needs.ptr(), i) == Py_True;
    py::object room = needed ? new_like(PyTuple_GET_ITEM(sources.ptr(), i)) : py::none();
    PyList_SET_ITEM(made.ptr(), i, room.release().ptr());
  }
  return made;
}

// An alias of each tensor that has no history, and a view of each that has. None stays None.
py::list aliases_of(const py::tuple& tensors) {
  static const py::handle is_leaf = PyUnicode_InternFromString("is_leaf");
  py::list made(tensors.size());
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(made.ptr()); ++i) {
    const py::handle tensor = PyTuple_GET_ITEM(tensors.ptr(), i);
    py::object alias = tensor.is_none()                        ? py::none()
                       : tensor.attr(is_leaf).ptr() == Py_True ? detached(tensor)
                                                               : tensor[py::ellipsis()];
    PyList_SET_ITEM(made.ptr(), i, alias.release().ptr());
  }
  return made;
}

// What is saved for each row, or for each step: the size is linear in both. This serves tensors
// whose sizes are symbolic. Narrow integers keep the result within 64 bits.
template <int kRows, int kSteps>
int64_t saved_size(int32_t hidden, int16_t layers, bool bidirectional, py::handle norm) {
  SavedLayout layout{kRows, kSteps, hidden, layers, bidirectional ? 2 : 1, Norm::none};
  Problems().read(norm, "norm", layout.norm);
  return layout.size();
}

}  // namespace

const Forward& pass_in(py::handle descriptor, const Backend& backend) {
  return descriptor_in<ForwardDescriptor>(descriptor, backend).pass;
}

Call read_call(py::handle record) {
  Call call;
  Problems problems;
  readers->call.read(record, call, problems);
  if (!problems.first.empty()) throw Refusal(problems.first);
  return call;
}

py::object read_forward(const Backend& backend, py::object record,
                        std::shared_ptr<const PrepackedWeights> weights) {
  return descriptor_or_refusal<ForwardDescriptor>([&](ForwardDescriptor& own, Problems& problems) {
    Call call;
    readers->call.read(record, call, problems);
    if (!problems.first.empty()) return;
    if (weights) call.frozen = call.mixed_dtypes = true;
    own.dimensions = validate(call, backend.device_type, own.pass);
    weights ? attach(*weights, backend, call.residual, own.pass) : follow_fp32_precision(own.pass);
    own.weights = std::move(weights);
    own.call = std::move(record);
  });
}

void bind_backend(py::module_& module, const Backend& backend) {
  if (!readers) {
    load_torch();
    readers = new Readers;
  }
  module.def("read", [&](py::object call) { return read_forward(backend, std::move(call), {}); });
  module.def(
      "forward",
      [&](py::handle descriptor, bool save, py::object results, bool states_only) {
        return forward(backend, descriptor, save, std::move(results), states_only);
      },
      py::arg(), py::arg(), py::arg(), py::arg("states_only") = false);
  module.def("read_backward", [&](py::object call, py::object saved, py::object gradients) {
    return read_backward(backend, call, saved, gradients);
  });
  module.def("backward", [&](py::handle descriptor) { backward(backend, descriptor); });
  module.def("explain", [&](py::handle descriptor, bool training) {
    return backend.explain(pass_in(descriptor, backend), training);
  });
  module.def("empty_like_each", empty_like_each);
  module.def("empty_cache", pool::clear);
  module.def("aliases_of", aliases_of);
  module.def("saved_per_row", saved_size<1, 0>);
  module.def("saved_per_step", saved_size<0, 1>);
}

}  // namespace fused_gru::python
