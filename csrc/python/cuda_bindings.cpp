// The CUDA passes, with the settings that Python gives each, and the planner for tests and tuning.
#include "cuda/workspace.h"
#include "python/bindings.h"

namespace py = pybind11;
using namespace fused_gru::cuda;
using namespace py::literals;

namespace {

template <class Enum, size_t kCount>
Enum named(const std::string& name, const char* const (&names)[kCount]) {
  for (size_t i = 0; i < kCount; ++i) {
    if (name == names[i]) return static_cast<Enum>(i);
  }
  throw py::value_error("unknown name: " + name);
}

std::optional<Family> family_or_any(const std::string& name) {
  if (name.empty()) return {};
  return named<Family>(name, kFamilyNames);
}

}  // namespace

void fused_gru::python::bind_cuda(py::module_& module) {
  bind_backend(module, backend());
  module.def("attach", runtime::attach);
  module.def("configure",
             [](uintptr_t blas_handle, bool allow_tf32, const std::string& family, int processors) {
               settings = {reinterpret_cast<void*>(blas_handle), allow_tf32, family_or_any(family),
                           processors};
             });
  module.def("loops_run", [](const std::string& family) {
    return loops_run[static_cast<int>(named<Family>(family, kFamilyNames))].load();
  });

  module.def(
      "plan",
      [](uint16_t steps, uint16_t batch, uint16_t hidden, bool bidirectional,
         const std::string& precision, bool backward, int architecture, uint16_t processors,
         int shared_bytes, const std::string& family) {
        if (!steps || !hidden || !processors) throw py::value_error("sizes must be positive");
        const Problem problem{
            steps, batch,   hidden, 1 + bidirectional, named<Precision>(precision, kPrecisionNames),
            true,  backward};
        const Plan plan = plan_for(problem, {architecture, processors, shared_bytes, true},
                                   family_or_any(family));
        const Tiling& tiling = plan.tiling;
        return py::dict("family"_a = kFamilyNames[static_cast<int>(plan.family)],
                        "text"_a = plan.describe(problem), "microseconds"_a = plan.microseconds,
                        "blocks"_a = tiling.slices * tiling.groups * problem.directions,
                        "units"_a = tiling.slices * tiling.unit_tiles * kTileUnits,
                        "shared_bytes"_a = tiling.shared_bytes());
      },
      "steps"_a, "batch"_a, "hidden"_a, "bidirectional"_a, "precision"_a, "backward"_a,
      "architecture"_a, "processors"_a, "shared_bytes"_a, "family"_a = "");
}
