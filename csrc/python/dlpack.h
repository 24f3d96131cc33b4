// The memory and CUDA streams of core/host.h, through DLPack's C exchange API. Unlike torch's C
// ABI, it passes on the allocator's message when memory runs out.
#pragma once

#include <pybind11/pybind11.h>

namespace fused_gru::python::dlpack {

// Finds the API on the class torch.Tensor.
void load(pybind11::handle tensor_class);

}  // namespace fused_gru::python::dlpack
