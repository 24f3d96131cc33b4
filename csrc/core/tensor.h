// Tensors as the core sees them: memory that it borrows from its host.
#pragma once

#include <cstdint>

namespace fused_gru {

enum class Dtype { float16, bfloat16, float32, float64, int64, boolean, int8 };

constexpr int64_t size_of(Dtype dtype) {
  constexpr int64_t kSizes[] = {2, 2, 4, 8, 8, 1, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr bool is_floating(Dtype dtype) { return dtype <= Dtype::float64; }

// Numbered as in DLPack.
enum class DeviceType : int32_t { cpu = 1, cuda = 2 };

struct Device {
  DeviceType type;
  int32_t index;
};

// A tensor seen as three dimensions: one of lower rank takes the last of them. Strides count
// elements and may be zero. `data` is null for an absent or empty tensor.
struct Tensor {
  void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t stride[3] = {0, 0, 0};

  explicit operator bool() const { return data != nullptr; }

  char* at(int64_t i, int64_t j, int64_t k) const {
    return static_cast<char*>(data) +
           (i * stride[0] + j * stride[1] + k * stride[2]) * size_of(dtype);
  }

  // The same tensor with its origin moved to (i, j, k).
  Tensor from(int64_t i, int64_t j, int64_t k) const {
    Tensor moved = *this;
    if (data) moved.data = at(i, j, k);
    return moved;
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace fused_gru
