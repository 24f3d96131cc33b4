// Packs all matrices of a frozen stack, in memory of their own.
#include "cpu/gemm/prepacked.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

GemmFormat format_of(Dtype dtype) {
  return dtype == Dtype::int8       ? GemmFormat::int8
         : dtype == Dtype::float16  ? GemmFormat::float16_weights
         : dtype == Dtype::bfloat16 ? GemmFormat::bfloat16_weights
                                    : GemmFormat::native;
}

template <class T>
PrepackedWeights prepack_as(const Stack& stack, const std::vector<Storage>& storages) {
  const int64_t hidden = stack.hidden;
  PrepackedWeights result{std::vector<PrepackedWeights::Cell>(stack.weights.size()), {}};
  Scratch scratch, temporary;
  Matrix<T> stage;
  temporary.allocate(
      [&] { stage = temporary.matrix<T>(kLanes<T>, stack.inputs + stack.inputs_of(1)); });
  scratch.allocate(
      [&] {
        const auto packed = [&](const Tensor& weights, const Storage& storage, int64_t k) {
          const GemmFormat format = format_of(storage.dtype);
          Prepacked<T> matrix{&gemm_for<T>(format), stack.gates(), hidden, k, {0, hidden}};
          if constexpr (std::is_same_v<T, float>) {
            if (format == GemmFormat::int8 && is_sparse(matrix, weights)) {
              pack_sparse(matrix, weights, storage.scales.tensor, scratch);
              return PrepackedWeights::Matrix{GemmFormat::sparse_int8, matrix.panels.data,
                                              matrix.panels.pitch};
            }
          }
          matrix.allocate(scratch);
          if (matrix.panels) matrix.pack(weights, stage, storage.scales.tensor);
          return PrepackedWeights::Matrix{format, matrix.panels.data, matrix.panels.pitch};
        };
        // In the order in which a step reads them.
        for (size_t i = 0; i < stack.weights.size(); ++i) {
          const Weights& cell = stack.weights[i];
          const int64_t inputs = stack.inputs_of(i / stack.directions);
          result.cells[i].weight_ih = packed(cell.weight_ih, storages[2 * i], inputs);
          result.cells[i].weight_hh = packed(cell.weight_hh, storages[2 * i + 1], hidden);
        }
      },
      true);
  result.memory = scratch.release();
  return result;
}

}  // namespace

PrepackedWeights prepack(const Stack& stack, const std::vector<Storage>& storages) {
  const bool wide = stack.compute_dtype() == Dtype::float64;
  return (wide ? prepack_as<double> : prepack_as<float>)(stack, storages);
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
