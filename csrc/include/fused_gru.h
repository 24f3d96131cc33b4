/* A trained GRU on the CPU, from C99 or C++, with neither Python nor torch.
 *
 *   fused_gru_model* model;
 *   fused_gru_stream* stream;
 *   fused_gru_model_create(&config, &model);      FrozenGRU.write_header writes a config
 *   fused_gru_stream_create(model, 1, &stream);
 *   fused_gru_stream_process(stream, input, output, 64);      for each buffer
 *   fused_gru_stream_destroy(stream);
 *   fused_gru_model_destroy(model);
 *
 * T is steps, B batch, I inputs, H hidden units, L layers and D directions. Arrays are contiguous,
 * with the last index varying fastest, and need no alignment beyond their type's. No function
 * throws, prints or starts a thread, and one that fails changes nothing.
 */
#ifndef FUSED_GRU_H
#define FUSED_GRU_H

#include <stdint.h>

#if defined(_WIN32) && defined(FUSED_GRU_BUILDING)
#define FUSED_GRU_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define FUSED_GRU_API __attribute__((visibility("default")))
#else
#define FUSED_GRU_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum fused_gru_status {
  FUSED_GRU_OK = 0,
  FUSED_GRU_NULL_POINTER,  /* a pointer that is needed is null */
  FUSED_GRU_BAD_SIZE,      /* a size or an index is out of range */
  FUSED_GRU_BAD_VALUE,     /* an unknown dtype, a weight that its dtype cannot hold, or the like */
  FUSED_GRU_BIDIRECTIONAL, /* a model with two directions cannot stream: see fused_gru_run */
  FUSED_GRU_OUT_OF_MEMORY
} fused_gru_status;

/* A constant string that describes a status. */
FUSED_GRU_API const char* fused_gru_status_message(fused_gru_status status);

enum { FUSED_GRU_FLOAT32 = 0, FUSED_GRU_FLOAT16, FUSED_GRU_BFLOAT16, FUSED_GRU_INT8 };

typedef struct fused_gru_matrix {
  const void*
      values; /* floats, the bits of 16-bit floats as uint16_t, or int8_t from -127 to 127 */
  int dtype;  /* one of the four above */
  const float* scales; /* for int8, one for each row: a weight is its value times that */
} fused_gru_matrix;

/* One layer in one direction, in torch's layout. Rows go by gate: reset, update, candidate. With
 * coupled gates there is no update gate, and 3H is 2H. */
typedef struct fused_gru_cell {
  fused_gru_matrix weight_ih; /* (3H, I) in the first layer, and (3H, D*H) above it */
  fused_gru_matrix weight_hh; /* (3H, H) */
  const float* bias_ih;       /* (3H), or null */
  const float* bias_hh;       /* (3H), or null */
  const float* gain_hh;       /* (3H) for layer norm, in every cell; or null in every cell */
} fused_gru_cell;

/* Zeros in the fields after `cells` give torch's GRU. docs/variants.md defines the options. */
typedef struct fused_gru_config {
  int input_size, hidden_size, num_layers;
  const fused_gru_cell* cells; /* L*D, each reverse direction after its forward one */
  int weights; /* the dtype that float32 matrices are converted to, as by `freeze` */
  int bidirectional, reset_before, coupled_gates, residual, relu;
  double zoneout;
} fused_gru_config;

/* Weights, packed for this processor. Any number of threads may use one model at once. */
typedef struct fused_gru_model fused_gru_model;

/* Copies all that it needs of the config and its arrays. On failure `*model` is null. */
FUSED_GRU_API fused_gru_status fused_gru_model_create(const fused_gru_config* config,
                                                      fused_gru_model** model);

/* Streams keep their weights, so they may outlive the model. Null is ignored. */
FUSED_GRU_API void fused_gru_model_destroy(fused_gru_model* model);

/* Runs whole sequences, from `input` (T, B, I) to `output` (T, B, D*H). The initial and final
 * states are (L*D, B, H); a null `h0` is zeros, and a null `h_n` is not written. No two arrays may
 * overlap. Unlike a stream, this allocates. */
FUSED_GRU_API fused_gru_status fused_gru_run(const fused_gru_model* model, const float* input,
                                             const float* h0, float* output, float* h_n,
                                             int64_t steps, int64_t batch);

/* B sequences and their state, which starts at zero. One thread at a time may use a stream. Between
 * its creation and its end, no function of it allocates, locks or calls the system. */
typedef struct fused_gru_stream fused_gru_stream;

/* On failure `*stream` is null. */
FUSED_GRU_API fused_gru_status fused_gru_stream_create(const fused_gru_model* model, int64_t batch,
                                                       fused_gru_stream** stream);

/* Null is ignored. */
FUSED_GRU_API void fused_gru_stream_destroy(fused_gru_stream* stream);

/* Takes the next steps, from `input` (T, B, I) to `output` (T, B, H). T may be 0. The two may be
 * the same array if I equals H, and must not overlap otherwise. How a signal is cut into calls
 * changes no bit of the output. */
FUSED_GRU_API fused_gru_status fused_gru_stream_process(fused_gru_stream* stream,
                                                        const float* input, float* output,
                                                        int64_t steps);

/* Zero the state of all sequences, or of the one with this index. */
FUSED_GRU_API fused_gru_status fused_gru_stream_reset(fused_gru_stream* stream);
FUSED_GRU_API fused_gru_status fused_gru_stream_reset_sequence(fused_gru_stream* stream,
                                                               int64_t sequence);

/* Copy the state, (L, B, H), out of the stream or into it. */
FUSED_GRU_API fused_gru_status fused_gru_stream_get_state(const fused_gru_stream* stream,
                                                          float* state);
FUSED_GRU_API fused_gru_status fused_gru_stream_set_state(fused_gru_stream* stream,
                                                          const float* state);

#ifdef __cplusplus
}
#endif

#endif
