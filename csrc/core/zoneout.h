// Zoneout's random choices. Each is a hash of a cell's seed, the step, the sequence and the unit,
// so no mask is stored: backward makes the same choices again, and so does fused_gru/_zoneout.py.
#pragma once

#include "core/step.h"

namespace fused_gru::zoneout {

// 2^32 over the golden ratio. Its multiples spread evenly over the 32-bit integers.
constexpr uint32_t kSpread = 0x9e3779b9;

// A bijection in which each bit of the result depends on all bits. `Bits` is uint32_t, or a vector.
template <class Bits>
FUSED_GRU_INLINE Bits mix(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x21f0aaadu;
  bits = (bits ^ bits >> 15) * 0x735a2d97u;
  return bits ^ bits >> 15;
}

// `sequence` is the place in the call's batch.
FUSED_GRU_INLINE uint32_t row_key(uint64_t seed, uint32_t step, uint32_t sequence) {
  const uint32_t low = seed, high = seed >> 32;
  return mix(mix(low + step * kSpread) ^ (high + sequence * kSpread));
}

// Uniform over 24 bits. A unit keeps its state where this is below threshold().
template <class Bits>
FUSED_GRU_INLINE Bits draw(uint32_t row_key, Bits unit) {
  return mix(unit * kSpread + row_key) >> 8;
}

constexpr int32_t threshold(double probability) { return probability * (1 << 24) + 0.5; }

}  // namespace fused_gru::zoneout
