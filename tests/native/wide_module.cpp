// The kernels with AVX-512's shapes, in instructions that any processor has.
#include "python/bindings.h"

namespace fused_gru::cpu::wide {
extern const InstructionSet kKernels;
}

PYBIND11_MODULE(_cpu_wide, module, pybind11::mod_gil_not_used()) {
  fused_gru::python::bind_instruction_set(module, fused_gru::cpu::wide::kKernels);
}
