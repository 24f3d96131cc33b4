// Reads torch tensors through DLPack's C exchange API, so that nothing here links against torch.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <optional>

#include "arguments.h"

namespace fused_gru::torch_abi {

// Finds torch's entry points. Call once, before anything else here or in host.h.
void load();

struct View {
  Tensor tensor;
  Device device;
  int rank;
  int64_t shape[3];  // the first `rank` are set
};

// Throws std::invalid_argument, naming the argument, for anything but a plain strided tensor of
// rank 3 or less whose memory holds its values.
View view(pybind11::handle object, const char* name);

using Shape = std::initializer_list<int64_t>;  // of rank 3 or less

// The tensor methods of these names. `dtype` is float32 or float64.
pybind11::object new_empty(pybind11::handle like, Shape shape, std::optional<Dtype> dtype = {});
pybind11::object new_empty_strided(pybind11::handle like, Shape shape, Shape strides);

}  // namespace fused_gru::torch_abi
