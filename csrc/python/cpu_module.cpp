// fused_gru._cpu: a submodule for each instruction set that this processor can run.
#include "core/platform.h"
#include "python/bindings.h"

using namespace fused_gru;

PYBIND11_MODULE(_cpu, module, pybind11::mod_gil_not_used()) {
  for (const InstructionSet* set : supported_instruction_sets()) {
    pybind11::module_ kernels = module.def_submodule(set->id);
    python::bind_instruction_set(kernels, *set);
  }
  module.attr("l2_bytes") = platform::l2_bytes();
  module.def("best", [](const std::string& at_most) { return best_instruction_set(at_most).id; });
}
