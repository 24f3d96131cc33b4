// Frozen weights, for Python: choosing their dtypes, packing them, and opening streams on them.
#include "core/quantization.h"
#include "python/bindings.h"
#include "python/records.h"
#include "python/stream.h"

namespace py = pybind11;

namespace fused_gru::python {
namespace {

using Shared = std::shared_ptr<const PrepackedWeights>;
char kPrepacked[] = "fused_gru prepacked weights";

const Shared& weights_in(py::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), kPrepacked))
    throw py::type_error("expected packed weights");
  return *static_cast<Shared*>(PyCapsule_GetPointer(capsule.ptr(), kPrepacked));
}

// `scales` has a tensor for each int8 matrix.
py::capsule prepack_call(const InstructionSet& kernels, py::handle record, py::handle scales) {
  const Call call = read_call(record);
  std::vector<Argument> arguments;
  Problems problems;
  problems.read(scales, "scales", arguments);
  if (!problems.first.empty()) throw Refusal(problems.first);
  auto weights = std::make_shared<const PrepackedWeights>(
      prepack(kernels, call, storages_as_given(call, arguments)));
  return py::capsule(new Shared(std::move(weights)), kPrepacked, [](PyObject* capsule) {
    delete static_cast<Shared*>(PyCapsule_GetPointer(capsule, kPrepacked));
  });
}

// The name of the narrowest dtype that suits a matrix. For int8, also its values and scales.
py::tuple quantized(py::handle tensor, bool takes_features) {
  Argument given;
  const bool readable = !read_tensor(tensor, "weights", given) && given.rank == 2 && given.tensor &&
                        given.device.type == DeviceType::cpu &&
                        given.tensor.dtype == Dtype::float32;
  if (!readable || !tensor.attr("is_contiguous")().cast<bool>()) {
    throw py::type_error("expected a contiguous float32 matrix");
  }
  const auto* weights = static_cast<const float*>(given.tensor.data);
  const int64_t rows = given.shape[0], inputs = given.shape[1];
  const Dtype dtype = narrowest_dtype(weights, rows, inputs, takes_features);
  if (dtype != Dtype::int8) {
    return py::make_tuple(dtype == Dtype::float16 ? "float16" : "float32", py::none(), py::none());
  }
  Argument values = dense({2, {rows, inputs}}, Dtype::int8, given.device);
  Argument scales = dense({1, {rows}}, Dtype::float32, given.device);
  py::tuple result = py::make_tuple("int8", new_tensor(values), new_tensor(scales));
  quantize(weights, rows, inputs, static_cast<int8_t*>(values.tensor.data),
           static_cast<float*>(scales.tensor.data));
  return result;
}

}  // namespace

void bind_frozen(py::module_& module, const InstructionSet& kernels) {
  static const auto stream_class = py::class_<BoundStream>(module, "Stream", py::module_local())
                                       .def("process", &BoundStream::process)
                                       .def("state", &BoundStream::state)
                                       .def("set_state", &BoundStream::set_state)
                                       .def("reset", &BoundStream::reset)
                                       .release();
  module.attr("Stream") = stream_class;
  module.def("quantized", quantized);
  module.def("prepack", [&](py::handle call, py::handle scales) {
    return prepack_call(kernels, call, scales);
  });
  module.def("read_frozen", [&](py::object call, py::object weights) {
    return read_forward(kernels, std::move(call), weights_in(weights));
  });
  module.def("open_stream", [&](py::handle call, py::handle weights, int64_t batch, int threads) {
    return std::make_unique<BoundStream>(kernels, read_call(call), weights_in(weights), batch,
                                         threads);
  });
}

}  // namespace fused_gru::python
