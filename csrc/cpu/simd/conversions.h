// The number formats that tensors are stored in, to and from registers. Memory may be unaligned.
#pragma once

#include "core/tensor.h"
#include "cpu/simd/vector.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

template <class V>
FUSED_GRU_INLINE V read_bytes(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FUSED_GRU_INLINE void write_bytes(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

template <class T>
struct Plain {
  using Stored = T;
  using Register = typename Simd<T>::Register;

  static FUSED_GRU_INLINE Register load(const void* from) { return read_bytes<Register>(from); }
  static FUSED_GRU_INLINE void store(void* to, Register values) { write_bytes(to, values); }
};

// What the 16-bit formats share. Their conversions round to nearest even, and form no denormal
// float, which a kernel would flush.
struct Narrow {
  using Stored = uint16_t;
  using Register = Simd<float>::Register;
  using Bits = Simd<float>::Bits;
  using Signed = Simd<float>::Indices;
  typedef Stored Halves __attribute__((vector_size(kVectorBytes / 2)));

  // Spelled out, because GCC would take each half of the register on its own.
  static FUSED_GRU_INLINE Bits widen(Halves halves) {
#if defined(FUSED_GRU_AVX512)
    return (Bits)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)halves);
#elif defined(FUSED_GRU_AVX2)
    return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#elif defined(FUSED_GRU_NEON)
    return (Bits)vmovl_u16((uint16x4_t)halves);
#else
    return __builtin_convertvector(halves, Bits);
#endif
  }
  static FUSED_GRU_INLINE Halves narrow(Bits bits) { return __builtin_convertvector(bits, Halves); }
};

struct Bfloat16 : Narrow {
  static FUSED_GRU_INLINE Register load(const void* from) {
    return (Register)(widen(read_bytes<Halves>(from)) << 16);
  }
  static FUSED_GRU_INLINE void store(void* to, Register values) {
    const Bits bits = (Bits)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    write_bytes(to, narrow(values != values ? 0x7fc0 : rounded));
  }
};

struct Float16 : Narrow {
#if defined(FUSED_GRU_AVX512)
  static FUSED_GRU_INLINE Register load(const void* from) {
    return _mm512_maskz_cvtph_ps(-1, (__m256i)read_bytes<Halves>(from));
  }
  static FUSED_GRU_INLINE void store(void* to, Register values) {
    write_bytes(to, (Halves)_mm512_maskz_cvtps_ph(-1, values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(FUSED_GRU_AVX2)
  static FUSED_GRU_INLINE Register load(const void* from) {
    return _mm256_cvtph_ps((__m128i)read_bytes<Halves>(from));
  }
  static FUSED_GRU_INLINE void store(void* to, Register values) {
    write_bytes(to, (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(FUSED_GRU_NEON)
  static FUSED_GRU_INLINE Register load(const void* from) {
    return vcvt_f32_f16((float16x4_t)read_bytes<Halves>(from));
  }
  static FUSED_GRU_INLINE void store(void* to, Register values) {
    write_bytes(to, (Halves)vcvt_f16_f32(values));
  }
#else
  static constexpr int32_t kRebias = (127 - 15) << 23;

  static FUSED_GRU_INLINE Register load(const void* from) {
    const Bits bits = widen(read_bytes<Halves>(from));
    const Signed size = (Signed)(bits & 0x7fff);
    const Signed normal = (size << 13) + kRebias + ((size >= 0x7c00) & kRebias);
    const Signed subnormal = (Signed)(__builtin_convertvector(size, Register) * 0x1p-24f);
    return (Register)((bits & 0x8000) << 16 | (Bits)(size < 0x400 ? subnormal : normal));
  }
  static FUSED_GRU_INLINE void store(void* to, Register values) {
    const Signed size = (Signed)values & 0x7fffffff;
    const Signed normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    // Beside 0.5 a float has the spacing of a subnormal half, so the addition does the rounding.
    const Signed subnormal = (Signed)((Register)size + 0.5f) - 0x3f000000;
    const Signed number = size < 0x38800000 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
    write_bytes(
        to, narrow(((Bits)values >> 16 & 0x8000) | (Bits)(size > 0x7f800000 ? 0x7e00 : number)));
  }
#endif
};

// Calls body(format) for a tensor's dtype, in kernels that compute in T.
template <class T, class Body>
FUSED_GRU_INLINE void with_format([[maybe_unused]] Dtype dtype, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::bfloat16) return body(Bfloat16{});
    if (dtype == Dtype::float16) return body(Float16{});
  }
  body(Plain<T>{});
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
