#include "core/frozen.h"

#include <algorithm>

#include "core/instruction_sets.h"
#include "core/quantization.h"

namespace fused_gru {
namespace {

// The weights of a call, on a step of `batch` sequences whose input has no memory.
Forward pass_of(Call call, int64_t batch) {
  if (call.weights.size() < 2 || call.weights[0].rank != 2) throw Refusal("there are no weights");
  const bool wide = call.weights[1].tensor.dtype == Dtype::float64;
  Call step;
  static_cast<Options&>(step) = call;
  step.input = {3, {1, batch, call.weights[0].shape[1]}, {DeviceType::cpu, 0}, {}};
  step.input.tensor.dtype = wide ? Dtype::float64 : Dtype::float32;
  step.weights = std::move(call.weights);
  step.bias = call.bias, step.bidirectional = call.bidirectional;
  step.frozen = step.mixed_dtypes = true;
  Forward pass;
  validate(step, DeviceType::cpu, pass);
  return pass;
}

void check_int8(const Tensor& values, int64_t rows, int64_t k) {
  if (k > kMaxInt8Inputs) throw Refusal("an int8 matrix has too many columns");
  for (int64_t row = 0; row < rows; ++row) {
    const auto* first = reinterpret_cast<const int8_t*>(values.at(0, row, 0));
    int8_t least = 0;
    for (int64_t i = 0; i < k; ++i) least = std::min(least, first[i * values.stride[2]]);
    if (least < -127) throw Refusal("int8 weights must lie between -127 and 127");
  }
}

}  // namespace

PrepackedWeights prepack(const InstructionSet& kernels, const Call& call,
                         const std::vector<Storage>& storages) {
  const Forward pass = pass_of(call, 1);
  if (storages.size() != 2 * pass.weights.size()) throw Refusal("each matrix needs a storage");
  const int64_t rows = pass.gates() * pass.hidden;
  for (size_t i = 0; i < storages.size(); ++i) {
    const Weights& cell = pass.weights[i / 2];
    const Tensor& values = i % 2 ? cell.weight_hh : cell.weight_ih;
    const auto& [dtype, scales] = storages[i];
    for (const Dtype exact : {Dtype::int8, Dtype::float64}) {
      if ((dtype == exact) != (values.dtype == exact))
        throw Refusal("a matrix has the wrong dtype");
    }
    if (dtype != Dtype::int8) continue;
    if (scales.rank != 1 || scales.shape[0] != rows || scales.tensor.dtype != Dtype::float32 ||
        scales.device.type != DeviceType::cpu) {
      throw Refusal("an int8 matrix needs a float32 scale for each row");
    }
    check_int8(values, rows, i % 2 ? pass.hidden : pass.inputs_of(i / 2 / pass.directions));
  }
  PrepackedWeights weights = kernels.prepack(pass, storages);
  weights.made_for = PrepackedWeights::Purpose::of(kernels, pass);
  return weights;
}

std::vector<Storage> storages_as_given(const Call& call, const std::vector<Argument>& scales) {
  const Forward pass = pass_of(call, 1);
  std::vector<Storage> storages;
  auto next = scales.begin();
  for (const Weights& cell : pass.weights) {
    for (const Dtype dtype : {cell.weight_ih.dtype, cell.weight_hh.dtype}) {
      storages.push_back(
          {dtype, dtype == Dtype::int8 && next < scales.end() ? *next++ : Argument{}});
    }
  }
  return storages;
}

void attach(const PrepackedWeights& weights, const Backend& kernels, bool residual, Forward& pass) {
  if (weights.made_for != PrepackedWeights::Purpose::of(kernels, pass)) {
    throw Refusal("the weights were packed for another layer or instruction set");
  }
  if (pass.norm == Norm::batch) throw Refusal("batch norm must be folded into frozen weights");
  pass.prepacked = &weights;
  pass.residual = residual;
}

std::unique_ptr<Stream> open_stream(const InstructionSet& kernels, const Call& call,
                                    const PrepackedWeights& weights, int64_t batch, int threads) {
  if (call.bidirectional) throw Refusal("a stream has one direction");
  if (batch < 1 || threads < 1) throw Refusal("a stream needs a sequence and a thread");
  Forward pass = pass_of(call, batch);
  attach(weights, kernels, call.residual, pass);
  return kernels.open_stream(pass, threads);
}

}  // namespace fused_gru
