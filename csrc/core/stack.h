// The descriptors of a pass over a stack of GRU layers, as validation hands them to a backend.
// T is steps, B batch, I inputs, H hidden, L layers and D directions. A cell is one layer in one
// direction.
#pragma once

#include <string>
#include <vector>

#include "core/step.h"
#include "core/tensor.h"

namespace fused_gru {

// One cell's parameters, or their gradients. Rows go by gate: reset, update, candidate. With
// coupled gates there is no update gate, and 3H is 2H.
struct Weights {
  Tensor weight_ih;                        // (3H, I) in the first layer, (3H, D*H) above it
  Tensor weight_hh;                        // (3H, H)
  Tensor bias_ih;                          // (3H), optional
  Tensor bias_hh;                          // (3H), optional
  Tensor gain_hh;                          // (3H), with a norm
  Tensor running_mean_hh, running_var_hh;  // (3H), with batch norm
};

// A sequence tensor with a value for each unit, or with one that all units share. That one has a
// last stride of zero.
struct Scale {
  Tensor values;
  int64_t width = 0;  // H or 1

  explicit operator bool() const { return bool(values); }
};

enum class Nonlinearity { tanh, relu };

// The options that reach the kernels.
struct Options {
  bool reset_after = true;
  bool coupled_gates = false;
  Norm norm = Norm::none;  // batch norm is in training; eval mode is folded into the weights
  Nonlinearity nonlinearity = Nonlinearity::tanh;
  double zoneout = 0;
  bool bfloat16_autocast = false;  // whether the CPU may round float32 operands to bfloat16
};

// What both passes read. A "sequence tensor" of width N is (T, B, N), or (rows, N) when packed.
// Floating tensors are all float64, or any mix of the narrower types, computed in float32.
struct Stack : Options {
  int64_t steps, batch, inputs, hidden, layers, directions;
  int64_t rows;         // T*B, or the sum of batch_sizes
  int64_t saved_steps;  // T, and any zeros that ended batch_sizes
  Device device;
  bool states_only = false;  // see saved.h; validation tells from the size of what is saved

  Tensor input;                  // sequence tensor of width I
  std::vector<Weights> weights;  // L*D

  // For a packed sequence, the sequences alive at each step: positive and never rising. Else empty.
  std::vector<int64_t> batch_sizes;
  // Optional, and never with a packed sequence. Lengths on a GPU are unchecked: kernels clamp them.
  Tensor lengths;  // (B) int64
  Tensor resets;   // (T, B) boolean
  // Recurrent dropout, already scaled.
  Tensor masks;                     // (L*D, B, H), optional
  Scale update_scale, state_scale;  // optional
  Tensor zoneout_seeds;             // (L*D) int64; absent in eval mode

  bool packed() const { return !batch_sizes.empty(); }
  int64_t inputs_of(int64_t layer) const { return layer == 0 ? inputs : directions * hidden; }
  SavedLayout saved_layout() const {
    return {rows, saved_steps, hidden, layers, directions, norm, states_only};
  }
  bool can_save_states_only() const {
    return device.type == DeviceType::cpu && reset_after && norm == Norm::none && !state_scale;
  }
  int gates() const { return coupled_gates ? 2 : 3; }
  Variant variant() const {
    return {coupled_gates, nonlinearity == Nonlinearity::relu, update_scale || zoneout > 0,
            bool(state_scale)};
  }
  // Whether torch's own products would have operands in bfloat16.
  bool bfloat16_products() const {
    const bool stored = input.dtype == Dtype::bfloat16 && weights[0].weight_hh.dtype == input.dtype;
    return stored || (bfloat16_autocast && input.dtype != Dtype::float64);
  }
  Dtype compute_dtype() const {
    return input.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
  }
};

struct PrepackedWeights;

// Results overlap nothing else, and a backend writes all of each: zeros past a length.
struct Forward : Stack {
  Tensor h0;          // (L*D, B, H); zeros if absent
  Tensor output;      // sequence tensor of width D*H
  Tensor h_n;         // (L*D, B, H), optional
  Tensor statistics;  // (L*D, 2, 3H), optional: the next running mean and variance of batch norm
  Tensor saved;       // see saved.h; absent in inference
  // If given, the CPU multiplies by these, and does not read weight_ih and weight_hh.
  const PrepackedWeights* prepacked = nullptr;
  bool residual = false;  // with those: each layer above the first adds its input to its output
};

// An absent incoming gradient is zero. An absent outgoing one is not computed.
struct Backward : Stack {
  Tensor saved;        // from the forward pass; read only
  Tensor grad_output;  // sequence tensor of width D*H
  Tensor grad_h_n;     // (L*D, B, H)
  Tensor grad_input;   // sequence tensor of width I
  Tensor grad_h0;      // (L*D, B, H)
  Scale grad_update_scale, grad_state_scale;
  std::vector<Weights> grad_weights;

  // Layers below this one owe no gradient.
  int64_t lowest_layer() const {
    if (grad_input || grad_h0 || grad_update_scale || grad_state_scale) return 0;
    int64_t cell = 0;
    for (const Weights& own : grad_weights) {
      if (own.weight_ih || own.weight_hh || own.bias_ih || own.bias_hh || own.gain_hh) break;
      ++cell;
    }
    return cell / directions;
  }
};

// A smaller pass gains nothing from products in bfloat16.
constexpr int64_t kLeastBfloat16Rows = 12, kLeastBfloat16Units = 32;

// The kernels for one kind of processor. Any number of threads may call them at once.
struct Backend {
  DeviceType device_type;
  void (*forward)(const Forward& pass);
  void (*backward)(const Backward& pass);
  // One line on the kernels and plans that the passes would use.
  std::string (*explain)(const Forward& pass, bool training);
};

}  // namespace fused_gru
