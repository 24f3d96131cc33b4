#include "python/dlpack.h"

#include <stdexcept>

#include "core/host.h"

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
constexpr DlDtype kByte{1, 8, 1};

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

host::Buffer host::allocate(int64_t bytes, Device device) {
  // Going through torch takes as long as a whole step of a small GRU.
  constexpr int64_t kSmall = 64 << 10;
  if (device.type == DeviceType::cpu && bytes <= kSmall) return allocate_on_heap(bytes);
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

void* host::current_stream(Device device) {
  void* stream = nullptr;
  if (exchange->current_stream(device.type, device.index, &stream) != 0) {
    throw std::runtime_error("torch has no current stream for this device");
  }
  return stream;
}

}  // namespace fused_gru
