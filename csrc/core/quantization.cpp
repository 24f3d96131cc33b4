#include "core/quantization.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace fused_gru {

Dtype narrowest_dtype(const float* weights, int64_t rows, int64_t inputs, bool takes_features) {
  // With few inputs, rounding errors do not average out, and float32 is as fast.
  if (inputs < 64 || inputs > kMaxInt8Inputs) return Dtype::float32;
  if (!takes_features) return Dtype::int8;

  // A short vector is likely to hold raw features. In a longer one, columns of very different sizes
  // give them away, where training has made up for the sizes of the features.
  std::vector<double> norms(inputs);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < inputs; ++k) norms[k] += std::pow(double{weights[row * inputs + k]}, 2);
  }
  for (double& norm : norms) norm = std::sqrt(norm);
  std::sort(norms.begin(), norms.end());
  const double least = norms.front(), median = norms[inputs / 2], most = norms.back();
  if (inputs >= 128 && most <= 8 * median && median <= 8 * least) return Dtype::int8;

  // float16 has all its digits from 2^-14 to 65504.
  const double least_nonzero = most > 0 ? *std::upper_bound(norms.begin(), norms.end(), 0.0) : 0;
  const bool fits = most <= 65504 && least_nonzero >= 0x1p-14 * std::sqrt(rows);
  return fits ? Dtype::float16 : Dtype::float32;
}

void quantize(const float* weights, int64_t rows, int64_t inputs, int8_t* values, float* scales) {
  for (int64_t row = 0; row < rows; ++row, weights += inputs, values += inputs) {
    float largest = 0;
    for (int64_t k = 0; k < inputs; ++k) largest = std::max(largest, std::abs(weights[k]));
    const double factor = largest > 0 ? 127.0 / largest : 0;
    for (int64_t k = 0; k < inputs; ++k) values[k] = std::lrint(weights[k] * factor);
    scales[row] = largest / 127;
  }
}

}  // namespace fused_gru
