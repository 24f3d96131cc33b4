// A TileShape as the kernels see it: its constants, a thread's places, and where results lie.
#pragma once

#include "access.h"

namespace fused_gru::cuda {

struct Tf32 {
  uint32_t bits;
};

FUSED_GRU_DEVICE void put(Tf32& target, float value) { target.bits = to_tf32(value); }
FUSED_GRU_DEVICE uint32_t bits_of(Tf32 value) { return value.bits; }

// A lane's part of an mma's result: units 2g and 2g + 1, each of sequences 2t and 2t + 1.
using Sums = Vector<float, 4>;

// `Operand` is what the products multiply: Float16, Bfloat16, Tf32, or float for all its bits.
template <class Operand, int kIndex>
struct TileLayout {
  using Element = Operand;
  // Gates and factors in TF32 are stored whole, and left for cuBLAS to round.
  using Stored = std::conditional_t<sizeof(Element) == 2, Element, float>;

  static constexpr TileShape kShape = kTileShapes[kIndex];
  static constexpr Family kFamily = kShape.family;
  static constexpr bool kAlone = kFamily == Family::tile;
  static constexpr int kUnits = kShape.units, kSequences = kShape.sequences;
  static constexpr int kPlaces = kShape.places(), kOctets = kSequences / kOctet;
  static constexpr int kStepsAhead = kShape.steps_ahead();
  static constexpr int kRowTiles = kShape.row_tiles(), kSplits = kShape.splits();
  static constexpr int kOwnItems = kShape.own_items(sizeof(Element));
  static constexpr int kForwardBundle = kShape.bundle_items(sizeof(Element), false);
  static constexpr int kBackwardBundle = kShape.bundle_items(sizeof(Element), true);
  static constexpr int kHeldItems = held_items(std::is_same_v<Element, float>);
  static constexpr int kRowBytes = kUnits * sizeof(Element), kResultBytes = kShape.result_bytes();
  static constexpr int kOwnStatePitch = operand_pitch(kRowBytes);
  static constexpr int kGradientPitch = operand_pitch(3 * kRowBytes);

  // This thread's unit in the block, and the first of its sequences in the team. In a grid the
  // warps go from last to first, so that few sequences leave the first free to work the barrier.
  static FUSED_GRU_DEVICE int number() {
    return threadIdx.x ^ (kFamily == Family::grid ? kTileThreads - 32 : 0);
  }
  static FUSED_GRU_DEVICE int unit() { return number() % kUnits; }
  static FUSED_GRU_DEVICE int column() { return number() / kUnits * kPlaces; }

  // A result is (octets, tiles of rows, 4 pairs of sequences, 8 pairs of units) of Sums. The XOR
  // spreads a warp's stores over the banks. In bytes.
  static FUSED_GRU_DEVICE int sums_offset(int octet, int row_tile, int sequences, int units) {
    return (((octet * kRowTiles + row_tile) * 4 + sequences) * 8 + (units ^ 2 * sequences)) * 16;
  }
  static constexpr int kOctetBytes = kResultBytes / kOctets;

  // Where this lane's Sums go in the first octet.
  static FUSED_GRU_DEVICE int lane_offset(int row_tile) {
    return sums_offset(0, row_tile, threadIdx.x % 4, threadIdx.x % 32 / 4);
  }

  // Where the value of this thread's first place lies.
  static FUSED_GRU_DEVICE int place_offset() {
    return sums_offset(column() / kOctet, unit() / kFragmentRows, column() / 2 % 4,
                       unit() / 2 % 8) +
           (unit() % 2 * 2 + column() % 2) * sizeof(float);
  }

  // For each of a thread's places, adds up kCount results, `kStride` bytes apart, in a fixed order.
  template <int kCount, int kStride>
  static FUSED_GRU_DEVICE void collect(const char* results, int place_offset,
                                       float (&values)[kPlaces]) {
    constexpr int kTogether = kPlaces > 1 ? 2 : 1;
#pragma unroll
    for (int place = 0; place < kPlaces; place += kTogether) {
      // The second pair of sequences follows an even one.
      const char* first = results + (place_offset ^ (place ? sums_offset(0, 0, 1, 0) : 0));
      const auto sum = tree_sum<Vector<float, kTogether>, kCount, kStride>(first);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) values[place + i] = sum.at[i];
    }
  }

 private:
  template <class Values, int kCount, int kStride>
  static FUSED_GRU_DEVICE Values tree_sum(const char* first) {
    if constexpr (kCount == 1) {
      return *reinterpret_cast<const Values*>(first);
    } else {
      Values sum = tree_sum<Values, kCount / 2, kStride>(first);
      const Values rest = tree_sum<Values, kCount / 2, kStride>(first + kCount / 2 * kStride);
#pragma unroll
      for (int i = 0; i < int{sizeof(Values) / sizeof(float)}; ++i) sum.at[i] += rest.at[i];
      return sum;
    }
  }
};

}  // namespace fused_gru::cuda
