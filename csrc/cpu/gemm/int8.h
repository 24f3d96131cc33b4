// The number formats of int8. An operand is four values that are neighbours along K.
//
// A weight is scale * w, with a scale for each of B's columns. A value of A is middle + step * q,
// with the middle and step of its row. Both w and q run from -127 to 127, and so
//
//   result = scale * (step * sum(w * q) + middle * sum(w))
//
// Each instruction set forms sum(w * q) exactly. What else that needs follows the operands, in a
// trailer of each row of A and each panel of B.
#pragma once

#include "cpu/gemm/tile.h"
#include "cpu/simd/conversions.h"

namespace fused_gru::cpu::FUSED_GRU_ISA::int8 {

using S = Simd<float>;
using Register = S::Register;
using Integers = S::Indices;
constexpr int kSize = kLanes<float>, kGroup = 4;

enum RowTrailer { kStep, kMiddle };
enum PanelTrailer { kScale, kSum, kTrailer };  // sum(w) is an integer

// A holds q + kOffset.
template <int kOffsetOfA>
struct Format : NativeTile {
  using Value = float;
  using Sums = Integers;
  static constexpr int kOffset = kOffsetOfA;
  static constexpr int64_t kMaxK =
      INT64_MAX;  // K is never cut, since the trailers follow all of it

  static FUSED_GRU_INLINE Integers broadcast(const float* a) {
    return Integers{} + read_bytes<int32_t>(a);
  }
  static FUSED_GRU_INLINE Integers load(const float* b) { return read_bytes<Integers>(b); }
  static FUSED_GRU_INLINE Register values(Sums sums, const float* row, const float* panel) {
    const Integers of_weights = load(panel + kSum * kSize);
    const Register scale = S::load(panel + kScale * kSize);
    // The scale comes first, so that nothing overflows unless the result does.
    return S::fma(__builtin_convertvector(sums - of_weights * kOffset, Register),
                  scale * row[kStep],
                  __builtin_convertvector(of_weights, Register) * scale * row[kMiddle]);
  }
};

// With an instruction that adds four products to a sum. It is assembly, so that no other code is
// compiled for the extension that has it.
#if defined(FUSED_GRU_AVX512) || defined(FUSED_GRU_AVX2)
struct Dot : Format<128> {  // VNNI takes one factor without a sign
  static FUSED_GRU_INLINE Sums multiply_add(Integers a, Integers b, Sums sums) {
#if defined(FUSED_GRU_AVX512)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#endif
    return sums;
  }
};
#elif defined(FUSED_GRU_NEON)
struct Dot : Format<0> {
  // The instruction reads A from one lane. Filling the others would take a turn of its own units.
  static FUSED_GRU_INLINE Integers broadcast(const float* a) {
    Integers first_lane;
    asm("ldr %s0, %1" : "=w"(first_lane) : "m"(*a));
    return first_lane;
  }
  static FUSED_GRU_INLINE Sums multiply_add(Integers a, Integers b, Sums sums) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(b), "w"(a));
    return sums;
  }
};
#endif

// Without one, two products at a time go through 16 bits, where 2 * 127 * 127 fits.
#if defined(FUSED_GRU_AVX512) || defined(FUSED_GRU_AVX2)
struct Pairs : Format<0> {
  static constexpr int kRows = kRegisters / 4, kAccumulators = 2 * kRows;
  static constexpr int kSumsInFlight = 2;

  // vpmaddubsw takes one factor without a sign. With an offset it would saturate, so the signs of A
  // move to B.
  static FUSED_GRU_INLINE Sums multiply_add(Integers a, Integers b, Sums sums) {
#if defined(FUSED_GRU_AVX512)
    const auto x = (__m512i)a, w = (__m512i)b;
    const __m512i signed_w = _mm512_mask_sub_epi8(w, _mm512_movepi8_mask(x), __m512i{}, w);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(x), signed_w);
    return sums + (Integers)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#else
    const auto x = (__m256i)a, w = (__m256i)b;
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(w, x));
    return sums + (Integers)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
  }
};
#elif defined(FUSED_GRU_NEON)
struct Pairs : Format<0> {
  static constexpr int kRows = kRegisters / 4, kAccumulators = 2 * kRows;

  static FUSED_GRU_INLINE Sums multiply_add(Integers a, Integers b, Sums sums) {
    const auto x = (int8x16_t)a, w = (int8x16_t)b;
    const int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(w)), high = vmull_high_s8(x, w);
    return (Sums)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
  }
};
#else
struct Pairs : Format<0> {
  static constexpr int kRows = kRegisters / 4, kAccumulators = 2 * kRows;
  static constexpr int kSumsInFlight = 2;
  typedef int16_t Shorts __attribute__((vector_size(kVectorBytes)));

  static FUSED_GRU_INLINE Sums multiply_add(Integers a, Integers b, Sums sums) {
    const auto odd = [](Integers bytes) FUSED_GRU_LAMBDA { return (Shorts)bytes >> 8; };
    const auto even = [&](Integers bytes) FUSED_GRU_LAMBDA { return odd(bytes << 8); };
    const auto pairs = (Integers)(even(a) * even(b) + odd(a) * odd(b));
    return sums + (pairs << 16 >> 16) + (pairs >> 16);
  }
};
using Dot = Pairs;
#endif

// Spreads each row's values over the 255 levels. A row with NaN or an infinity gives NaN results.
template <int kOffset>
void quantize_rows(Matrix<float> from, int64_t rows, int64_t columns, Matrix<float> to);

// See Gemm::keep_remainders.
template <int kOffset>
bool keep_remainders(Matrix<float> values, int64_t rows, int64_t columns, Matrix<float> operands);

// The four weights of a row at operand `index`, with zeros past its end or the last row.
inline int32_t operand_of(const Rows& weights, int row, int64_t index, int64_t k) {
  const int64_t first = index * kGroup;
  if (row >= weights.count) return 0;
  if (weights.tensor.stride[2] == 1 && first + kGroup <= k) {
    return read_bytes<int32_t>(weights.tensor.at(0, row, first));
  }
  int8_t values[kGroup] = {};
  for (int i = 0; i < kGroup && first + i < k; ++i)
    values[i] = *weights.tensor.at(0, row, first + i);
  return read_bytes<int32_t>(values);
}

void pack_trailer(const Rows& weights, const Tensor& scales, int64_t k, float* trailer);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA::int8
