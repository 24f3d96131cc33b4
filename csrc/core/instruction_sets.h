// The CPU kernels, once for each instruction set, and the choice among them.
#pragma once

#include <string_view>

#include "core/frozen.h"

namespace fused_gru {

struct InstructionSet : Backend {
  const char* id;    // "avx2"
  const char* name;  // "AVX2"
  int vector_bytes, tile_rows;
  // What core/frozen.h calls, once it has checked the arguments.
  PrepackedWeights (*prepack)(const Stack& stack, const std::vector<Storage>& storages);
  std::unique_ptr<Stream> (*open_stream)(const Forward& pass, int threads);
};

// Those that this processor can run, from the slowest to the fastest.
std::vector<const InstructionSet*> supported_instruction_sets();

// The fastest of them, or the one with this id if it comes first.
const InstructionSet& best_instruction_set(std::string_view at_most = "");

}  // namespace fused_gru
