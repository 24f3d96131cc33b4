// The extension module of one instruction set: the passes, and the planner for tests and tuning.
#include <pybind11/pybind11.h>

#include "bindings.h"
#include "matrix.h"
#include "planner.h"

namespace py = pybind11;
using namespace fused_gru::cpu;
using namespace py::literals;

PYBIND11_MODULE(FUSED_GRU_MODULE, module) {
  fused_gru::bind_passes(module);
  module.attr("instruction_set") = kInstructionSet;

  module.def(
      "force_plan",
      [](bool split_directions, int parts, int slices, int64_t sequences, int64_t block_rows,
         bool packed, bool pipelined) {
        const Plan plan{split_directions, parts, slices, sequences, block_rows, packed, pipelined};
        force_plan(&plan);
      },
      "split_directions"_a, "parts"_a, "slices"_a, "sequences"_a, "block_rows"_a, "packed"_a,
      "pipelined"_a = false);
  module.def("release_plan", [] { force_plan(nullptr); });

  module.def(
      "plan",
      [](uint16_t steps, uint16_t batch, uint16_t inputs, uint16_t hidden, bool bidirectional,
         bool backward, uint16_t threads, uint32_t l2_bytes) {
        if (!steps || !inputs || !hidden || !threads)
          throw py::value_error("sizes must be positive");
        const Plan plan =
            plan_for(Problem{steps, batch, int64_t{steps} * batch, inputs, hidden,
                             bidirectional ? 2 : 1, true, false, backward, sizeof(float)},
                     {threads, kVectorBytes, kTileRows, l2_bytes});
        return py::dict("split_directions"_a = plan.split_directions, "parts"_a = plan.parts,
                        "slices"_a = plan.slices, "sequences"_a = plan.sequences,
                        "block_rows"_a = plan.block_rows, "packed"_a = plan.packed,
                        "pipelined"_a = plan.pipelined);
      },
      "steps"_a, "batch"_a, "inputs"_a, "hidden"_a, "bidirectional"_a, "backward"_a, "threads"_a,
      "l2_bytes"_a);
}
