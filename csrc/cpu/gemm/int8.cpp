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
    trailer[kScaledSum * kSize + row] = scale * sum;
    write_bytes(trailer + kOffsetSum * kSize + row, 128 * sum);
  }
}

namespace {

using namespace int8;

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
                            .convert_along = quantize_rows<Format::kOffset>};

}  // namespace

constinit const Gemm<float> kInt8Gemms[2] = {kGemm<Pairs>, kGemm<Dot>};

bool has_int8_dot() {
#if defined(FUSED_GRU_AVX512)
  return __builtin_cpu_supports("avx512vnni");
#else
  return !std::is_same_v<Dot, Pairs> && platform::has_int8_dot();
#endif
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
