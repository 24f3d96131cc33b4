/* The C library against a plain loop, on bad arguments, and with every allocation counted. It needs
 * no files, so it also runs under an emulator and under the sanitizers. */
#include <fused_gru.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int failures;
#define CHECK(condition) \
  (void)((condition) || (++failures, printf("line %d: %s\n", __LINE__, #condition)))

static volatile long allocations;
#ifdef __GLIBC__
enum { kCountsAllocations = 1 };
#else
enum { kCountsAllocations = 0 };
#endif

#ifdef __SANITIZE_ADDRESS__
void __sanitizer_malloc_hook(const volatile void* block, size_t bytes) {
  (void)block, (void)bytes, ++allocations;
}
#elif defined(__GLIBC__)
/* The library allocates through operator new, which calls this. */
void* __libc_malloc(size_t bytes);
__attribute__((visibility("default"))) void* malloc(size_t bytes) {
  ++allocations;
  return __libc_malloc(bytes);
}
#endif

enum { kLayers = 3 };

typedef struct {
  fused_gru_config config;
  fused_gru_cell cells[kLayers];
} Network;

/* Exactly as large as asked, so that a sanitizer sees any access past the end. */
static float* random_floats(int count, float bound) {
  float* values = malloc(count * sizeof *values);
  for (int i = 0; i < count; ++i) values[i] = bound * (2.0f * rand() / (float)RAND_MAX - 1);
  return values;
}

/* One block of 8 rows by 4 columns in `sparseness` is not zero. */
static fused_gru_matrix random_matrix(int hidden, int columns, int sparseness) {
  float* values = random_floats(3 * hidden * columns, 1 / sqrtf(hidden));
  for (int i = 0; i < 3 * hidden * columns; ++i) {
    if ((i / columns % hidden / 8 + i % columns / 4) % sparseness) values[i] = 0;
  }
  return (fused_gru_matrix){.values = values};
}

static void create_network(Network* network, int inputs, int hidden, int sparseness) {
  for (int i = 0; i < kLayers; ++i) {
    network->cells[i] =
        (fused_gru_cell){random_matrix(hidden, i ? hidden : inputs, sparseness),
                         random_matrix(hidden, hidden, sparseness), random_floats(3 * hidden, 0.3f),
                         i == 1 ? NULL : random_floats(3 * hidden, 0.3f), NULL};
  }
  network->config = (fused_gru_config){
      .input_size = inputs, .hidden_size = hidden, .num_layers = kLayers, .cells = network->cells};
}

static void destroy_network(Network* network) {
  for (const fused_gru_cell* cell = network->cells; cell < network->cells + kLayers; ++cell) {
    free((void*)cell->weight_ih.values), free((void*)cell->weight_hh.values);
    free((void*)cell->bias_ih), free((void*)cell->bias_hh);
  }
}

static double term(fused_gru_matrix weights, const float* bias, int row, const float* x, int size) {
  double sum = bias ? bias[row] : 0;
  for (int k = 0; k < size; ++k)
    sum += (double)((const float*)weights.values)[row * size + k] * x[k];
  return sum;
}

/* torch's GRU, from and to `state`. */
static void plain_loop(const fused_gru_config* config, const float* input, float* state,
                       float* output, int steps, int batch) {
  const int hidden = config->hidden_size;
  for (int row = 0; row < steps * batch; ++row) {
    const float* x = input + row * config->input_size;
    for (int layer = 0, size = config->input_size; layer < kLayers; ++layer, size = hidden) {
      const fused_gru_cell* cell = config->cells + layer;
      float *h = state + (layer * batch + row % batch) * hidden, *next = output + row * hidden;
      for (int unit = 0; unit < hidden; ++unit) {
        double of_x[3], of_h[3];
        for (int gate = 0; gate < 3; ++gate) {
          of_x[gate] = term(cell->weight_ih, cell->bias_ih, gate * hidden + unit, x, size);
          of_h[gate] = term(cell->weight_hh, cell->bias_hh, gate * hidden + unit, h, hidden);
        }
        const double r = 1 / (1 + exp(-of_x[0] - of_h[0])), z = 1 / (1 + exp(-of_x[1] - of_h[1]));
        next[unit] = (1 - z) * tanh(of_x[2] + r * of_h[2]) + z * h[unit];
      }
      x = memcpy(h, next, hidden * sizeof *h);
    }
  }
}

static double decibels(const float* values, const float* exact, int count) {
  double signal = 0, noise = 1e-60;
  for (int i = 0; i < count; ++i) {
    signal += pow(exact[i], 2), noise += pow(values[i] - exact[i], 2);
  }
  return 10 * log10(signal / noise);
}

static void check_results(int batch, int inputs, int hidden, int weights, int sparseness) {
  static const double kLeast[] = {120, 65, 48, 40}, kMost[] = {200, 100, 80, 70}; /* by dtype */
  const int steps = batch == 1 ? 300 : 20;
  const int outputs = steps * batch * hidden, states = kLayers * batch * hidden;
  float *input = random_floats(steps * batch * inputs, 1), *h0 = random_floats(states, 1);
  float *exact = random_floats(outputs, 0), *exact_state = random_floats(states, 0);
  float *whole = random_floats(outputs, 0), *cut = random_floats(outputs, 0);
  float* state = random_floats(states, 0);
  Network network;
  create_network(&network, inputs, hidden, sparseness);
  plain_loop(&network.config, input, memcpy(exact_state, h0, states * sizeof *h0), exact, steps,
             batch);

  fused_gru_model* model;
  fused_gru_stream* stream;
  network.config.weights = weights;
  CHECK(fused_gru_model_create(&network.config, &model) == FUSED_GRU_OK);
  destroy_network(&network);
  CHECK(fused_gru_run(model, input, h0, whole, state, steps, batch) == FUSED_GRU_OK);
  CHECK(decibels(whole, exact, outputs) > kLeast[weights]);
  CHECK(decibels(state, exact_state, states) > kLeast[weights]);
  const long before_creation = allocations;
  CHECK(fused_gru_stream_create(model, batch, &stream) == FUSED_GRU_OK);
  CHECK(!kCountsAllocations || allocations > before_creation); /* or the count proves nothing */
  fused_gru_model_destroy(model);

  const long before_use = allocations;
  CHECK(fused_gru_stream_set_state(stream, h0) == FUSED_GRU_OK);
  CHECK(fused_gru_stream_process(stream, input, whole, steps) == FUSED_GRU_OK);
  fused_gru_stream_set_state(stream, h0);
  for (int done = 0, size = 0; done < steps; done += size++) {
    if (size > steps - done) size = steps - done;
    CHECK(!fused_gru_stream_process(stream, input + done * batch * inputs,
                                    cut + done * batch * hidden, size));
  }
  CHECK(fused_gru_stream_get_state(stream, state) == FUSED_GRU_OK);
  const double accuracy = decibels(whole, exact, outputs);
  CHECK(accuracy > kLeast[weights] && accuracy < kMost[weights]);
  CHECK(decibels(state, exact_state, states) > kLeast[weights]);
  CHECK(memcmp(whole, cut, outputs * sizeof *cut) == 0);

  CHECK(fused_gru_stream_reset_sequence(stream, batch - 1) == FUSED_GRU_OK);
  fused_gru_stream_get_state(stream, h0);
  for (int i = 0; i < states; ++i) CHECK(h0[i] == (i / hidden % batch == batch - 1 ? 0 : state[i]));
  CHECK(fused_gru_stream_reset(stream) == FUSED_GRU_OK);
  fused_gru_stream_get_state(stream, h0);
  for (int i = 0; i < states; ++i) CHECK(h0[i] == 0);
  CHECK(allocations == before_use);

  fused_gru_stream_destroy(stream);
  free(input), free(h0), free(exact), free(exact_state), free(whole), free(cut), free(state);
}

/* Creating a model must fail in this way after one change to a good network. */
#define CHECK_REFUSED(change, status)                          \
  do {                                                         \
    Network changed = network;                                 \
    fused_gru_config* config = &changed.config;                \
    fused_gru_cell* cell = &changed.cells[1];                  \
    fused_gru_model* refused = model;                          \
    config->cells = changed.cells, (void)cell, change;         \
    CHECK(fused_gru_model_create(config, &refused) == status); \
    CHECK(refused == NULL);                                    \
  } while (0)

static void check_bad_models(Network network, fused_gru_model* model) {
  static const int8_t kLowest[48] = {-128};
  static const float kHuge[48] = {1e9f};
  CHECK(fused_gru_model_create(&network.config, NULL) == FUSED_GRU_NULL_POINTER);
  CHECK_REFUSED(config = NULL, FUSED_GRU_NULL_POINTER);
  CHECK_REFUSED(config->cells = NULL, FUSED_GRU_NULL_POINTER);
  CHECK_REFUSED(cell->weight_hh.values = NULL, FUSED_GRU_NULL_POINTER);
  CHECK_REFUSED(cell->weight_hh.dtype = FUSED_GRU_INT8, FUSED_GRU_NULL_POINTER);
  CHECK_REFUSED(cell->gain_hh = kHuge, FUSED_GRU_NULL_POINTER);
  CHECK_REFUSED(config->input_size = 0, FUSED_GRU_BAD_SIZE);
  CHECK_REFUSED(config->hidden_size = -4, FUSED_GRU_BAD_SIZE);
  CHECK_REFUSED(config->hidden_size = INT_MAX, FUSED_GRU_BAD_SIZE);
  CHECK_REFUSED(config->num_layers = INT_MAX, FUSED_GRU_BAD_SIZE);
  CHECK_REFUSED(config->weights = 4, FUSED_GRU_BAD_VALUE);
  CHECK_REFUSED(config->zoneout = NAN, FUSED_GRU_BAD_VALUE);
  CHECK_REFUSED(cell->weight_ih.dtype = -1, FUSED_GRU_BAD_VALUE);
  CHECK_REFUSED((cell->weight_hh = (fused_gru_matrix){kLowest, FUSED_GRU_INT8, kHuge}),
                FUSED_GRU_BAD_VALUE);
  CHECK_REFUSED((cell->weight_hh.values = kHuge, config->weights = FUSED_GRU_FLOAT16),
                FUSED_GRU_BAD_VALUE);
}

static void check_bad_calls(void) {
  Network network;
  fused_gru_model *model, *two_way;
  fused_gru_stream *stream, *refused;
  float input[8] = {1, 2, 3}, output[8], before[kLayers * 4], after[kLayers * 4];
  create_network(&network, 4, 4, 1);
  fused_gru_model_create(&network.config, &model);
  check_bad_models(network, model);

  CHECK(fused_gru_stream_create(NULL, 1, &refused) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_create(model, 1, NULL) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_create(model, 0, &refused) == FUSED_GRU_BAD_SIZE);
  CHECK(fused_gru_stream_create(model, INT64_MAX, &refused) == FUSED_GRU_BAD_SIZE);
  network.config.bidirectional = network.config.num_layers = 1;
  CHECK(fused_gru_model_create(&network.config, &two_way) == FUSED_GRU_OK);
  CHECK(fused_gru_stream_create(two_way, 1, &refused) == FUSED_GRU_BIDIRECTIONAL && !refused);
  CHECK(fused_gru_run(NULL, input, NULL, output, NULL, 1, 1) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_run(model, NULL, NULL, output, NULL, 1, 1) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_run(model, input, NULL, NULL, NULL, 1, 1) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_run(model, input, NULL, output, NULL, 0, 1) == FUSED_GRU_BAD_SIZE);
  CHECK(fused_gru_run(model, input, NULL, output, NULL, INT64_MAX, 2) == FUSED_GRU_BAD_SIZE);

  fused_gru_stream_create(model, 1, &stream);
  fused_gru_stream_process(stream, input, output, 2);
  fused_gru_stream_reset(stream);
  CHECK(!fused_gru_stream_process(stream, input, input, 2) && !memcmp(input, output, sizeof input));
  fused_gru_stream_get_state(stream, before);
  const long before_use = allocations;
  CHECK(fused_gru_stream_process(NULL, input, output, 1) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_process(stream, NULL, output, 1) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_process(stream, input, NULL, 1) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_process(stream, NULL, NULL, 0) == FUSED_GRU_OK);
  CHECK(fused_gru_stream_process(stream, input, output, -1) == FUSED_GRU_BAD_SIZE);
  CHECK(fused_gru_stream_process(stream, input, output, INT64_MAX) == FUSED_GRU_BAD_SIZE);
  CHECK(fused_gru_stream_reset(NULL) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_reset_sequence(NULL, 0) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_reset_sequence(stream, 1) == FUSED_GRU_BAD_SIZE);
  CHECK(fused_gru_stream_reset_sequence(stream, -1) == FUSED_GRU_BAD_SIZE);
  CHECK(fused_gru_stream_get_state(stream, NULL) == FUSED_GRU_NULL_POINTER);
  CHECK(fused_gru_stream_set_state(stream, NULL) == FUSED_GRU_NULL_POINTER);
  CHECK(allocations == before_use);
  CHECK(!fused_gru_stream_get_state(stream, after) && !memcmp(before, after, sizeof after));
  CHECK(strstr(fused_gru_status_message(FUSED_GRU_NULL_POINTER), "null"));

  fused_gru_stream_destroy(stream), fused_gru_stream_destroy(NULL);
  fused_gru_model_destroy(model), fused_gru_model_destroy(two_way), fused_gru_model_destroy(NULL);
  destroy_network(&network);
}

int main(void) {
  for (int weights = FUSED_GRU_FLOAT32; weights <= FUSED_GRU_INT8; ++weights) {
    check_results(1, 1, 65, weights, 1);
    check_results(11, 131, 77, weights, 1);
  }
  check_results(1, 128, 72, FUSED_GRU_INT8, 4);
  check_results(11, 131, 77, FUSED_GRU_INT8, 4);
  check_bad_calls();
  printf("%d failed\n", failures);
  return failures > 0;
}
