#include "python/tensors.h"

#include <algorithm>

#include "python/dlpack.h"
#include "python/pool.h"
#include "torch/abi.h"

namespace py = pybind11;
using namespace py::literals;

namespace fused_gru::python {
namespace {

using torch_abi::TensorHandle;
using OwnedHandle = std::unique_ptr<void, decltype(&torch_abi::release)>;

// Stands for an at::Tensor that a function returns. The destructor makes it travel as that does.
struct ReturnedTensor {
  void* implementation;
  ~ReturnedTensor() {}
};

// Set by load_torch(). The Python objects are never released.
struct {
  PyTypeObject *tensor_type, *parameter_type;
  py::handle is_neg, empty_like, empty_strided, device, dtypes[7];  // in the order of Dtype
  py::handle rnn_settings;
  // From torch 2.14 on, its C ABI converts between Python objects and handles.
  int32_t (*to_handle)(PyObject* tensor, TensorHandle* result);
  int32_t (*to_object)(TensorHandle tensor, void* type, PyObject** result);
  // C++ functions of torch that are several times as fast as the way through Python, which is taken
  // where their names are mangled differently.
  PyObject* (*wrap)(TensorHandle tensor);  // what to_object does, for older versions
  bool (*is_negated)(TensorHandle tensor);
  ReturnedTensor (*shallow_copy)(TensorHandle tensor);
} torch;

template <class Function>
void find(const char* name, Function& function) {
  function = reinterpret_cast<Function>(torch_abi::find(name));
}

py::object result_of(PyObject* call) {
  if (!call) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(call);
}

bool is_plain(py::handle object) {
  const PyTypeObject* type = Py_TYPE(object.ptr());
  return type == torch.tensor_type || type == torch.parameter_type;
}

// use(handle), for a plain tensor.
template <class Use>
auto with_handle(py::handle tensor, const Use& use) {
  // In torch 2.11 to 2.13, the at::Tensor is the first field of the Python object.
  if (!torch.to_handle) return use(tensor.ptr() + 1);
  TensorHandle handle;
  if (torch.to_handle(tensor.ptr(), &handle) != 0) throw py::type_error("expected a tensor");
  return use(OwnedHandle(handle, torch_abi::release).get());
}

// Takes over `handle`. Null if this torch has no way to make its Python object.
py::object object_of(TensorHandle handle) {
  const OwnedHandle owned(handle, torch_abi::release);
  PyObject* object = nullptr;
  if (handle && torch.to_object) {
    torch.to_object(handle, nullptr, &object);
  } else if (handle && torch.wrap) {
    return result_of(torch.wrap(handle));
  }
  return py::reinterpret_steal<py::object>(object);
}

// Allocating through Python takes as long as a whole step of a small GRU. But only that way tells
// why an allocation fails, so this one is for small CPU tensors. Null for any other.
py::object new_small_tensor(Argument& argument) {
  constexpr int64_t kMaxValues = 1 << 18;
  int64_t values = 1;
  for (int i = 0; i < argument.rank; ++i) values *= std::min(argument.shape[i], kMaxValues + 1);
  if (values > kMaxValues || argument.device.type != DeviceType::cpu) return {};
  return object_of(torch_abi::allocate(argument));
}

py::tuple tuple_of(const int64_t* values, int count) {
  py::tuple tuple(count);
  for (int i = 0; i < count; ++i) tuple[i] = values[i];
  return tuple;
}

}  // namespace

void load_torch() {
  const py::module_ module = py::module_::import("torch");
  const py::object tensor = module.attr("Tensor");
  dlpack::load(tensor);
  torch_abi::load(module.attr("_C").attr("__file__").cast<std::string>().c_str());
  find("torch_tensor_from_pyobject", torch.to_handle);
  find("torch_tensor_to_pyobject", torch.to_object);
  find("_ZN2at6native6is_negERKNS_6TensorE", torch.is_negated);
  if (!torch.is_negated) find("?is_neg@native@at@@YA_NAEBVTensor@2@@Z", torch.is_negated);  // MSVC
  find("_ZNK2at10TensorBase11tensor_dataEv", torch.shallow_copy);
  find("_Z16THPVariable_WrapRKN2at10TensorBaseE", torch.wrap);

  const auto keep = [](py::object object) { return object.release().ptr(); };
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(keep(tensor));
  torch.parameter_type = reinterpret_cast<PyTypeObject*>(keep(module.attr("nn").attr("Parameter")));
  torch.is_neg = keep(tensor.attr("is_neg"));
  torch.empty_like = keep(module.attr("empty_like"));
  torch.empty_strided = keep(module.attr("empty_strided"));
  torch.device = keep(module.attr("device"));
  torch.rnn_settings = keep(module.attr("backends").attr("mkldnn").attr("rnn"));
  py::handle* next = torch.dtypes;
  for (const char* name : {"float16", "bfloat16", "float32", "float64", "int64", "bool", "int8"}) {
    *next++ = keep(module.attr(name));
  }
}

bool allows_bfloat16_products() {
  return torch.rnn_settings.attr("fp32_precision").cast<std::string>() == "bf16";
}

const char* read_tensor(py::handle object, const char* name, Argument& argument) {
  if (object.is_none()) return nullptr;
  // A subclass may mean something other than its memory.
  if (!is_plain(object)) return "is not a plain tensor";
  return with_handle(object, [&](TensorHandle handle) -> const char* {
    if (const char* problem = torch_abi::read(handle, name, argument)) return problem;
    const bool negated =
        torch.is_negated ? torch.is_negated(handle) : torch.is_neg(object).ptr() != Py_False;
    return negated ? "is a lazily negated view" : nullptr;
  });
}

py::object detached(py::handle tensor) {
  if (torch.shallow_copy && is_plain(tensor)) {
    // A handle is the address of an at::Tensor on the heap.
    const auto copy = [](TensorHandle of) { return new ReturnedTensor(torch.shallow_copy(of)); };
    if (py::object alias = object_of(with_handle(tensor, copy))) return alias;
  }
  return tensor.attr("detach")();
}

py::object new_tensor(Argument& argument) {
  if (py::object small = new_small_tensor(argument)) return small;
  const bool on_cpu = argument.device.type == DeviceType::cpu;
  py::object tensor = torch.empty_strided(
      tuple_of(argument.shape, argument.rank),
      tuple_of(argument.tensor.stride + 3 - argument.rank, argument.rank),
      "dtype"_a = torch.dtypes[static_cast<int>(argument.tensor.dtype)],
      "device"_a = on_cpu ? torch.device("cpu") : torch.device("cuda", argument.device.index));
  if (read_tensor(tensor, "a result", argument)) {
    throw std::runtime_error("torch.empty_strided gave a tensor without memory");
  }
  return tensor;
}

py::object new_saved_tensor(Argument& argument) {
  const int64_t count = argument.shape[0], size = size_of(argument.tensor.dtype);
  constexpr int64_t kMinBytes = 128 << 10;
  const bool pooled = count >= kMinBytes / size && count <= pool::kMaxIdleBytes / size;
  if (!pooled || argument.device.type != DeviceType::cpu) return new_tensor(argument);
  host::Buffer memory = pool::take(count * size);
  argument.tensor.data = memory.data;
  return dlpack::tensor_on(std::move(memory), count, argument.tensor.dtype);
}

py::object new_like(py::handle tensor) {
  Argument given;
  if (!read_tensor(tensor, "a tensor", given) && given) {
    const Shape shape{given.rank, {given.shape[0], given.shape[1], given.shape[2]}};
    Argument same = dense(shape, given.tensor.dtype, given.device);
    if (std::ranges::equal(same.tensor.stride, given.tensor.stride)) {
      if (py::object small = new_small_tensor(same)) return small;
    }
  }
  return result_of(PyObject_CallOneArg(torch.empty_like.ptr(), tensor.ptr()));
}

}  // namespace fused_gru::python
