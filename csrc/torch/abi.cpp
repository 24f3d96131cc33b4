#include "torch/abi.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "core/host.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace fused_gru {
namespace {

using torch_abi::resolve;
using torch_abi::Status;
using torch_abi::TensorHandle;

template <class Value>
using Getter = Status (*)(TensorHandle, Value*);

// Set by load().
struct {
  void* library;
  Getter<int32_t> layout, dtype, device_type, device_index;
  Getter<int64_t> rank, storage_bytes, storage_offset;
  Getter<int64_t*> sizes, strides;
  Getter<const void*> data;
  Status (*allocate)(int64_t, const int64_t*, const int64_t*, int32_t, int32_t, int32_t,
                     TensorHandle*);
  Status (*release)(TensorHandle);
  Status (*parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
  Status (*thread_count)(uint32_t*);
  Status (*start_record)(const char*, void*, const void*, uint64_t, void**);
  Status (*end_record)(void*);
  // torch's numbers for these.
  int32_t strided, cpu, cuda;
  int32_t dtypes[7];  // in the order of Dtype
} torch;

int32_t constant(const std::string& name) {
  int32_t (*function)();
  resolve(("aoti_torch_" + name).c_str(), function);
  return function();
}

template <class Value>
std::optional<Value> get(Getter<Value> getter, TensorHandle tensor) {
  Value value;
  return getter(tensor, &value) == 0 ? std::optional(value) : std::nullopt;
}

// Whether all elements of a tensor that is not empty lie within `capacity` elements from its first.
bool fits(const Argument& argument, int64_t capacity) {
  for (int i = 0; i < argument.rank; ++i) {
    const int64_t stride = argument.tensor.stride[3 - argument.rank + i];
    int64_t reach;
    if (stride < 0 || __builtin_mul_overflow(argument.shape[i] - 1, stride, &reach)) return false;
    if (reach >= capacity) return false;
    capacity -= reach;
  }
  return capacity > 0;
}

}  // namespace

void* torch_abi::find(const char* name) {
  if (!torch.library) return nullptr;
#ifdef _WIN32
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(torch.library), name));
#else
  return dlsym(torch.library, name);
#endif
}

void torch_abi::load([[maybe_unused]] const char* library_path) {
#ifdef _WIN32
  // Windows looks in one library alone, and this one has the whole C ABI.
  torch.library = GetModuleHandleW(L"torch_cpu.dll");
#else
  // A lookup in a library goes on through those that it depends on.
  torch.library = dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
#endif
  resolve("aoti_torch_get_layout", torch.layout);
  resolve("aoti_torch_get_dtype", torch.dtype);
  resolve("aoti_torch_get_device_type", torch.device_type);
  resolve("aoti_torch_get_device_index", torch.device_index);
  resolve("aoti_torch_get_dim", torch.rank);
  resolve("aoti_torch_get_storage_size", torch.storage_bytes);
  resolve("aoti_torch_get_storage_offset", torch.storage_offset);
  resolve("aoti_torch_get_sizes", torch.sizes);
  resolve("aoti_torch_get_strides", torch.strides);
  resolve("torch_get_const_data_ptr", torch.data);
  resolve("aoti_torch_empty_strided", torch.allocate);
  resolve("aoti_torch_delete_tensor_object", torch.release);
  resolve("torch_parallel_for", torch.parallel_for);
  resolve("torch_get_num_threads", torch.thread_count);
  resolve("aoti_record_function_start", torch.start_record);
  resolve("aoti_record_function_end", torch.end_record);
  torch.strided = constant("layout_strided");
  torch.cpu = constant("device_type_cpu");
  torch.cuda = constant("device_type_cuda");
  int32_t* next = torch.dtypes;
  for (const char* name : {"float16", "bfloat16", "float32", "float64", "int64", "bool", "int8"}) {
    *next++ = constant(std::string("dtype_") + name);
  }
}

const char* torch_abi::read(TensorHandle tensor, const char* name, Argument& argument) {
  if (get(torch.layout, tensor) != torch.strided) return "is not a strided tensor";
  const auto device = get(torch.device_type, tensor);
  if (device == torch.cpu) {
    argument.device = {DeviceType::cpu, 0};
  } else if (device == torch.cuda) {
    argument.device = {DeviceType::cuda, get(torch.device_index, tensor).value()};
  } else {
    return "is on a device that has no kernels";
  }
  const int32_t* dtype =
      std::find(std::begin(torch.dtypes), std::end(torch.dtypes), get(torch.dtype, tensor));
  if (dtype == std::end(torch.dtypes)) return "has a dtype that the kernels do not take";
  argument.tensor.dtype = static_cast<Dtype>(dtype - torch.dtypes);

  const auto rank = get(torch.rank, tensor);
  const auto sizes = get(torch.sizes, tensor), strides = get(torch.strides, tensor);
  if (!rank || !sizes || !strides) return "has no plain shape";
  if (*rank > 3) return "has more than 3 dimensions";
  argument.rank = *rank;
  bool empty = false;
  for (int i = 0; i < *rank; ++i) {
    argument.shape[i] = (*sizes)[i];
    argument.tensor.stride[3 - *rank + i] = (*strides)[i];
    empty |= (*sizes)[i] == 0;
  }
  if (empty) return nullptr;

  const auto bytes = get(torch.storage_bytes, tensor), offset = get(torch.storage_offset, tensor);
  if (!bytes || !offset) return "has no memory of its own";
  const int64_t size = size_of(argument.tensor.dtype);
  if (!fits(argument, (*bytes >> __builtin_ctzll(size)) - *offset)) {
    throw std::runtime_error(std::string(name) + " is larger than its storage of " +
                             std::to_string(*bytes) + " bytes, which was freed or shrunk");
  }
  // A tensor that only stands for values, such as torch's lazy zeros, has a null storage.
  const auto address = reinterpret_cast<uintptr_t>(get(torch.data, tensor).value_or(nullptr));
  if (address <= static_cast<uintptr_t>(*offset * size)) return "has no memory of its own";
  argument.tensor.data = reinterpret_cast<void*>(address);
  return nullptr;
}

TensorHandle torch_abi::allocate(Argument& argument) {
  const int32_t dtype = torch.dtypes[static_cast<int>(argument.tensor.dtype)];
  const int64_t* strides = argument.tensor.stride + 3 - argument.rank;
  TensorHandle tensor;
  if (torch.allocate(argument.rank, argument.shape, strides, dtype, torch.cpu, -1, &tensor) != 0) {
    return nullptr;
  }
  argument.tensor.data = const_cast<void*>(get(torch.data, tensor).value());
  return tensor;
}

void torch_abi::release(TensorHandle tensor) { torch.release(tensor); }

torch_abi::ProfilerRange::ProfilerRange(const char* name) {
  if (torch.start_record(name, nullptr, nullptr, 0, &record_) != 0) record_ = nullptr;
}

torch_abi::ProfilerRange::~ProfilerRange() {
  if (record_) torch.end_record(record_);
}

int host::thread_count() {
  uint32_t count = 1;
  torch.thread_count(&count);
  return static_cast<int>(count);
}

void host::parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  if (torch.parallel_for(0, count, 1, body, context) != 0) {
    throw std::runtime_error("torch_parallel_for failed");
  }
}

}  // namespace fused_gru
