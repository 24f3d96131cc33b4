// Gives the C library the kernels that emulate AVX-512, in place of core/instruction_sets.cpp.
#include "core/instruction_sets.h"

namespace fused_gru {

namespace cpu::wide {
extern const InstructionSet kKernels;
}

const InstructionSet& best_instruction_set(std::string_view) { return cpu::wide::kKernels; }

}  // namespace fused_gru
