#include "torch_abi.h"

#include <dlfcn.h>

#include <new>
#include <stdexcept>

#include "host.h"

namespace py = pybind11;

namespace fused_gru {
namespace {

// The part of the DLPack 1.x ABI that is used here.
struct DlVersion {
  uint32_t major, minor;
};

struct DlDtype {
  uint8_t code, bits;
  uint16_t lanes;
};
enum DlCode : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kBool = 6 };

struct DlTensor {
  void* data;
  Device device;
  int32_t rank;
  DlDtype dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

struct DlManagedTensor {
  DlVersion version;
  void* context;
  void (*deleter)(DlManagedTensor*);
  uint64_t flags;
  DlTensor tensor;
};

struct DlExchange {
  DlVersion version;
  void* older;
  int (*allocate)(DlTensor* prototype, DlManagedTensor** result, void* error,
                  void (*set_error)(void* error, const char* kind, const char* message));
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, DlTensor* result);
  int (*current_stream)(DeviceType type, int32_t index, void** result);
};

// Set by load(). The Python objects are never released.
struct {
  const DlExchange* exchange;
  PyTypeObject* tensor_type;
  PyTypeObject* parameter_type;
  PyObject *is_neg, *new_empty, *new_empty_strided;
  PyObject *float32, *float64, *dtype_keyword;
  int32_t (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  int32_t (*get_num_threads)(uint32_t*);
} torch;

template <class Function>
void resolve(void* library, const char* name, Function& function) {
  function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  if (!function) throw py::import_error(std::string("fused_gru cannot find torch's ") + name);
}

[[noreturn]] void refuse(const char* name, const char* problem) {
  throw std::invalid_argument(std::string(name) + " " + problem);
}

Dtype dtype_of(DlDtype dtype, const char* name) {
  if (dtype.code == kFloat && dtype.bits == 32) return Dtype::float32;
  if (dtype.code == kFloat && dtype.bits == 64) return Dtype::float64;
  if (dtype.code == kFloat && dtype.bits == 16) return Dtype::float16;
  if (dtype.code == kBfloat && dtype.bits == 16) return Dtype::bfloat16;
  if (dtype.code == kInt && dtype.bits == 64) return Dtype::int64;
  if (dtype.code == kBool) return Dtype::boolean;
  refuse(name, "has a dtype that the kernels do not take");
}

py::object result_of(PyObject* call) {
  if (!call) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(call);
}

py::tuple tuple_of(torch_abi::Shape values) {
  py::tuple tuple(values.size());
  for (size_t i = 0; i < values.size(); ++i) tuple[i] = values.begin()[i];
  return tuple;
}

// A tensor without memory reports a null address plus its offset. Asking for the offset takes as
// long as all the rest, so skip it for an address that no offset could reach.
bool has_memory(py::handle object, const DlTensor& raw) {
  const auto address = reinterpret_cast<uint64_t>(raw.data);
  if (address >> 40) return true;
  return address &&
         address != object.attr("storage_offset")().cast<uint64_t>() * raw.dtype.bits / 8;
}

}  // namespace

void torch_abi::load() {
  const py::module_ module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  if (!py::hasattr(tensor, "__dlpack_c_exchange_api__")) {
    throw py::import_error("fused_gru needs torch 2.11 or newer");
  }
  torch.exchange = py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<DlExchange>();
  if (torch.exchange->version.major != 1 || !torch.exchange->borrow) {
    throw py::import_error("fused_gru needs version 1 of DLPack's exchange API, and torch has " +
                           std::to_string(torch.exchange->version.major));
  }
  py::object parameter = module.attr("nn").attr("Parameter");
  const auto keep = [](py::object object) { return object.release().ptr(); };
  torch.is_neg = keep(tensor.attr("is_neg"));
  torch.new_empty = keep(tensor.attr("new_empty"));
  torch.new_empty_strided = keep(tensor.attr("new_empty_strided"));
  torch.float32 = keep(module.attr("float32"));
  torch.float64 = keep(module.attr("float64"));
  torch.dtype_keyword = keep(py::make_tuple("dtype"));
  torch.tensor_type = reinterpret_cast<PyTypeObject*>(tensor.release().ptr());
  torch.parameter_type = reinterpret_cast<PyTypeObject*>(parameter.release().ptr());

  // A lookup in torch._C goes on through the libraries that it loaded, libtorch_cpu among them.
  const auto path = module.attr("_C").attr("__file__").cast<std::string>();
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  resolve(library, "torch_parallel_for", torch.parallel_for);
  resolve(library, "torch_get_num_threads", torch.get_num_threads);
}

torch_abi::View torch_abi::view(py::handle object, const char* name) {
  // A subclass may mean something other than its memory.
  const PyTypeObject* type = Py_TYPE(object.ptr());
  if (type != torch.tensor_type && type != torch.parameter_type) {
    refuse(name, "is not a plain tensor");
  }
  DlTensor raw;
  if (torch.exchange->borrow(object.ptr(), &raw) != 0) {
    PyErr_Clear();
    refuse(name, "is not a strided tensor in memory");
  }
  if (raw.rank > 3) refuse(name, "has more than 3 dimensions");

  View view{{nullptr, dtype_of(raw.dtype, name)}, raw.device, raw.rank, {}};
  bool empty = false;
  for (int i = 0; i < raw.rank; ++i) {
    view.shape[i] = raw.shape[i];
    view.tensor.stride[3 - raw.rank + i] = raw.strides[i];
    empty |= raw.shape[i] == 0;
  }
  if (empty) return view;

  // Zero, fake and freed tensors have no memory, and DLPack drops the lazy minus sign.
  if (!has_memory(object, raw)) refuse(name, "has no memory");
  const py::object negated = result_of(PyObject_CallOneArg(torch.is_neg, object.ptr()));
  if (negated.ptr() != Py_False) refuse(name, "is a lazily negated view");
  view.tensor.data = static_cast<char*>(raw.data) + raw.byte_offset;
  return view;
}

// torch parses sizes sooner one by one than in a tuple.
py::object torch_abi::new_empty(py::handle like, Shape shape, std::optional<Dtype> dtype) {
  py::object sizes[3];
  PyObject* arguments[5] = {like.ptr()};
  size_t count = 1;
  for (const int64_t size : shape) {
    sizes[count - 1] = py::int_(size);
    arguments[count] = sizes[count - 1].ptr();
    ++count;
  }
  arguments[count] = dtype == Dtype::float64 ? torch.float64 : torch.float32;
  return result_of(PyObject_Vectorcall(torch.new_empty, arguments, count,
                                       dtype ? torch.dtype_keyword : nullptr));
}

py::object torch_abi::new_empty_strided(py::handle like, Shape shape, Shape strides) {
  return py::handle(torch.new_empty_strided)(like, tuple_of(shape), tuple_of(strides));
}

host::Buffer host::allocate(int64_t bytes, Device device) {
  // Going through torch takes as long as a whole step of a small GRU.
  constexpr int64_t kSmall = 64 << 10;
  if (device.type == DeviceType::cpu && bytes <= kSmall) {
    void* block = ::operator new(bytes + 63);
    void* aligned = static_cast<char*>(block) + (-reinterpret_cast<uintptr_t>(block) & 63);
    return {aligned, {block, [](void* owned) { ::operator delete(owned); }}};
  }
  DlTensor prototype{nullptr, device, 1, {kUnsigned, 8, 1}, &bytes, nullptr, 0};
  DlManagedTensor* managed = nullptr;
  std::string error;
  const auto set_error = [](void* text, const char*, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (torch.exchange->allocate(&prototype, &managed, &error, set_error) != 0) {
    throw std::runtime_error(error);
  }
  const auto release = [](void* owned) {
    auto* tensor = static_cast<DlManagedTensor*>(owned);
    tensor->deleter(tensor);
  };
  return {static_cast<char*>(managed->tensor.data) + managed->tensor.byte_offset,
          {managed, release}};
}

void* host::current_stream(Device device) {
  void* stream = nullptr;
  if (torch.exchange->current_stream(device.type, device.index, &stream) != 0) {
    throw std::runtime_error("torch has no current stream for this device");
  }
  return stream;
}

int host::thread_count() {
  uint32_t count = 1;
  torch.get_num_threads(&count);
  return static_cast<int>(count);
}

void host::parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  if (torch.parallel_for(0, count, 1, body, context) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
}

}  // namespace fused_gru
