// A model of fused_gru.h: a config, checked and turned into a frozen call.
#pragma once

#include <fused_gru.h>

#include "core/instruction_sets.h"

namespace fused_gru::c {

// Leaves a function of the interface with a status.
inline void require(bool holds, fused_gru_status otherwise) {
  if (!holds) throw otherwise;
}

struct Model {
  explicit Model(const fused_gru_config& config);
  Model(const Model&) = delete;

  const InstructionSet& kernels = best_instruction_set();
  Call call;  // its matrices have shapes and no memory, and its vectors lie in `vectors`
  std::vector<std::vector<float>> vectors;
  PrepackedWeights weights;
};

// A contiguous array; absent if it is null.
Argument array(const void* data, const Shape& shape, Dtype dtype = Dtype::float32);

}  // namespace fused_gru::c
