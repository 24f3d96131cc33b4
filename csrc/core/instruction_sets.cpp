#include "core/instruction_sets.h"

#include "core/platform.h"

namespace fused_gru {

// cpu/backend.cpp defines one in each namespace. They are constants, so that no code of an
// instruction set runs before this file has chosen it.
namespace cpu::baseline {
extern const InstructionSet kKernels;
}
namespace cpu::avx2 {
extern const InstructionSet kKernels;
}
namespace cpu::avx512 {
extern const InstructionSet kKernels;
}

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets{&cpu::baseline::kKernels};
#if defined(FUSED_GRU_HAS_AVX)
  if (platform::features().avx2) sets.push_back(&cpu::avx2::kKernels);
  if (platform::features().avx512) sets.push_back(&cpu::avx512::kKernels);
#endif
  return sets;
}

const InstructionSet& best_instruction_set(std::string_view at_most) {
  const std::vector<const InstructionSet*> sets = supported_instruction_sets();
  for (const InstructionSet* set : sets) {
    if (set->id == at_most) return *set;
  }
  return *sets.back();
}

}  // namespace fused_gru
