#include "python/dlpack.h"

#include <stdexcept>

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
constexpr DlDtype kByte{1, 8, 1}, kFloat32{2, 32, 1}, kFloat64{2, 64, 1};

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
  int (*import_owned)(DlManagedTensor* tensor, void** object);
  void* borrow;
  int (*current_stream)(DeviceType type, int32_t index, void** result);
};

const DlExchange* exchange;

}  // namespace

void python::dlpack::load(py::handle tensor_class) {
  if (!py::hasattr(tensor_class, "__dlpack_c_exchange_api__")) {
    throw py::import_error("fused_gru needs torch 2.11 or newer");
  }
  exchange = py::capsule(tensor_class.attr("__dlpack_c_exchange_api__")).get_pointer<DlExchange>();
  if (exchange->version.major != 1) {
    throw py::import_error("fused_gru needs version 1 of DLPack's exchange API, and torch has " +
                           std::to_string(exchange->version.major));
  }
}

host::Buffer python::dlpack::allocate(int64_t bytes, Device device) {
  DlTensor prototype{nullptr, device, 1, kByte, &bytes, nullptr, 0};
  DlManagedTensor* managed = nullptr;
  std::string error;
  const auto set_error = [](void* text, const char*, const char* message) {
    *static_cast<std::string*>(text) = message;
  };
  if (exchange->allocate(&prototype, &managed, &error, set_error) != 0) {
    throw std::runtime_error(error);
  }
  const auto release = [](void* owned) {
    auto* tensor = static_cast<DlManagedTensor*>(owned);
    tensor->deleter(tensor);
  };
  return {static_cast<char*>(managed->tensor.data) + managed->tensor.byte_offset,
          {managed, release}};
}

py::object python::dlpack::tensor_on(host::Buffer memory, int64_t count, Dtype dtype) {
  struct Owner {
    host::Buffer memory;
    int64_t size, stride;
    DlManagedTensor managed;
  };
  auto* owner = new Owner{std::move(memory), count, 1, {}};
  owner->managed = {
      .version = exchange->version,
      .context = owner,
      .deleter = [](DlManagedTensor* self) { delete static_cast<Owner*>(self->context); },
      .flags = 0,
      .tensor = {.data = owner->memory.data,
                 .device = {DeviceType::cpu, 0},
                 .rank = 1,
                 .dtype = dtype == Dtype::float64 ? kFloat64 : kFloat32,
                 .shape = &owner->size,
                 .strides = &owner->stride,
                 .byte_offset = 0}};
  void* object = nullptr;
  if (exchange->import_owned(&owner->managed, &object) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

void* host::current_stream(Device device) {
  void* stream = nullptr;
  if (exchange->current_stream(device.type, device.index, &stream) != 0) {
    throw std::runtime_error("torch has no current stream for this device");
  }
  return stream;
}

}  // namespace fused_gru
