// torch's memory and CUDA streams, through DLPack's C exchange API. Unlike torch's C ABI, it
// passes on the allocator's message when memory runs out.
#pragma once

#include <pybind11/pybind11.h>

#include "core/host.h"

namespace fused_gru::python::dlpack {

// Finds the API on the class torch.Tensor.
void load(pybind11::handle tensor_class);

// From torch's allocator.
host::Buffer allocate(int64_t bytes, Device device);

// A CPU tensor of one dimension, in float32 or float64, that owns `memory`.
pybind11::object tensor_on(host::Buffer memory, int64_t count, Dtype dtype);

}  // namespace fused_gru::python::dlpack
