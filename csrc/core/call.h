// A call as its host found it, before validation. The records mirror those of fused_gru/_call.py.
// Each lists its fields by name in visit(), which is all that a host needs to fill it in.
#pragma once

#include <vector>

#include "core/stack.h"

namespace fused_gru {

// A tensor with its shape. The host vouches that its memory holds every element.
struct Argument {
  int rank = -1;  // at most 3; -1 if the tensor is absent
  int64_t shape[3] = {0, 0, 0};
  Device device;
  Tensor tensor;

  explicit operator bool() const { return rank >= 0; }
};

// Shapes are those of torch.nn.GRU, or of torch.nn.GRUCell if `cell` is set.
struct Call : Options {
  Argument input, hx, batch_sizes, lengths, resets, update_scale, state_scale, masks, zoneout_seeds;
  // For each cell: weight_ih and weight_hh; bias_ih and bias_hh with `bias`; gain_hh with a norm;
  // and the running mean and variance with batch norm.
  std::vector<Argument> weights;
  bool cell = false, bias = true, bidirectional = false, batch_first = false;
  bool mixed_dtypes = false;  // whether floating tensors may differ in dtype, as under autocast
  // The host sets `frozen` if it has prepacked weights. The matrices may then be int8.
  bool frozen = false, residual = false;

  template <class Visitor>
  void visit(Visitor&& field) {
    field("input", input);
    field("hx", hx);
    field("batch_sizes", batch_sizes);
    field("lengths", lengths);
    field("resets", resets);
    field("update_scale", update_scale);
    field("state_scale", state_scale);
    field("masks", masks);
    field("zoneout_seeds", zoneout_seeds);
    field("weights", weights);
    field("cell", cell);
    field("bias", bias);
    field("bidirectional", bidirectional);
    field("batch_first", batch_first);
    field("reset_after", reset_after);
    field("coupled_gates", coupled_gates);
    field("norm", norm);
    field("nonlinearity", nonlinearity);
    field("zoneout", zoneout);
    field("residual", residual);
    field("mixed_dtypes", mixed_dtypes);
    field("bfloat16_autocast", bfloat16_autocast);
  }
};

// Room for what a forward pass writes.
struct Results {
  Argument output, h_n, statistics, saved;

  template <class Visitor>
  void visit(Visitor&& field) {
    field("output", output);
    field("h_n", h_n);
    field("statistics", statistics);
    field("saved", saved);
  }
};

// The gradients of the results, and room for those of the call's tensors that are wanted.
struct Gradients {
  Argument output, h_n, input, hx, update_scale, state_scale;
  std::vector<Argument> weights;

  template <class Visitor>
  void visit(Visitor&& field) {
    field("output", output);
    field("h_n", h_n);
    field("input", input);
    field("hx", hx);
    field("update_scale", update_scale);
    field("state_scale", state_scale);
    field("weights", weights);
  }
};

}  // namespace fused_gru
