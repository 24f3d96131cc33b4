/* Runs the weights of model.h on the floats of standard input, and writes the output.
 *
 *   runner STEPS BATCH
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(int count, char** arguments) {
  if (count != 3) return 2;
  const size_t steps = atoi(arguments[1]), batch = atoi(arguments[2]);
  const size_t inputs = steps * batch * MODEL_INPUT_SIZE;
  const size_t outputs = steps * batch * MODEL_HIDDEN_SIZE * (1 + model.bidirectional);
  float *input = (float*)calloc(inputs, sizeof(float)),
        *output = (float*)calloc(outputs, sizeof(float));
  fused_gru_model* loaded;
  fused_gru_stream* stream;
  if (fread(input, sizeof(float), inputs, stdin) != inputs) return 2;
  if (fused_gru_model_create(&model, &loaded)) return 1;
  if (model.bidirectional) {
    if (fused_gru_run(loaded, input, NULL, output, NULL, steps, batch)) return 1;
  } else if (fused_gru_stream_create(loaded, batch, &stream) ||
             fused_gru_stream_process(stream, input, output, steps)) {
    return 1;
  }
  return fwrite(output, sizeof(float), outputs, stdout) != outputs;
}
