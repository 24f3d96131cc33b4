// The CUDA passes, with the settings that Python gives each, and the planner for tests and tuning.
#include <pybind11/stl.h>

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

Family family_named(const std::string& name) { return named<Family>(name, kFamilyNames); }

}  // namespace

void fused_gru::python::bind_cuda(py::module_& module) {
  bind_backend(module, backend());
  py::list families, default_families, shapes;
  for (int i = 0; i < kFamilies; ++i) {
    families.append(kFamilyNames[i]);
    if (is_default(Family(i))) default_families.append(kFamilyNames[i]);
  }
  for (const TileShape& shape : kTileShapes) {
    shapes.append(py::make_tuple(kFamilyNames[int(shape.family)], shape.units, shape.sequences));
  }
  module.attr("families") = families;
  module.attr("default_families") = default_families;
  module.attr("tile_shapes") = shapes;
  module.def("attach", runtime::attach);

  py::class_<Choices>(module, "Choices", py::module_local())
      .def(py::init([](const std::vector<std::string>& excluded, const std::string& family,
                       uint16_t processors, int shape, int sequences) {
             Choices choices;
             for (const auto& name : excluded) choices.excluded |= 1 << int(family_named(name));
             if (!family.empty()) choices.preferred = family_named(family);
             if (processors > 0) choices.processors = processors;
             choices.shape = shape, choices.sequences = sequences;
             return choices;
           }),
           "excluded"_a = py::tuple(), "family"_a = "", "processors"_a = 0, "shape"_a = -1,
           "sequences"_a = 0);
  module.def("configure", [](uintptr_t blas_handle, bool allow_tf32, const Choices& choices) {
    settings = {reinterpret_cast<void*>(blas_handle), allow_tf32, choices};
  });
  module.def("why_cudnn", [](py::handle descriptor, bool training, bool allow_tf32,
                             const Choices& choices) {
    const Forward& stack = pass_in(descriptor, backend());
    return why_cudnn(stack, training, allow_tf32, runtime::limits(stack.device), choices);
  });
  module.def("loops_refused", [] { return loops_refused; });
  module.def("loops_run", [](const std::string& family) {
    return loops_run[static_cast<int>(family_named(family))].load();
  });

  // For the first device.
  module.def(
      "plan",
      [](uint16_t steps, uint16_t batch, uint16_t hidden, bool bidirectional,
         const std::string& precision, bool backward, const Choices& choices) {
        if (!steps || !hidden) throw py::value_error("sizes must be positive");
        const Problem problem{
            steps, batch,   hidden, 1 + bidirectional, named<Precision>(precision, kPrecisionNames),
            true,  backward};
        const Plan plan = plan_for(problem, runtime::limits({runtime::kDeviceType, 0}), choices);
        const Tiling& tiling = plan.tiling;
        return py::dict("family"_a = kFamilyNames[static_cast<int>(plan.family)],
                        "text"_a = plan.describe(problem), "microseconds"_a = plan.microseconds,
                        "blocks"_a = tiling.slices * tiling.teams * problem.directions,
                        "units"_a = tiling.slices * kTileShapes[tiling.shape].units,
                        "shared_bytes"_a = tiling.shared_bytes);
      },
      "steps"_a, "batch"_a, "hidden"_a, "bidirectional"_a, "precision"_a, "backward"_a,
      "choices"_a);
}
