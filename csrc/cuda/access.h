// How kernels read and write tensors. The dtypes of the caller's tensors are told apart at run
// time, by branches that a whole launch takes alike, so that they do not multiply the kernels.
// `Stored` is the type of the saved gates and the factors.
#pragma once

#include <type_traits>

#include "layer.h"
#include "primitives.h"

#define FUSED_GRU_DEVICE __device__ __forceinline__

namespace fused_gru::cuda {

struct Float16 {
  uint16_t bits;
};

struct Bfloat16 {
  uint16_t bits;
};

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

// In bytes.
template <class Stored>
FUSED_GRU_DEVICE int place_in_word(const Stored* value) {
  return sizeof(Stored) == 2 ? reinterpret_cast<uintptr_t>(value) & 2 : 0;
}

// The address `count * bytes` further on.
template <class T>
FUSED_GRU_DEVICE T* moved(T* pointer, int count, int bytes) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + int64_t{count} * bytes);
}

FUSED_GRU_DEVICE float widen(Float16 value) { return from_float16(value.bits); }
FUSED_GRU_DEVICE float widen(Bfloat16 value) { return float_of(uint32_t{value.bits} << 16); }
FUSED_GRU_DEVICE float widen(float value) { return value; }
FUSED_GRU_DEVICE double widen(double value) { return value; }

FUSED_GRU_DEVICE void put(Float16& target, float value) { target.bits = to_float16(value); }
FUSED_GRU_DEVICE void put(Bfloat16& target, float value) { target.bits = to_bfloat16(value); }
FUSED_GRU_DEVICE void put(float& target, float value) { target = value; }
FUSED_GRU_DEVICE void put(double& target, double value) { target = value; }

// Calls body(value) on the host, with a value of the type that a pass stores its gates in.
template <class T, class Body>
void with_stored_type(Dtype dtype, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::float16) return body(Float16{});
    if (dtype == Dtype::bfloat16) return body(Bfloat16{});
  }
  body(T{});
}

// Calls body(pointer) with the data of a tensor under its own type.
template <class T, class Body>
FUSED_GRU_DEVICE void with_elements(const Tensor& array, const Body& body) {
  if constexpr (std::is_same_v<T, double>) {
    body(static_cast<double*>(array.data));
  } else if (array.dtype == Dtype::float32) {
    body(static_cast<float*>(array.data));
  } else if (array.dtype == Dtype::float16) {
    body(static_cast<Float16*>(array.data));
  } else {
    body(static_cast<Bfloat16*>(array.data));
  }
}

FUSED_GRU_DEVICE int64_t offset_of(const Tensor& tensor, int i, int j, int k) {
  return i * tensor.stride[0] + j * tensor.stride[1] + k * tensor.stride[2];
}

template <class T>
FUSED_GRU_DEVICE T load(const Tensor& tensor, int i, int j, int k, T absent = 0) {
  T value = absent;
  if (tensor.data) {
    const int64_t offset = offset_of(tensor, i, j, k);
    with_elements<T>(tensor, [&](auto* data) { value = widen(data[offset]); });
  }
  return value;
}

template <class T>
FUSED_GRU_DEVICE void store(const Tensor& tensor, int i, int j, int k, T value) {
  if (!tensor.data) return;
  const int64_t offset = offset_of(tensor, i, j, k);
  with_elements<T>(tensor, [&](auto* data) { put(data[offset], value); });
}

// A load in two halves. Converting waits for the memory, so a prefetch leaves that for later.
FUSED_GRU_DEVICE uint32_t bits_of(Float16 value) { return value.bits; }
FUSED_GRU_DEVICE uint32_t bits_of(Bfloat16 value) { return value.bits; }

template <class Stored>
FUSED_GRU_DEVICE float value_of(uint32_t bits) {
  if constexpr (std::is_same_v<Stored, float>) {
    return float_of(bits);
  } else {
    return widen(Stored{static_cast<uint16_t>(bits)});
  }
}

// Clamped, because nothing checks lengths while a graph is captured or replayed.
FUSED_GRU_DEVICE int length_of(const Tensor& lengths, int sequence, int steps) {
  if (!lengths.data) return steps;
  const int64_t length = static_cast<const int64_t*>(lengths.data)[sequence * lengths.stride[2]];
  return length < 0 ? 0 : length > steps ? steps : static_cast<int>(length);
}

FUSED_GRU_DEVICE int origin_of(const Sequences& sequences, int step) {
  return sequences.first_rows ? sequences.first_rows[step] : step;
}

// Whether a sequence has rows past its length.
FUSED_GRU_DEVICE bool is_padded(const Sequences& sequences) { return !sequences.first_rows; }

// One sequence in one direction.
struct Track {
  int sequence, direction, length;

  // Not zero if this step is taken from a zero state.
  FUSED_GRU_DEVICE uint32_t start_flag(const Sequences& sequences, int step) const {
    const int marked = step + direction;
    if (!sequences.resets.data || step < 0 || marked >= length) return 0;
    const auto* flags = static_cast<const uint8_t*>(sequences.resets.data);
    return flags[offset_of(sequences.resets, 0, marked, sequence)];
  }

  FUSED_GRU_DEVICE bool starts(const Sequences& sequences, int step) const {
    return start_flag(sequences, step) != 0;
  }

  // Its row among those of both directions.
  template <class T>
  FUSED_GRU_DEVICE int64_t row(const Layer<T>& layer, int origin) const {
    return int64_t{direction * layer.rows} + (origin * layer.sequences.rows_per_origin + sequence);
  }

  template <class Stored, class T>
  FUSED_GRU_DEVICE Stored* saved(const Layer<T>& layer, int origin) const {
    return static_cast<Stored*>(layer.saved) + row(layer, origin) * layer.saved_width;
  }

  template <class Stored, class T>
  FUSED_GRU_DEVICE Stored* factors(const BackwardLayer<T>& layer, int origin) const {
    return static_cast<Stored*>(layer.factors.data) + row(layer, origin) * layer.factors.pitch;
  }

  // A unit's value at origin 0 of the output, or of its gradient.
  template <class Stored>
  FUSED_GRU_DEVICE Stored* in(const Tensor& output, int hidden, int unit) const {
    return static_cast<Stored*>(output.data) +
           offset_of(output, 0, sequence, direction * hidden + unit);
  }

  // Its row in an array of shape (D, B, width).
  template <class T>
  FUSED_GRU_DEVICE T* own(const Layer<T>& layer, T* array, int width) const {
    return array + (int64_t{direction} * layer.sequences.batch + sequence) * width;
  }

  template <class T>
  FUSED_GRU_DEVICE T mask(const Layer<T>& layer, int unit) const {
    return load<T>(layer.masks, direction, sequence, unit, 1);
  }
};

FUSED_GRU_DEVICE Track track_of(const Sequences& sequences, int sequence, int direction) {
  return {sequence, direction, length_of(sequences.lengths, sequence, sequences.steps)};
}

// The step at a position of a sweep over `steps` steps.
FUSED_GRU_DEVICE int step_at(int position, int steps, bool descending) {
  return descending ? steps - 1 - position : position;
}

}  // namespace fused_gru::cuda
