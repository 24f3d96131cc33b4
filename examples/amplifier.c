/* Runs the model of amplifier.py on the float32 samples of standard input, a buffer at a time, and
 * writes the output samples. It reports how long the buffers took. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "amplifier_gru.h"
#include "amplifier_head.h"

enum { kBuffer = 64, kHidden = AMPLIFIER_GRU_HIDDEN_SIZE, kMostTimed = 1 << 20, kRate = 48000 };

/* What an audio callback would do. It allocates nothing. */
static fused_gru_status process(fused_gru_stream* stream, float* samples, int count) {
  float states[kBuffer][kHidden];
  const fused_gru_status status = fused_gru_stream_process(stream, samples, states[0], count);
  for (int i = 0; i < count; ++i) {
    float sum = 0;
    for (int unit = 0; unit < kHidden; ++unit) sum += head[unit] * states[i][unit];
    samples[i] = sum;
  }
  return status;
}

static void check(fused_gru_status status) {
  if (status == FUSED_GRU_OK) return;
  fprintf(stderr, "%s\n", fused_gru_status_message(status));
  exit(1);
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void* a, const void* b) {
  return (*(const float*)a > *(const float*)b) - (*(const float*)a < *(const float*)b);
}

int main(void) {
  fused_gru_model* model;
  fused_gru_stream* stream;
  check(fused_gru_model_create(&amplifier_gru, &model));
  check(fused_gru_stream_create(model, 1, &stream));

  static float times[kMostTimed];
  float samples[kBuffer];
  int timed = 0;
  for (int count; (count = fread(samples, sizeof *samples, kBuffer, stdin)) > 0;) {
    const double start = microseconds();
    check(process(stream, samples, count));
    const double taken = microseconds() - start;
    if (timed < kMostTimed) times[timed++] = taken;
    fwrite(samples, sizeof *samples, count, stdout);
  }
  fused_gru_stream_destroy(stream);
  fused_gru_model_destroy(model);

  if (timed == 0) return 0;
  qsort(times, timed, sizeof *times, ascending);
  fprintf(stderr, "%d buffers of %.0f us: median %.1f us, 99th percentile %.1f us, worst %.1f us\n",
          timed, 1e6 * kBuffer / kRate, times[timed / 2], times[timed * 99 / 100],
          times[timed - 1]);
  return 0;
}
