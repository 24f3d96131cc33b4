// Products in int8, of frozen weights.
#include "cpu/gemm/int8.h"

#include "core/platform.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

void int8::pack_trailer(const Rows& weights, const Tensor& scales, int64_t k, float* trailer) {
  for (int row = 0; row < kSize; ++row) {
    const bool exists = row < weights.count;
    int32_t sum = 0;
    const auto* values = reinterpret_cast<int8_t*>(weights.tensor.at(0, exists ? row : 0, 0));
    for (int64_t i = 0; exists && i < k; ++i) sum += values[i * weights.tensor.stride[2]];
    const float scale = exists ? read_bytes<float>(scales.at(0, 0, row)) : 0;
    trailer[kScale * kSize + row] = scale;
    write_bytes(trailer + kSum * kSize + row, sum);
  }
}

namespace {

using namespace int8;

constexpr float kLeastReach = 1e-30f;  // from the middle of a row to its ends; keeps 1 / it finite

// The lowest byte of each lane.
FUSED_GRU_INLINE void store_bytes(void* to, Integers lanes) {
#if defined(FUSED_GRU_AVX512)
  write_bytes(to, _mm512_maskz_cvtepi32_epi8(-1, (__m512i)lanes));
#elif defined(FUSED_GRU_AVX2)
  const __m256i halves = _mm256_shuffle_epi8((__m256i)lanes, _mm256_set1_epi32(0x0c080400));
  write_bytes(to, _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(int64_t{4} << 32))[0]);
#else
  typedef int8_t Bytes __attribute__((vector_size(kSize)));
  write_bytes(to, __builtin_convertvector(Narrow::narrow((S::Bits)lanes), Bytes));
#endif
}

// Turns the bits of floats into integer keys that compare as the floats do, or such keys back. NaN
// lies beyond the infinities, so the largest or smallest key of a row shows whether it has one.
template <class Bits>
FUSED_GRU_INLINE Bits ordered(Bits bits) {
  return bits ^ (bits >> 31 & 0x7fffffff);
}

FUSED_GRU_INLINE Integers larger(Integers a, Integers b) { return a > b ? a : b; }

// Lane i of the result is the largest lane of register i.
template <int N, int kDistance = 1>
FUSED_GRU_INLINE Integers largest_lanes(const Integers* registers) {
  if constexpr (kDistance == kSize) {
    return registers[0];
  } else {
    constexpr int kHalf = std::max(N / 2, 1);
    Integers merged[kHalf];
    unrolled<kHalf>([&](int i) FUSED_GRU_LAMBDA {
      const auto a = (Register)registers[2 * i], b = (Register)registers[2 * i + (N > 1)];
      merged[i] =
          larger((Integers)S::deal<kDistance, 0>(a, b), (Integers)S::deal<kDistance, 1>(a, b));
    });
    return largest_lanes<kHalf, 2 * kDistance>(merged);
  }
}

// Several rows go together, because finding a row's range is one long chain of instructions.
template <int kOffset, int kRows>
FUSED_GRU_INLINE void quantize_band(Matrix<float> from, int64_t columns, Matrix<float> to) {
  const int64_t whole = (columns - 1) / kSize * kSize;
  const int rest = columns - whole;
  Register last[kRows];
  Integers
      extremes[2 * kRows];  // for each row the highest values, and the lowest with bits flipped
  unrolled<kRows>([&](int i) FUSED_GRU_LAMBDA {
    last[i] = S::first_lanes(rest) ? S::load(from[i] + whole, rest) : S::broadcast(from[i][0]);
    extremes[2 * i] = extremes[2 * i + 1] = ordered((Integers)last[i]);
  });
  for (int64_t k = 0; k < whole; k += kSize) {
    unrolled<kRows>([&](int i) FUSED_GRU_LAMBDA {
      const Integers keys = ordered((Integers)S::load(from[i] + k));
      Integers &high = extremes[2 * i], &low = extremes[2 * i + 1];
      high = larger(high, keys), low = low < keys ? low : keys;
    });
  }
  unrolled<kRows>([&](int i) FUSED_GRU_LAMBDA { extremes[2 * i + 1] = ~extremes[2 * i + 1]; });
  // Flipping all bits of a key negates its float. Halving first keeps the sums from overflowing.
  const Register halves = (Register)ordered(largest_lanes<2 * kRows>(extremes)) / 2;
  const Register high = S::deal<1, 0>(halves, halves), minus_low = S::deal<1, 1>(halves, halves);
  const Register reach = S::clamp(high + minus_low, kLeastReach, INFINITY), factor = 127 / reach;
  const Register middle = (high - minus_low) + (reach - reach);  // NaN with an infinity
  unrolled<kRows>([&](auto i) FUSED_GRU_LAMBDA {
    constexpr int kLane = i / 2 * 4 + i % 2;  // where `deal` has put row i
    const auto store = [&](int64_t k, Register values) FUSED_GRU_LAMBDA {
      // Adding this rounds to an integer, and leaves it in the lowest bits.
      constexpr float kShift = (3 << 22) + kOffset;
      const Register levels = S::clamp((values - middle[kLane]) * factor[kLane], -127, 127);
      store_bytes(to[i] + k / kGroup, (Integers)(levels + kShift));
    };
    for (int64_t k = 0; k < whole; k += kSize) store(k, S::load(from[i] + k));
    store(whole, last[i]);
    float* const trailer = to[i] + ceil_div(columns, kGroup);
    trailer[kStep] = reach[kLane] * (1.0f / 127);
    trailer[kMiddle] = middle[kLane];
  });
}

void pack_panel(const Rows& weights, const Tensor& scales, int64_t k, Matrix<float>, float* panel) {
  for (int64_t index = 0; index < ceil_div(k, kGroup); ++index) {
    for (int row = 0; row < kSize; ++row) write_bytes(panel++, operand_of(weights, row, index, k));
  }
  pack_trailer(weights, scales, k, panel);
}

template <class Format>
constexpr Gemm<float> kGemm{.group = kGroup,
                            .trailer = kTrailer,
                            .multiply = Tiles<Format>::multiply,
                            .pack_panel = pack_panel,
                            .convert_along = quantize_rows<Format::kOffset>,
                            .keep_remainders = keep_remainders<Format::kOffset>};

}  // namespace

template <int kOffset>
void int8::quantize_rows(Matrix<float> from, int64_t rows, int64_t columns, Matrix<float> to) {
  constexpr int kBand = std::min(4, kSize / 2);
  int64_t i = 0;
  for (; i + kBand <= rows; i += kBand) {
    quantize_band<kOffset, kBand>(from.from(i, 0), columns, to.from(i, 0));
  }
  for (; i < rows; ++i) quantize_band<kOffset, 1>(from.from(i, 0), columns, to.from(i, 0));
}

template <int kOffset>
bool int8::keep_remainders(Matrix<float> values, int64_t rows, int64_t columns,
                           Matrix<float> operands) {
  const auto trailer_of = [&](int64_t row) { return operands[row] + ceil_div(columns, kGroup); };
  const auto raised_level = [&](int64_t row, int k) -> uint8_t {  // q + 128
    return reinterpret_cast<const uint8_t*>(operands[row])[k] ^ (128 - kOffset);
  };
  // A few large values crowd the rest into a few levels. Normally distributed values lie about 35
  // levels from their mean, on average.
  constexpr int kLeastSpread = 12;
  const int count = columns;
  const auto is_crowded = [&](int64_t row) {
    int sum = 0, spread = 0;
    for (int k = 0; k < count; ++k) sum += raised_level(row, k);
    const uint8_t mean = sum / count;
    for (int k = 0; k < count; ++k) spread += std::abs(raised_level(row, k) - mean);
    return spread < kLeastSpread * count && trailer_of(row)[kStep] > kLeastReach;
  };
  int64_t first = 0;
  while (first < rows && !is_crowded(first)) ++first;
  if (first == rows) return false;
  for (int64_t row = 0; row < rows; ++row) {
    const float step = trailer_of(row)[kStep], middle = trailer_of(row)[kMiddle];
    const bool kept = row >= first && is_crowded(row);
    for (int k = 0; k < count; ++k) {
      values[row][k] = kept ? values[row][k] - middle - step * (raised_level(row, k) - 128) : 0;
    }
  }
  return true;
}

template bool int8::keep_remainders<0>(Matrix<float>, int64_t, int64_t, Matrix<float>);
template bool int8::keep_remainders<128>(Matrix<float>, int64_t, int64_t, Matrix<float>);
template void int8::quantize_rows<0>(Matrix<float>, int64_t, int64_t, Matrix<float>);
template void int8::quantize_rows<128>(Matrix<float>, int64_t, int64_t, Matrix<float>);

constinit const Gemm<float> kInt8Gemms[2] = {kGemm<Pairs>, kGemm<Dot>};

bool has_int8_dot() {
#if defined(FUSED_GRU_AVX512)
  return platform::features().avx512_int8_dot;
#else
  return !std::is_same_v<Dot, Pairs> && platform::features().int8_dot;
#endif
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
