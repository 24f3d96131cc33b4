// The block family's product: weight_hh, spread over the registers of one block, times a vector in
// shared memory.
#pragma once

#include "access.h"

namespace fused_gru::cuda {

// Each unit has two threads, its "replicas": lanes l and l + 16 of a warp.
constexpr int kReplicas = 2;
FUSED_GRU_DEVICE int own_unit() { return threadIdx.x / 32 * 16 + threadIdx.x % 16; }
FUSED_GRU_DEVICE int own_replica() { return threadIdx.x / 16 % 2; }

using Quad = Vector<float, 4>;

// Forward, a unit needs its row of each gate times h. Backward (`kTransposed`), it needs the sum
// over the gates of its column times that gate's gradient.
//
// Shared memory delivers too little for one multiply-add per value. Forward, each value serves
// three gates. Backward, a thread works for four units on a quarter as many values, and lanes swap
// sums.
template <int kWidth, bool kTransposed>
class RegisterWeights {
  static constexpr int kSlots = kTransposed ? 4 : 1;  // units that a thread works for
  static constexpr int kSlices = kSlots * kReplicas;  // threads that share them
  static constexpr int kSlotLanes = 32 / kSlices;     // neighbours that read the same values
  static constexpr int kQuads = kWidth / 4 / kSlices;
  static constexpr int kStrip = kWidth < 64 ? kWidth : 64;
  static constexpr int kStrips = kWidth / kStrip, kThreads = kWidth * kReplicas;

 public:
  // Weights pass through shared memory, a strip of a gate at a time, for the reads to coalesce.
  struct alignas(16) Staging {
    float at[kWidth][kStrip + 4];
  };

  // Ends with a barrier. Weights past `hidden` are zero.
  template <class Stored>
  FUSED_GRU_DEVICE void load(const Matrix& weight, int hidden, Staging& staging) {
#pragma unroll 1
    for (int piece = 0; piece < 3 * kStrips; ++piece) {
      stage<Stored>(weight, hidden, piece / kStrips, piece % kStrips * kStrip, staging);
      sync_block();
      // Registers need indices that are known at compile time.
#pragma unroll
      for (int known = 0; known < 3 * kStrips; ++known) {
        if (known != piece) continue;
#pragma unroll
        for (int i = 0; i < kQuads / kStrips; ++i) {
#pragma unroll
          for (int slot = 0; slot < kSlots; ++slot) {
            weights_[known / kStrips][known % kStrips * (kQuads / kStrips) + i][slot] =
                quad(staging.at[own_unit() ^ (slot * kSlotLanes)], i);
          }
        }
      }
      sync_block();
    }
  }

  // Both replicas get the result.
  FUSED_GRU_DEVICE void multiply(const float (&vector)[kWidth], float (&products)[3]) const {
    float sums[3][2] = {};  // six chains hide the latency of a multiply-add
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const Quad values = quad(vector, i);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int gate = 0; gate < 3; ++gate) {
          sums[gate][k % 2] += weights_[gate][i][0].at[k] * values.at[k];
        }
      }
    }
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
      const float sum = sums[gate][0] + sums[gate][1];
      products[gate] = sum + shuffle_xor(sum, 16);
    }
  }

  // `vectors` starts with the gradients of the three recurrent products.
  FUSED_GRU_DEVICE float multiply_transposed(const float (*vectors)[kWidth]) const {
    float sums[kSlots] = {};
#pragma unroll
    for (int gate = 0; gate < 3; ++gate) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const Quad values = quad(vectors[gate], i);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
#pragma unroll
          for (int slot = 0; slot < kSlots; ++slot) {
            sums[slot] += weights_[gate][i][slot].at[k] * values.at[k];
          }
        }
      }
    }
    // Slot s of the lane s * kSlotLanes away belongs to this lane's unit.
    float sum = sums[0];
#pragma unroll
    for (int slot = 1; slot < kSlots; ++slot) sum += shuffle_xor(sums[slot], slot * kSlotLanes);
    return sum + shuffle_xor(sum, 16);
  }

 private:
  // This thread's i-th four values of a vector. The slices interleave, so they hit different banks.
  static FUSED_GRU_DEVICE Quad quad(const float* vector, int i) {
    return reinterpret_cast<const Quad*>(vector)[i * kSlices + threadIdx.x % 32 / kSlotLanes];
  }

  // staging[unit][k] = W[unit][first + k] of one gate's matrix W, or of its transpose.
  template <class Stored>
  static FUSED_GRU_DEVICE void stage(const Matrix& weight, int hidden, int gate, int first,
                                     Staging& staging) {
    constexpr int kColumns = kTransposed ? kWidth : kStrip, kRowStep = kThreads / kColumns;
    constexpr int kCount = kWidth * kStrip / kThreads;
    const int column = threadIdx.x % kColumns, row = threadIdx.x / kColumns;
    const int own_row = row + (kTransposed ? first : 0);
    const int own_column = column + (kTransposed ? 0 : first);
    const int rows_left = own_column < hidden ? hidden - own_row : 0;
    const Stored* next = static_cast<const Stored*>(weight.data) +
                         (gate * hidden + own_row) * weight.pitch + own_column;
    constexpr int kBatch = 16;  // loads in flight
#pragma unroll 1
    for (int done = 0; done < kCount * kRowStep; done += kBatch * kRowStep) {
      uint32_t values[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i, next += kRowStep * weight.pitch) {
        load_if(done + i * kRowStep < rows_left, values[i], next);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int down = row + done + i * kRowStep;
        (kTransposed ? staging.at[column][down] : staging.at[down][column]) =
            value_of<Stored>(values[i]);
      }
    }
  }

  // Left undefined until load() sets them, nvcc 13.0 gives all the pieces the same registers.
  Quad weights_[3][kQuads][kSlots] = {};
};

}  // namespace fused_gru::cuda
