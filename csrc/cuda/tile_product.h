// A block's product on tensor cores: its rows of weight_hh times an operand in shared memory.
//
// Forward, the operand is m*h, which all gates multiply. Backward (`kTransposed`), it has the
// gradients of the block's three recurrent products side by side, and their products add up.
//
// The order of a sum's terms and of a fragment's rows is free. So lane 4g + t takes rows 2g and
// 2g + 1 and words 2t and 2t + 1, which lie together.
#pragma once

#include "tile_layout.h"

namespace fused_gru::cuda {

using Fragment = Vector<uint32_t, 4>;
using Column = Vector<uint32_t, 2>;

// Half of a tf32's last place, in the bits of a float32.
constexpr uint32_t kTf32Half = 0x1000;

// `half` is kTf32Half. If the compiler knew that, it would split the weights before the time loop,
// and need twice the registers for them.
template <class Element>
FUSED_GRU_DEVICE void mma(float (&sums)[4], const Fragment& a, const Column& b,
                          [[maybe_unused]] uint32_t half) {
  if constexpr (std::is_same_v<Element, Float16>) {
    mma_float16(sums, a.at, b.at[0], b.at[1]);
  } else if constexpr (std::is_same_v<Element, Bfloat16>) {
    mma_bfloat16(sums, a.at, b.at[0], b.at[1]);
  } else if constexpr (std::is_same_v<Element, Tf32>) {
    mma_tf32(sums, a.at, b.at[0], b.at[1]);
  } else {
    // Strict float32: each value is a tf32 plus a remainder, and remainder times remainder is below
    // float32's rounding. Tensor cores truncate their sums, so the long sum stays outside them
    // (Ootomo and Yokota, 2022).
    const auto high = [&](uint32_t word) { return (word + half) & 0xffffe000; };
    const auto low = [&](uint32_t word) { return bits_of(float_of(word) - float_of(high(word))); };
    uint32_t highs[4], lows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) highs[i] = high(a.at[i]), lows[i] = low(a.at[i]);
    float part[4] = {};
    mma_tf32(part, lows, high(b.at[0]), high(b.at[1]));
    mma_tf32(part, highs, low(b.at[0]), low(b.at[1]));
    mma_tf32(part, highs, high(b.at[0]), high(b.at[1]));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += part[i];
  }
}

// Forward, a warp keeps to one tile of the block's rows, and takes every kSplits-th bundle of the
// depth. Backward, the team's tiles of rows go round the warps, and each is as deep as the block.
template <class Layout, bool kTransposed>
class TileProduct {
  using Element = typename Layout::Element;
  using Stored = typename Layout::Stored;

 public:
  FUSED_GRU_DEVICE explicit TileProduct(const Tiling& tiling)
      : tiling_(tiling),
        stored_(opaque(tiling.weights + (threadIdx.x / 32 * 3 * 32 + threadIdx.x % 32) * 16)),
        column_(opaque(lane_group() * pitch() + lane_in_group() * sizeof(Column) +
                       (kTransposed ? 0 : split() * kBundleItems * kFragmentBytes))) {}

  // Forward, of this warp.
  static FUSED_GRU_DEVICE int row_tile() { return threadIdx.x / 32 % Layout::kRowTiles; }
  static FUSED_GRU_DEVICE int split() { return threadIdx.x / 32 / Layout::kRowTiles; }

  FUSED_GRU_DEVICE int pitch() const {
    if constexpr (kTransposed) return Layout::kGradientPitch;
    return Layout::kAlone ? Layout::kOwnStatePitch : tiling_.pitch;
  }

  // Each lane keeps the fragments that it will multiply itself, so this needs no barrier.
  FUSED_GRU_DEVICE void load_weights(const Matrix& weight, int hidden, int first_unit) {
    if (!takes_part()) return;
#pragma unroll 1
    for (int item = 0; item < bundles() * kBundleItems; item += 2) {
      Fragment fragments[2][3];
#pragma unroll
      for (int i = 0; i < 2; ++i) read_item(weight, hidden, first_unit, item + i, fragments[i]);
#pragma unroll
      for (int j = 0; j < 2 * 3; ++j) {
        const int i = j / 3, gate = j % 3;
        if (kMayStore && item >= kHeld) stored(item + i, gate) = fragments[i][gate];
        // Registers need indices that are known at compile time.
#pragma unroll
        for (int known = 0; known < kHeld; known += 2) {
          if (known == item) held_[known + i][gate] = fragments[i][gate];
        }
      }
    }
  }

  // Calls finish(number, octet, sums) with a lane's part of each result: of gate `number` forward,
  // and backward of the warp's tile in round `number`.
  template <class Finish>
  FUSED_GRU_DEVICE void multiply(const char* operand, const Finish& finish) const {
    if (!takes_part()) return;
#pragma unroll 1
    for (int octet = 0; octet < Layout::kOctets; octet += kOctetsAtOnce) {
      if (octet > 0 && octet * kOctet >= tiling_.sequences) break;
      multiply_octets(operand + column_ + octet * kOctet * pitch(), octet, finish);
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(Element), kDepth = 8 * kPerWord;
  static constexpr int kBundleItems =
      kTransposed ? Layout::kBackwardBundle : Layout::kForwardBundle;
  static constexpr int kHeldItems = Layout::kHeldItems;
  static constexpr int kHeld =
      Layout::kAlone && kBundleItems < kHeldItems ? kBundleItems : kHeldItems;
  static constexpr int kWarps = Layout::kShape.multiplying_warps();
  // Whether a block can have more items than its registers hold.
  static constexpr int kMostUnits = Layout::kAlone ? Layout::kUnits : kClusterUnits;
  static constexpr bool kMayStore = Layout::kFamily == Family::grid ||
                                    kMostUnits / kDepth * Layout::kRowTiles > kHeldItems* kWarps;
  // Two octets share each read of a stored fragment. Two kinds of kernel lack the registers.
  static constexpr bool kIsTight =
      std::is_same_v<Element, float> ||
      (kTransposed && Layout::kFamily == Family::grid && Layout::kPlaces > 1);
  static constexpr int kOctetsAtOnce = Layout::kOctets > 1 && !kIsTight ? 2 : 1;

  static FUSED_GRU_DEVICE int lane_group() { return threadIdx.x % 32 / 4; }
  static FUSED_GRU_DEVICE int lane_in_group() { return threadIdx.x % 4; }
  static FUSED_GRU_DEVICE bool takes_part() {
    return kWarps == kTileWarps || threadIdx.x < 32 * kWarps;
  }
  FUSED_GRU_DEVICE int bundles() const { return Layout::kAlone ? 1 : tiling_.bundles; }

  // (items past those held, warps, 3 gates, 32 lanes)
  FUSED_GRU_DEVICE Fragment& stored(int item, int gate) const {
    char* first = shared_memory<char>() + stored_ + (item - kHeld) * kWarps * kItemBytes;
    return reinterpret_cast<Fragment*>(first)[gate * 32];
  }

  // Forward, how deep one of the warp's items lies, from its first.
  static FUSED_GRU_DEVICE int depth_of(int bundle, int item) {
    return bundle * Layout::kSplits * kBundleItems + item;
  }

  // Weights past `hidden` are zero.
  static FUSED_GRU_DEVICE void read_item(const Matrix& weight, int hidden, int first_unit, int item,
                                         Fragment (&fragments)[3]) {
    int row = 2 * lane_group(), depth = 2 * kPerWord * lane_in_group();
    if constexpr (kTransposed) {
      row += (item / Layout::kOwnItems * kTileWarps + threadIdx.x / 32) * kFragmentRows;
      depth += first_unit + item % Layout::kOwnItems * kDepth;
    } else {
      row += first_unit + row_tile() * kFragmentRows;
      depth +=
          (split() * kBundleItems + depth_of(item / kBundleItems, item % kBundleItems)) * kDepth;
    }
    const int pitch = weight.pitch * sizeof(Stored);
    const Stored* first =
        moved(static_cast<const Stored*>(weight.data), kTransposed ? depth : row, pitch) +
        (kTransposed ? row : depth);
#pragma unroll
    for (int gate = 0; gate < 3; ++gate, first = moved(first, hidden, pitch)) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        uint32_t word = 0;
#pragma unroll
        for (int part = 0; part < kPerWord; ++part) {
          const int i = j % 2, k = j / 2 * kPerWord + part;
          uint32_t bits = 0;
          load_if(row + i < hidden && depth + k < hidden, bits,
                  moved(first, kTransposed ? k : i, pitch) + (kTransposed ? i : k));
          word |= bits << 16 * part;
        }
        fragments[gate].at[j] = std::is_same_v<Element, Tf32> ? to_tf32(float_of(word)) : word;
      }
    }
  }

  template <class Finish>
  FUSED_GRU_DEVICE void multiply_octets(const char* columns, int octet,
                                        const Finish& finish) const {
    float sums[kOctetsAtOnce][3][4] = {};
    const uint32_t half = std::is_same_v<Element, float> ? opaque(kTf32Half) : 0;
    const auto multiply_bundle = [&](int bundle, const auto& fragment) {
#pragma unroll
      for (int item = 0; item < kBundleItems; ++item) {
#pragma unroll
        for (int gate = 0; gate < 3; ++gate) {
          const int depth = kTransposed ? gate * Layout::kOwnItems + item % Layout::kOwnItems
                                        : depth_of(bundle, item);
          const Fragment a = fragment(bundle * kBundleItems + item, gate);
#pragma unroll
          for (int i = 0; i < kOctetsAtOnce; ++i) {
            const char* b = columns + i * kOctet * pitch() + depth * kFragmentBytes;
            mma<Element>(sums[i][gate], a, *reinterpret_cast<const Column*>(b), half);
          }
        }
        if (kTransposed && (item + 1) % Layout::kOwnItems == 0) {
#pragma unroll
          for (int i = 0; i < kOctetsAtOnce; ++i) {
            Sums total;
#pragma unroll
            for (int k = 0; k < 4; ++k) {
              total.at[k] = sums[i][0][k] + sums[i][1][k] + sums[i][2][k];
              sums[i][0][k] = sums[i][1][k] = sums[i][2][k] = 0;
            }
            finish(bundle * (kBundleItems / Layout::kOwnItems) + item / Layout::kOwnItems,
                   octet + i, total);
          }
        }
      }
    };

    constexpr int kHeldBundles = (kHeld + kBundleItems - 1) / kBundleItems;
#pragma unroll
    for (int bundle = 0; bundle < kHeldBundles; ++bundle) {
      if (bundle > 0 && bundle >= bundles()) break;
      multiply_bundle(bundle, [&](int item, int gate) {
        return item < kHeld ? held_[item % kHeld][gate] : stored(item, gate);
      });
    }
#pragma unroll 1
    for (int bundle = kHeldBundles; kMayStore && bundle < bundles(); ++bundle) {
      multiply_bundle(bundle, [&](int item, int gate) { return stored(item, gate); });
    }
    if constexpr (!kTransposed) {
#pragma unroll
      for (int j = 0; j < kOctetsAtOnce * 3; ++j) {
        const float (&own)[4] = sums[j / 3][j % 3];
        finish(j % 3, octet + j / 3, Sums{{own[0], own[1], own[2], own[3]}});
      }
    }
  }

  const Tiling& tiling_;
  const int stored_, column_;  // this lane's offsets in shared memory and in the operand
  Fragment held_[kHeld][3] = {};
};

}  // namespace fused_gru::cuda
