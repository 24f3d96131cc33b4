// A small vector type on the compiler's vector extensions. The kernels are compiled once for each
// instruction set: the compiler's flags set the width, and FUSED_GRU_ISA names the namespace.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/step.h"
#include "core/tensor.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// FUSED_GRU_EMULATE_WIDE gives AVX-512's shapes without its instructions, for tests.
#if defined(FUSED_GRU_EMULATE_WIDE)
constexpr const char* kInstructionSet = "emulated 512-bit";
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX512F__)
#define FUSED_GRU_AVX512
constexpr const char* kInstructionSet = "AVX-512";
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
#define FUSED_GRU_AVX2
constexpr const char* kInstructionSet = "AVX2";
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
#define FUSED_GRU_NEON
constexpr const char* kInstructionSet = "NEON";
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr const char* kInstructionSet = "baseline";
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

#if defined(__FP_FAST_FMA) || defined(__FMA__) || defined(FUSED_GRU_NEON)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// The size of the pieces when `total` is cut evenly into as few as possible of at most `limit`.
constexpr int64_t even_pieces(int64_t total, int64_t limit) {
  return total <= limit ? total : ceil_div(total, ceil_div(total, limit));
}

template <class T>
constexpr int64_t vectors_for(int64_t values) {
  return ceil_div(values, kLanes<T>);
}

// Calls body(0) ... body(N - 1) with compile-time indices, so that arrays stay in registers.
template <class Body, int... I>
FUSED_GRU_INLINE void unrolled(Body&& body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}
template <int N, class Body>
FUSED_GRU_INLINE void unrolled(Body&& body) {
  unrolled(body, std::make_integer_sequence<int, N>{});
}

// A lambda that is not inlined would pass its vectors through memory.
#define FUSED_GRU_LAMBDA __attribute__((always_inline))

// Operations on one register of T.
template <class T>
struct Simd {
  static constexpr int kSize = kLanes<T>;
  static constexpr bool kFloat = std::is_same_v<T, float>;
  using Integer = std::conditional_t<kFloat, int32_t, int64_t>;
  typedef T Register __attribute__((vector_size(kVectorBytes)));
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  typedef Integer Indices __attribute__((vector_size(kVectorBytes)));
  typedef std::make_unsigned_t<Integer> Bits __attribute__((vector_size(kVectorBytes)));

  static FUSED_GRU_INLINE Register broadcast(T value) { return value - Register{}; }
  static FUSED_GRU_INLINE Register load(const T* from) {
    return *reinterpret_cast<const Unaligned*>(from);
  }
  static FUSED_GRU_INLINE void store(T* to, Register value) {
    *reinterpret_cast<Unaligned*>(to) = value;
  }

  // All ones in the first `count` lanes.
  static FUSED_GRU_INLINE Indices first_lanes(int count) {
    Indices lane{};
    for (int i = 0; i < kSize; ++i) lane[i] = i;
    return lane < count;
  }

  // The first `count` values, then zeros. Neither of these touches memory past `count`.
  static FUSED_GRU_INLINE Register load(const T* from, int count) {
#if defined(FUSED_GRU_AVX512)
    if constexpr (kFloat) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
    if constexpr (!kFloat) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(FUSED_GRU_AVX2)
    if constexpr (kFloat) return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
    if constexpr (!kFloat) return _mm256_maskload_pd(from, (__m256i)first_lanes(count));
#else
    Register value{};
    unrolled<kSize>([&](int i) FUSED_GRU_LAMBDA { value[i] = i < count ? from[i] : 0; });
    return value;
#endif
  }
  static FUSED_GRU_INLINE void store(T* to, Register value, int count) {
#if defined(FUSED_GRU_AVX512)
    if constexpr (kFloat) _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
    if constexpr (!kFloat) _mm512_mask_storeu_pd(to, (1u << count) - 1, value);
#else
    // By pieces of 2^k values: AVX2's masked store is microcoded on AMD.
    if (count == kSize) return store(to, value);
    T values[kSize];
    store(values, value);
    int done = 0;
    unrolled<4>([&](auto k) FUSED_GRU_LAMBDA {
      constexpr int kPiece = (kSize / 2) >> k;
      if (count & kPiece) std::memcpy(to + done, values + done, kPiece * sizeof(T));
      done += count & kPiece;
    });
#endif
  }

  // a * b + c. Spelled out, because a compiler may leave a chain of sums unfused.
  static FUSED_GRU_INLINE Register fma(Register a, Register b, Register c) {
#if defined(FUSED_GRU_AVX512)
    if constexpr (kFloat) return _mm512_fmadd_ps(a, b, c);
    if constexpr (!kFloat) return _mm512_fmadd_pd(a, b, c);
#elif defined(FUSED_GRU_AVX2)
    if constexpr (kFloat) return _mm256_fmadd_ps(a, b, c);
    if constexpr (!kFloat) return _mm256_fmadd_pd(a, b, c);
#elif defined(FUSED_GRU_NEON)
    if constexpr (kFloat) return vfmaq_f32(c, a, b);
    if constexpr (!kFloat) return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
  }

  // The compiler turns this into one instruction.
  static FUSED_GRU_INLINE Register sqrt(Register value) {
    for (int i = 0; i < kSize; ++i) value[i] = std::sqrt(value[i]);
    return value;
  }

  // Stops the compiler from loading a value anew for each use.
  static FUSED_GRU_INLINE void keep_in_register([[maybe_unused]] Register& value) {
#if defined(FUSED_GRU_AVX512) || defined(FUSED_GRU_AVX2)
    asm("" : "+v"(value));
#endif
  }

  // NaN passes through: x86's min and max return their second operand if either is NaN.
  static FUSED_GRU_INLINE Register clamp(Register value, T low, T high) {
    const Register a = broadcast(low), b = broadcast(high);
#if defined(FUSED_GRU_AVX512)
    if constexpr (kFloat) return _mm512_maskz_min_ps(-1, b, _mm512_maskz_max_ps(-1, a, value));
    if constexpr (!kFloat) return _mm512_maskz_min_pd(-1, b, _mm512_maskz_max_pd(-1, a, value));
#elif defined(FUSED_GRU_AVX2)
    if constexpr (kFloat) return _mm256_min_ps(b, _mm256_max_ps(a, value));
    if constexpr (!kFloat) return _mm256_min_pd(b, _mm256_max_pd(a, value));
#else
    value = a > value ? a : value;
    return b < value ? b : value;
#endif
  }

  // One of the log2(lanes) stages of a transpose: the even (kOdd = 0) or odd pieces of a, then
  // those of b. The first stages deal values within 128-bit blocks and the later ones deal blocks,
  // so that each is one instruction.
  template <int kDistance, int kOdd>
  static FUSED_GRU_INLINE Register deal(Register a, Register b) {
    return shuffle<Dealt<kDistance, kOdd>>(a, b, std::make_integer_sequence<int, kSize>{});
  }

  // The lower (kUpper = 0) or upper halves of a and b, a lane of each in turn.
  template <int kUpper>
  static FUSED_GRU_INLINE Register zip(Register a, Register b) {
    return shuffle<Zipped<kUpper>>(a, b, std::make_integer_sequence<int, kSize>{});
  }

  // The same halves, that of a before that of b.
  template <int kUpper>
  static FUSED_GRU_INLINE Register halves(Register a, Register b) {
    return shuffle<Halves<kUpper>>(a, b, std::make_integer_sequence<int, kSize>{});
  }

  template <int kDistance = 1>
  static FUSED_GRU_INLINE void transpose(Register (&rows)[kSize]) {
    if constexpr (kDistance < kSize) {
      unrolled<kSize>([&](auto i) FUSED_GRU_LAMBDA {
        if constexpr ((i & kDistance) == 0) {
          const Register a = rows[i], b = rows[i + kDistance];
          rows[i] = deal<kDistance, 0>(a, b);
          rows[i + kDistance] = deal<kDistance, 1>(a, b);
        }
      });
      transpose<2 * kDistance>(rows);
    }
  }

  // Merges the partial sums of 2 * kDistance registers, half in a and half in b. After the last
  // stage, lane i holds the sum of register i.
  template <int kDistance>
  static FUSED_GRU_INLINE Register fold(Register a, Register b) {
    return deal<kDistance, 0>(a, b) + deal<kDistance, 1>(a, b);
  }

  template <int kDistance = 1>
  static FUSED_GRU_INLINE T sum(Register value) {
    if constexpr (kDistance < kSize) {
      return sum<2 * kDistance>(fold<kDistance>(value, value));
    } else {
      return value[0];
    }
  }

 private:
  // These give each lane's source, counting through a and then b.
  template <int kDistance, int kOdd>
  struct Dealt {
    static constexpr int source(int lane) {
      constexpr int kBlock = 16 / sizeof(T);
      const int piece = kDistance < kBlock ? 1 : kBlock, span = kDistance < kBlock ? kBlock : kSize;
      const int from_b = lane % span / (span / 2), index = lane % (span / 2) / piece;
      return from_b * kSize + lane / span * span + (2 * index + kOdd) * piece + lane % piece;
    }
  };
  template <int kUpper>
  struct Zipped {
    static constexpr int source(int lane) { return lane % 2 * kSize + (kUpper * kSize + lane) / 2; }
  };
  template <int kUpper>
  struct Halves {
    static constexpr int source(int lane) {
      return lane + (lane / (kSize / 2) + kUpper) * kSize / 2;
    }
  };

  template <class Order, int... kLane>
  static FUSED_GRU_INLINE Register shuffle(Register a, Register b,
                                           std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Order::source(kLane)...);
#else
    constexpr Indices kSources{Order::source(kLane)...};
    return __builtin_shuffle(a, b, kSources);
#endif
  }
};

// N registers in lockstep. The gate math is one long chain of dependent instructions, and the
// processor looks too short a way ahead to overlap several chains unless they come interleaved.
template <class T, int N>
struct Vec {
  using Register = typename Simd<T>::Register;
  Register at[N];

  Vec() = default;
  FUSED_GRU_INLINE Vec(T value) {
    unrolled<N>([&](int i) FUSED_GRU_LAMBDA { at[i] = Simd<T>::broadcast(value); });
  }

  // The vector whose register i is make(i).
  template <class Make>
  static FUSED_GRU_INLINE Vec from(Make&& make) {
    Vec result;
    unrolled<N>([&](auto i) FUSED_GRU_LAMBDA { result.at[i] = make(i); });
    return result;
  }

  friend FUSED_GRU_INLINE Vec operator+(Vec a, Vec b) {
    return from([&](int i) FUSED_GRU_LAMBDA { return a.at[i] + b.at[i]; });
  }
  friend FUSED_GRU_INLINE Vec operator-(Vec a, Vec b) {
    return from([&](int i) FUSED_GRU_LAMBDA { return a.at[i] - b.at[i]; });
  }
  friend FUSED_GRU_INLINE Vec operator*(Vec a, Vec b) {
    return from([&](int i) FUSED_GRU_LAMBDA { return a.at[i] * b.at[i]; });
  }
  friend FUSED_GRU_INLINE Vec operator/(Vec a, Vec b) {
    return from([&](int i) FUSED_GRU_LAMBDA { return a.at[i] / b.at[i]; });
  }
  friend FUSED_GRU_INLINE Vec fma(Vec a, Vec b, Vec c) {
    return from([&](int i) FUSED_GRU_LAMBDA { return Simd<T>::fma(a.at[i], b.at[i], c.at[i]); });
  }
  friend FUSED_GRU_INLINE Vec clamp(Vec a, T low, T high) {
    return from([&](int i) FUSED_GRU_LAMBDA { return Simd<T>::clamp(a.at[i], low, high); });
  }
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
