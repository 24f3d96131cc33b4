// One layer's time loop, as the kernel families take it. T is float or double. The input projection
// comes before the forward loop, and the weights' gradients after the backward one.
#pragma once

#include "workspace.h"

namespace fused_gru::cuda {

// Which sequences are alive at which step, and where their rows lie. A step's "origin" is its
// number, or with packed input its first row: sequence tensors then have stride[0] = stride[1].
struct Sequences {
  int steps, batch;
  int rows_per_origin;    // B, or 1 if packed
  const int* first_rows;  // (T), if packed
  Tensor lengths;         // (B) int64, optional; derived from batch_sizes if packed
  Tensor resets;          // (T, B), optional
};

template <class T>
struct Layer {
  Sequences sequences;
  int hidden, directions;
  int rows;
  bool reset_after, layer_norm;
  Weights weights[2];
  Tensor masks;  // (D, B, H), optional
  // (D, rows, saved_width): see core/saved.h. Until a step has run, the slots of its gates hold
  // their input terms.
  T* saved;
  int saved_width;
};

template <class T>
struct ForwardLayer : Layer<T> {
  bool training;   // if not, a saved row is just the three input terms
  Tensor h0, h_n;  // (D, B, H), optional
  Tensor output;   // sequence tensor of width D*H
};

// Columns of a row of factors, in units of H: the gradients of the three input products, those of
// the recurrent ones, m*h, and with the reset before, r*m*h. They are zero in padding.
constexpr int kRecurrentFactors = 3, kOperandFactor = 6, kResetOperandFactor = 7;
// Columns of a sequence's totals over its steps, in units of H: the gradients of the sums of r, z
// and n, that of n's recurrent term, and with layer norm those of the three gains.
constexpr int kRecurrentTotal = 3, kGainTotals = 4;

template <class T>
struct BackwardLayer : Layer<T> {
  Tensor grad_output;        // sequence tensor of width D*H, optional
  Tensor grad_h_n, grad_h0;  // (D, B, H), optional
  Matrix factors;            // (D * rows, 7H or 8H), of the operands' dtype
  T* totals;                 // (D, B, totals_width)
  int totals_width;
};

// `first_rows` has T + 1 entries on the host if the input is packed, and else none.
template <class T>
void run_steps(Workspace& workspace, const ForwardLayer<T>& layer,
               const std::vector<int>& first_rows);
template <class T>
void run_steps(Workspace& workspace, const BackwardLayer<T>& layer,
               const std::vector<int>& first_rows);

void run_blocks(const Queue& queue, const ForwardLayer<float>& layer, int width);
void run_blocks(const Queue& queue, const BackwardLayer<float>& layer, int width);

// False if the device refuses the launch. Nothing has run then.
bool run_grid(Workspace& workspace, const ForwardLayer<float>& layer, const Tiling& tiling);
bool run_grid(Workspace& workspace, const BackwardLayer<float>& layer, const Tiling& tiling);

// Fills in first_rows and lengths for packed input.
void upload_packing(Workspace& workspace, const std::vector<int>& first_rows, Sequences& sequences);

// Adds the totals up over the batch, into the gradients of the biases and gains of each direction.
template <class T>
void add_totals(const Queue& queue, const BackwardLayer<T>& layer, const Weights* grads);

}  // namespace fused_gru::cuda
