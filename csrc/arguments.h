// The arguments of a pass over a stack of GRU layers, as the bindings hand them to a backend.
// T is steps, B batch, I inputs, H hidden, L layers and D directions. Gate rows go r, z, n.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fused_gru {

enum class Dtype { float16, bfloat16, float32, float64, int64, boolean };

constexpr int64_t size_of(Dtype dtype) {
  constexpr int64_t kSizes[] = {2, 2, 4, 8, 8, 1};
  return kSizes[static_cast<int>(dtype)];
}

// A borrowed tensor, seen as three dimensions: one of lower rank takes the last of them. Strides
// count elements and may be zero. `data` is null for an absent or empty tensor.
struct Tensor {
  void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t stride[3] = {0, 0, 0};

  explicit operator bool() const { return data != nullptr; }

  char* at(int64_t i, int64_t j, int64_t k) const {
    return static_cast<char*>(data) +
           (i * stride[0] + j * stride[1] + k * stride[2]) * size_of(dtype);
  }

  // The same tensor with its origin moved to (i, j, k).
  Tensor from(int64_t i, int64_t j, int64_t k) const {
    Tensor moved = *this;
    if (data) moved.data = at(i, j, k);
    return moved;
  }
};

// One layer in one direction: its parameters, or their gradients.
struct Weights {
  Tensor weight_ih;  // (3H, I) in the first layer, (3H, D*H) above it
  Tensor weight_hh;  // (3H, H)
  Tensor bias_ih;    // (3H), optional
  Tensor bias_hh;    // (3H), optional
  Tensor gain_hh;    // (3H), with layer norm
};

// Device types as DLPack numbers them.
enum class DeviceType : int32_t { cpu = 1, cuda = 2 };

struct Device {
  DeviceType type;
  int32_t index;
};

// What both passes read. A "sequence tensor" of width N is (T, B, N), or (rows, N) when packed.
// Floating tensors are all float64, or any mix of the narrower types, computed in float32.
struct Stack {
  int64_t steps, batch, inputs, hidden, layers, directions;
  int64_t rows;  // T*B, or the sum of batch_sizes
  bool reset_after;
  bool layer_norm;
  bool bfloat16_autocast = false;  // on the CPU
  Device device;

  Tensor input;                  // sequence tensor of width I
  std::vector<Weights> weights;  // L*D

  // Packed input: the sequences alive at each step, positive and never rising. Else empty.
  std::vector<int64_t> batch_sizes;
  // Optional and never with packed input. Their values are for the backend to check or clamp.
  Tensor lengths;  // (B) int64
  Tensor resets;   // (T, B) boolean
  // Recurrent dropout, already scaled.
  Tensor masks;  // (L*D, B, H), optional

  bool packed() const { return !batch_sizes.empty(); }
  // Whether torch's own products would have factors in bfloat16.
  bool bfloat16_products() const {
    const bool stored = input.dtype == Dtype::bfloat16 && weights[0].weight_hh.dtype == input.dtype;
    return stored || (bfloat16_autocast && input.dtype != Dtype::float64);
  }
  Dtype compute_dtype() const {
    return input.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
  }
};

// Values that one layer and direction saves for each row: r, z, n, the recurrent term of n and the
// previous state. Layer norm adds the three normalised products and, in a cache line, their scales.
constexpr int64_t saved_per_cell(int64_t hidden, bool layer_norm) {
  return layer_norm ? 8 * hidden + 16 : 5 * hidden;
}

// Values that a stack saves for each row: those of its cells, and the inner layers' outputs.
constexpr int64_t saved_per_row(int64_t hidden, int64_t layers, int64_t directions,
                                bool layer_norm) {
  return directions * (layers * saved_per_cell(hidden, layer_norm) + (layers - 1) * hidden);
}

// Results overlap nothing else, and a backend writes all of each: zeros past a length.
struct Forward : Stack {
  Tensor h0;      // (L*D, B, H); zeros if absent
  Tensor output;  // sequence tensor of width D*H
  Tensor h_n;     // (L*D, B, H), optional
  // rows * saved_per_row() contiguous values of the compute dtype, laid out as the backend likes.
  Tensor saved;  // absent in inference
};

// An absent incoming gradient is zero. An absent outgoing one is not computed.
struct Backward : Stack {
  Tensor saved;        // from the forward pass; read only
  Tensor grad_output;  // sequence tensor of width D*H
  Tensor grad_h_n;     // (L*D, B, H)
  Tensor grad_input;   // sequence tensor of width I
  Tensor grad_h0;      // (L*D, B, H)
  std::vector<Weights> grad_weights;

  // Layers below this one owe no gradient.
  int64_t lowest_layer() const {
    if (grad_input || grad_h0) return 0;
    int64_t cell = 0;
    for (const Weights& own : grad_weights) {
      if (own.weight_ih || own.weight_hh || own.bias_ih || own.bias_hh || own.gain_hh) break;
      ++cell;
    }
    return cell / directions;
  }
};

// Each extension module links the bindings with one definition of these. They run without the GIL,
// and throw std::invalid_argument, before writing anything, for a call that they refuse.
namespace backend {

DeviceType device_type();
void forward(const Forward& pass);
void backward(const Backward& pass);
// One line on the kernels and plans that the passes would use.
std::string explain(const Stack& stack, bool training);

}  // namespace backend
}  // namespace fused_gru
