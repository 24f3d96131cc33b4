// torch's stable C ABI: reading tensors, running on its threads and reporting to its profiler. The
// functions are looked up at run time, so nothing here includes or links torch, or needs Python.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/call.h"

namespace fused_gru::torch_abi {

using TensorHandle = void*;  // the address of an at::Tensor
using Status = int32_t;      // 0 for success

// Finds the functions through a library that torch has loaded, and throws std::runtime_error if one
// is missing. Call it once, before anything else here.
void load(const char* library_path);

// Any other function of torch's, or null.
void* find(const char* name);

// Sets `function` to one that torch must have, or throws std::runtime_error.
template <class Function>
void resolve(const char* name, Function& function) {
  function = reinterpret_cast<Function>(find(name));
  if (!function) throw std::runtime_error(std::string("torch lacks ") + name);
}

// Fills in `argument`, or returns why the kernels cannot read the tensor's memory. Throws
// std::runtime_error if the tensor is larger than its storage, because nothing can read that.
// It leaves copy-on-write memory shared. The caller must rule out lazily negated tensors.
const char* read(TensorHandle tensor, const char* name, Argument& argument);

// A new CPU tensor with the sizes, strides and dtype of `argument`, whose data it fills in. Null if
// there is no memory. The caller must release() it.
TensorHandle allocate(Argument& argument);
void release(TensorHandle tensor);

// An event in torch's profiler, from construction to destruction.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;

 private:
  void* record_ = nullptr;
};

}  // namespace fused_gru::torch_abi
