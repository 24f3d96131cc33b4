// Between torch's tensors as Python objects and the core's arguments.
#pragma once

#include <pybind11/pybind11.h>

#include "core/validation.h"

namespace fused_gru::python {

// Finds torch's entry points. Call it once, before anything else here or in core/host.h.
void load_torch();

// Whether torch.backends.mkldnn.rnn.fp32_precision is "bf16".
bool allows_bfloat16_products();

// Fills in `argument`, or returns why the kernels cannot read the object as it is. None is an
// absent tensor. Throws std::runtime_error for a tensor that is larger than its storage.
const char* read_tensor(pybind11::handle object, const char* name, Argument& argument);

// tensor.detach(), which shares the tensor's memory and its count of edits in place.
pybind11::object detached(pybind11::handle tensor);

// Allocates the tensor that dense() describes, and fills in its data.
pybind11::object new_tensor(Argument& argument);

// The same for the saved values, which no caller sees. Large ones on the CPU come from pool.h.
pybind11::object new_saved_tensor(Argument& argument);

// torch.empty_like(tensor).
pybind11::object new_like(pybind11::handle tensor);

}  // namespace fused_gru::python
