#pragma once

#include <pybind11/pybind11.h>

#include "core/instruction_sets.h"

namespace fused_gru::python {

// Gives a module the passes of a backend: see fused_gru/_kernels.py. The backend must be a static.
void bind_backend(pybind11::module_& module, const Backend& backend);

// The same, and the controls that tests and tuning use: cpu_bindings.cpp and cuda_bindings.cpp.
void bind_instruction_set(pybind11::module_& module, const InstructionSet& set);
void bind_cuda(pybind11::module_& module);

// Part of an instruction set's: frozen_bindings.cpp.
void bind_frozen(pybind11::module_& module, const InstructionSet& kernels);

// The pass in a descriptor that `backend` has read.
const Forward& pass_in(pybind11::handle descriptor, const Backend& backend);

// From a Call of fused_gru/_call.py. The first throws Refusal. The second gives a descriptor, or a
// string with the reason for refusing; `weights` are null unless the call is frozen.
Call read_call(pybind11::handle record);
pybind11::object read_forward(const Backend& backend, pybind11::object record,
                              std::shared_ptr<const PrepackedWeights> weights);

}  // namespace fused_gru::python
