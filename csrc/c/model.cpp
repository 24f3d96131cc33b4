#include "c/model.h"

#include <algorithm>
#include <cmath>

#include "core/quantization.h"

namespace fused_gru::c {
namespace {

Dtype dtype_of(int constant) {
  constexpr Dtype kDtypes[] = {Dtype::float32, Dtype::float16, Dtype::bfloat16, Dtype::int8};
  require(constant >= 0 && constant < std::ssize(kDtypes), FUSED_GRU_BAD_VALUE);
  return kDtypes[constant];
}

// A matrix as the core packs it, with the memory of its values if they were quantized here.
struct Converted {
  Argument values;
  Storage storage;
  std::vector<int8_t> integers = {};
  std::vector<float> scales = {};
};

Converted convert(const fused_gru_matrix& matrix, int64_t rows, int64_t inputs, Dtype wanted,
                  bool takes_features) {
  const Dtype dtype = dtype_of(matrix.dtype);
  require(matrix.values && (matrix.scales || dtype != Dtype::int8), FUSED_GRU_NULL_POINTER);
  const Shape shape{2, {rows, inputs}}, per_row{1, {rows}};
  Converted result{array(matrix.values, shape, dtype), {dtype, array(matrix.scales, per_row)}};
  if (dtype != Dtype::float32 || wanted == dtype) return result;

  const auto* weights = static_cast<const float*>(matrix.values);
  const float most = wanted == Dtype::float16 ? 65519 : 3.38e38;  // what rounds to a finite number
  const auto fits = [&](float weight) { return std::abs(weight) <= most; };
  require(std::all_of(weights, weights + rows * inputs, fits), FUSED_GRU_BAD_VALUE);
  result.storage.dtype =
      wanted == Dtype::int8 ? narrowest_dtype(weights, rows, inputs, takes_features) : wanted;
  if (result.storage.dtype != Dtype::int8) return result;
  result.integers.resize(rows * inputs), result.scales.resize(rows);
  quantize(weights, rows, inputs, result.integers.data(), result.scales.data());
  result.values = array(result.integers.data(), shape, Dtype::int8);
  result.storage.scales = array(result.scales.data(), per_row);
  return result;
}

}  // namespace

Argument array(const void* data, const Shape& shape, Dtype dtype) {
  if (!data) return {};
  Argument argument = dense(shape, dtype, {DeviceType::cpu, 0});
  argument.tensor.data = const_cast<void*>(data);
  return argument;
}

Model::Model(const fused_gru_config& config) {
  const int64_t hidden = config.hidden_size, directions = config.bidirectional ? 2 : 1;
  // Far beyond any real GRU. They catch a size that was never set before its arrays are read.
  constexpr int64_t kMaxWidth = 1 << 16, kMaxLayers = 1 << 10;
  require(std::min({config.input_size, config.hidden_size, config.num_layers}) >= 1 &&
              std::max(config.input_size, config.hidden_size) <= kMaxWidth &&
              config.num_layers <= kMaxLayers,
          FUSED_GRU_BAD_SIZE);
  require(config.cells, FUSED_GRU_NULL_POINTER);
  call.frozen = call.mixed_dtypes = true;
  call.bidirectional = config.bidirectional;
  call.reset_after = !config.reset_before;
  call.coupled_gates = config.coupled_gates;
  call.residual = config.residual;
  call.nonlinearity = config.relu ? Nonlinearity::relu : Nonlinearity::tanh;
  call.zoneout = config.zoneout;
  call.norm = config.cells[0].gain_hh ? Norm::layer : Norm::none;

  const int64_t rows = (call.coupled_gates ? 2 : 3) * hidden;
  std::vector<Converted> matrices;
  std::vector<Storage> storages;
  const auto add_matrix = [&](const fused_gru_matrix& given, int64_t inputs, bool takes_features) {
    matrices.push_back(convert(given, rows, inputs, dtype_of(config.weights), takes_features));
    call.weights.push_back(matrices.back().values);
    storages.push_back(matrices.back().storage);
  };
  const auto add_vector = [&](const float* given) {
    std::vector<float>& own = vectors.emplace_back(rows);
    if (given) std::copy_n(given, rows, own.begin());
    call.weights.push_back(array(own.data(), {1, {rows}}));
  };
  for (int64_t i = 0; i < config.num_layers * directions; ++i) {
    const fused_gru_cell& cell = config.cells[i];
    const bool first = i < directions;
    require(bool(cell.gain_hh) == (call.norm == Norm::layer), FUSED_GRU_NULL_POINTER);
    add_matrix(cell.weight_ih, first ? config.input_size : directions * hidden, first);
    add_matrix(cell.weight_hh, hidden, false);
    add_vector(cell.bias_ih);
    add_vector(cell.bias_hh);
    if (cell.gain_hh) add_vector(cell.gain_hh);
  }
  weights = prepack(kernels, call, storages);
  for (Argument& weight : call.weights) {
    if (weight.rank == 2) weight.tensor.data = nullptr;
  }
}

}  // namespace fused_gru::c
