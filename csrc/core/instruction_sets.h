// The CPU kernels, once for each instruction set, and the choice among them.
#pragma once

#include <string_view>

#include "core/host.h"
#include "core/stack.h"

namespace fused_gru {

// The number format of a product's operands. `native` is the compute dtype.
enum class GemmFormat { native, bfloat16 };

struct InstructionSet : Backend {
  const char* id;    // "avx2"
  const char* name;  // "AVX2"
  int vector_bytes, tile_rows;
  // Copies a stack's matrices into the layout that this instruction set multiplies by.
  PrepackedWeights (*prepack)(const Stack& stack, GemmFormat format);
};

// A stack's matrices, ready for the forward products. They serve any input, plan and thread count,
// on the instruction set that made them.
struct PrepackedWeights {
  struct Matrix {
    void* panels;
    int64_t pitch;  // from one panel to the next, in values of the compute dtype
  };
  struct Cell {
    Matrix weight_ih, weight_hh;
  };

  GemmFormat format;
  std::vector<Cell> cells;
  host::Buffer memory;
};

// Those that this processor can run, from the slowest to the fastest.
std::vector<const InstructionSet*> supported_instruction_sets();

// The fastest of them, or the one with this id if it comes first.
const InstructionSet& best_instruction_set(std::string_view at_most = "");

}  // namespace fused_gru
