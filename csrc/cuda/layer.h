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
  int hidden, directions, gates;
  int rows;
  bool reset_after;
  Norm norm;
  Variant variant;
  Weights weights[2];
  Matrix recurrent[2];               // weight_hh, in the operands' dtype
  Tensor masks;                      // (D, B, H), optional
  Tensor update_scale, state_scale;  // sequence tensors of width H, optional
  // Zoneout: seeds (D) and their threshold in training, and else the factor of the update scale.
  Tensor zoneout_seeds;
  int zoneout_threshold;
  T zoneout_factor;
  // (D, rows, saved_width): see core/saved.h. Until a step has run, the slots of its gates hold
  // their input terms. It has the operands' dtype, which may leave half of its room unused.
  void* saved;
  int saved_width;  // even in 16 bits, so that rows start on a word
  T* saved_steps;   // (D, saved_step_count, saved_step_width), with batch norm
  int saved_step_count, saved_step_width;
};

template <class T>
struct ForwardLayer : Layer<T> {
  bool training;      // if not, a saved row is just the three input terms
  Tensor h0, h_n;     // (D, B, H), optional
  Tensor statistics;  // (D, 2, 3H), optional
  Tensor output;      // sequence tensor of width D*H, of the operands' dtype
};

// Columns of a row of factors, in units of H: the gradients of the three input products, those of
// the recurrent ones, m*g, and with the reset before, r*m*g. They are zero in padding. Coupled
// gates leave the third column of a group unused, here and in the totals.
constexpr int kRecurrentFactors = 3, kOperandFactor = 6, kResetOperandFactor = 7;
// Columns of a sequence's totals over its steps, in units of H: the gradients of the sums of r, z
// and n, that of n's recurrent term, and with a norm those of the three gains.
constexpr int kRecurrentTotal = 3, kGainTotals = 4;

template <class T>
struct BackwardLayer : Layer<T> {
  Tensor grad_output;        // as the output, but optional
  Tensor grad_h_n, grad_h0;  // (D, B, H), optional
  Matrix factors;            // (D * rows, 7H or 8H), of the operands' dtype
  T* totals;                 // (D, B, totals_width)
  int totals_width;
  // (D, rows, H), null if not wanted. Each layer adds to them.
  T *update_scale_grads, *state_scale_grads;
};

// `first_rows` has T + 1 entries on the host if the input is packed, and else none.
template <class T>
void run_steps(Workspace& workspace, const ForwardLayer<T>& layer,
               const std::vector<int>& first_rows);
template <class T>
void run_steps(Workspace& workspace, const BackwardLayer<T>& layer,
               const std::vector<int>& first_rows);

// `Pass` is ForwardLayer<float> or BackwardLayer<float>.
template <class Pass>
void run_blocks(const Workspace& workspace, const Pass& layer, int width);

// For the tile, cluster and grid families. False if the device refuses a grid's launch. Nothing has
// run then.
bool run_tiles(Workspace& workspace, const ForwardLayer<float>& layer, const Tiling& tiling);
bool run_tiles(Workspace& workspace, const BackwardLayer<float>& layer, const Tiling& tiling);

// Fills in first_rows and lengths for packed input.
void upload_packing(Workspace& workspace, const std::vector<int>& first_rows, Sequences& sequences);

// Adds up `grads` of shape (D, rows, H) over the directions, and over the units if `result` has one
// value for them all. Absent `grads` give nothing.
template <class T>
void sum_scale_gradient(const Queue& queue, const T* grads, int directions, const Extent& extent,
                        const Scale& result);

// Adds the totals up over the batch, into the gradients of the biases and gains of each direction.
template <class T>
void add_totals(const Queue& queue, const BackwardLayer<T>& layer, const Weights* grads);

}  // namespace fused_gru::cuda
