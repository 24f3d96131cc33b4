#pragma once

#include <pybind11/pybind11.h>

#include "core/instruction_sets.h"

namespace fused_gru::python {

// Gives a module the passes of a backend: see fused_gru/_kernels.py. The backend must be a static.
void bind_backend(pybind11::module_& module, const Backend& backend);

// The same, and the controls that tests and tuning use: cpu_bindings.cpp and cuda_bindings.cpp.
void bind_instruction_set(pybind11::module_& module, const InstructionSet& set);
void bind_cuda(pybind11::module_& module);

}  // namespace fused_gru::python
