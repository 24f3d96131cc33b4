// One instruction set's passes, and the planner for tests and tuning.
#include <atomic>

#include "core/platform.h"
#include "cpu/planner.h"
#include "python/bindings.h"

namespace py = pybind11;
using namespace py::literals;
using namespace fused_gru::cpu;

void fused_gru::python::bind_instruction_set(py::module_& module, const InstructionSet& set) {
  bind_backend(module, set);
  bind_frozen(module, set);
  module.attr("instruction_set") = set.name;

  module.def(
      "force_plan",
      [](bool split_directions, int parts, int slices, int64_t sequences, int64_t block_rows,
         bool prepacked, bool pipelined) {
        const Plan plan{.split_directions = split_directions,
                        .parts = parts,
                        .slices = slices,
                        .sequences = sequences,
                        .block_rows = block_rows,
                        .prepacked = prepacked,
                        .pipelined = pipelined};
        force_plan(&plan);
      },
      "split_directions"_a, "parts"_a, "slices"_a, "sequences"_a, "block_rows"_a, "prepacked"_a,
      "pipelined"_a = false);
  // nn.GRU would need more than all of the memory for a pass that saves over half of it.
  static std::atomic<int64_t> most_saved_bytes = platform::memory_bytes() / 2;
  module.def("lacks_memory", [&set](py::handle descriptor) {
    const Stack& stack = pass_in(descriptor, set);
    const int64_t most = most_saved_bytes / size_of(stack.compute_dtype());
    return stack.saved_layout().size() > most && stack.can_save_states_only();
  });
  module.def("limit_saved_bytes", [](int64_t bytes) {
    most_saved_bytes = bytes < 0 ? platform::memory_bytes() / 2 : bytes;
  });
  module.def("release_plan", [] { force_plan(nullptr); });
  module.def("forbid_int8_dot", forbid_int8_dot);

  module.def(
      "plan",
      [&set](uint16_t steps, uint16_t batch, uint16_t inputs, uint16_t hidden, bool bidirectional,
             bool backward, uint16_t threads, uint32_t l2_bytes) {
        if (!steps || !inputs || !hidden || !threads) {
          throw py::value_error("sizes must be positive");
        }
        const Problem problem{.steps = steps,
                              .batch = batch,
                              .rows = int64_t{steps} * batch,
                              .inputs = inputs,
                              .hidden = hidden,
                              .directions = bidirectional ? 2 : 1,
                              .reset_after = true,
                              .norm = Norm::none,
                              .backward = backward,
                              .value_bytes = sizeof(float)};
        const Plan plan = plan_for(problem, {threads, set.vector_bytes, set.tile_rows, l2_bytes});
        return py::dict("split_directions"_a = plan.split_directions, "parts"_a = plan.parts,
                        "slices"_a = plan.slices, "sequences"_a = plan.sequences,
                        "block_rows"_a = plan.block_rows, "prepacked"_a = plan.prepacked,
                        "pipelined"_a = plan.pipelined);
      },
      "steps"_a, "batch"_a, "inputs"_a, "hidden"_a, "bidirectional"_a, "backward"_a, "threads"_a,
      "l2_bytes"_a);
}
