// The C library as a contender: a stream, or whole sequences for a model with two directions.
// `--peer` takes other libraries with these two functions, whose `prepare` returns 0 if it can.
#include <fused_gru.h>

#include <cmath>
#include <deque>
#include <random>
#include <vector>

namespace {

fused_gru_model* model;
fused_gru_stream* stream;
std::vector<float> input, output;
int steps, batch;
std::mt19937 generator;

// With this share of its blocks of 8 rows by 4 columns not zero.
std::vector<float> random_matrix(int rows, int columns, float bound, double density = 1) {
  std::vector<float> values(rows * columns);
  std::uniform_real_distribution<float> uniform(-bound, bound);
  for (int top = 0; top < rows; top += 8) {
    for (int left = 0; left < columns; left += 4) {
      if (!std::bernoulli_distribution(density)(generator)) continue;
      for (int i = top; i < std::min(top + 8, rows); ++i) {
        for (int k = left; k < std::min(left + 4, columns); ++k) {
          values[i * columns + k] = uniform(generator);
        }
      }
    }
  }
  return values;
}

}  // namespace

extern "C" int prepare(int steps_, int batch_, int inputs, int hidden, int layers, int directions,
                       int dtype, double density) {
  fused_gru_stream_destroy(stream), stream = nullptr;
  fused_gru_model_destroy(model);
  steps = steps_, batch = batch_;
  input = random_matrix(steps * batch, inputs, 1);
  output.resize(steps * batch * directions * hidden);
  std::deque<std::vector<float>> arrays;
  const auto weights = [&](int columns, double share) {
    const float bound = 1 / std::sqrt(hidden);
    return arrays.emplace_back(random_matrix(3 * hidden, columns, bound, share)).data();
  };
  std::vector<fused_gru_cell> cells(layers * directions);
  for (int i = 0; i < layers * directions; ++i) {
    cells[i].weight_ih.values = weights(i < directions ? inputs : directions * hidden, density);
    cells[i].weight_hh.values = weights(hidden, density);
    cells[i].bias_ih = weights(1, 1), cells[i].bias_hh = weights(1, 1);
  }
  const fused_gru_config config{inputs, hidden, layers, cells.data(), dtype, directions == 2};
  if (const auto status = fused_gru_model_create(&config, &model)) return status;
  return directions == 2 ? FUSED_GRU_OK : fused_gru_stream_create(model, batch, &stream);
}

extern "C" void run(int calls) {
  while (calls-- > 0) {
    stream ? fused_gru_stream_process(stream, input.data(), output.data(), steps)
           : fused_gru_run(model, input.data(), nullptr, output.data(), nullptr, steps, batch);
  }
}
