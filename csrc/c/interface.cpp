// The functions of fused_gru.h.
#include "c/model.h"

using namespace fused_gru;
using c::array;

struct fused_gru_model {
  std::shared_ptr<const c::Model> shared;
};

struct fused_gru_stream {
  std::shared_ptr<const c::Model> model;
  std::unique_ptr<Stream> stream;
  int64_t batch;

  const PrepackedWeights::Purpose& sizes() const { return model->weights.made_for; }
  Tensor state(const float* data) const {
    return array(data, {3, {sizes().cells, batch, sizes().hidden}}).tensor;
  }
};

namespace {

// Turns exceptions into statuses. Throwing allocates, so a stream's own functions do without.
template <class Body>
fused_gru_status guarded(const Body& body) noexcept {
  try {
    body();
    return FUSED_GRU_OK;
  } catch (fused_gru_status status) {
    return status;
  } catch (const Refusal&) {
    return FUSED_GRU_BAD_VALUE;
  } catch (...) {
    return FUSED_GRU_OUT_OF_MEMORY;
  }
}

// Whether the arrays of a call could exist in any machine's memory.
bool is_possible(const PrepackedWeights::Purpose& sizes, int64_t steps, int64_t batch) {
  constexpr double kMaxValues = 1e11;
  const double width = sizes.inputs + sizes.cells * sizes.hidden;
  return steps >= 0 && batch >= 1 && width * steps * batch <= kMaxValues;
}

}  // namespace

const char* fused_gru_status_message(fused_gru_status status) {
  switch (status) {
    case FUSED_GRU_OK:
      return "no error";
    case FUSED_GRU_NULL_POINTER:
      return "a pointer that is needed is null";
    case FUSED_GRU_BAD_SIZE:
      return "a size or an index is out of range";
    case FUSED_GRU_BAD_VALUE:
      return "a dtype, an option or a weight has an impossible value";
    case FUSED_GRU_BIDIRECTIONAL:
      return "a bidirectional model cannot stream";
    case FUSED_GRU_OUT_OF_MEMORY:
      return "out of memory";
  }
  return "unknown status";
}

fused_gru_status fused_gru_model_create(const fused_gru_config* config, fused_gru_model** model) {
  if (model) *model = nullptr;
  if (!config || !model) return FUSED_GRU_NULL_POINTER;
  return guarded([&] { *model = new fused_gru_model{std::make_shared<c::Model>(*config)}; });
}

void fused_gru_model_destroy(fused_gru_model* model) { delete model; }

fused_gru_status fused_gru_run(const fused_gru_model* model, const float* input, const float* h0,
                               float* output, float* h_n, int64_t steps, int64_t batch) {
  if (!model || !input || !output) return FUSED_GRU_NULL_POINTER;
  const c::Model& own = *model->shared;
  const auto& sizes = own.weights.made_for;
  if (steps < 1 || !is_possible(sizes, steps, batch)) return FUSED_GRU_BAD_SIZE;
  return guarded([&] {
    const Shape leading{2, {steps, batch}}, state{3, {sizes.cells, batch, sizes.hidden}};
    Call call = own.call;
    call.input = array(input, leading.with(sizes.inputs));
    call.hx = array(h0, state);
    Results results;
    results.output = array(output, leading.with(sizes.directions * sizes.hidden));
    results.h_n = array(h_n, state);
    Forward pass;
    attach(results, validate(call, DeviceType::cpu, pass), pass);
    attach(own.weights, own.kernels, call.residual, pass);
    own.kernels.forward(pass);
  });
}

fused_gru_status fused_gru_stream_create(const fused_gru_model* model, int64_t batch,
                                         fused_gru_stream** stream) {
  if (stream) *stream = nullptr;
  if (!model || !stream) return FUSED_GRU_NULL_POINTER;
  const c::Model& own = *model->shared;
  if (own.call.bidirectional) return FUSED_GRU_BIDIRECTIONAL;
  // Its scratch memory is like that of some tens of steps.
  if (!is_possible(own.weights.made_for, 32, batch)) return FUSED_GRU_BAD_SIZE;
  return guarded([&] {
    auto opened = open_stream(own.kernels, own.call, own.weights, batch, 1);
    *stream = new fused_gru_stream{model->shared, std::move(opened), batch};
  });
}

void fused_gru_stream_destroy(fused_gru_stream* stream) { delete stream; }

fused_gru_status fused_gru_stream_process(fused_gru_stream* stream, const float* input,
                                          float* output, int64_t steps) {
  if (!stream || (steps != 0 && (!input || !output))) return FUSED_GRU_NULL_POINTER;
  const auto& sizes = stream->sizes();
  if (!is_possible(sizes, steps, stream->batch)) return FUSED_GRU_BAD_SIZE;
  if (steps > 0 && input == output && sizes.inputs != sizes.hidden) return FUSED_GRU_BAD_VALUE;
  const auto rows = [&](const float* data, int64_t width) {
    return Tensor{const_cast<float*>(data), Dtype::float32, {stream->batch * width, width, 1}};
  };
  stream->stream->process(rows(input, sizes.inputs), rows(output, sizes.hidden), steps);
  return FUSED_GRU_OK;
}

fused_gru_status fused_gru_stream_reset(fused_gru_stream* stream) {
  if (!stream) return FUSED_GRU_NULL_POINTER;
  stream->stream->set_state({});
  return FUSED_GRU_OK;
}

fused_gru_status fused_gru_stream_reset_sequence(fused_gru_stream* stream, int64_t sequence) {
  if (!stream) return FUSED_GRU_NULL_POINTER;
  if (sequence < 0 || sequence >= stream->batch) return FUSED_GRU_BAD_SIZE;
  stream->stream->reset(sequence);
  return FUSED_GRU_OK;
}

fused_gru_status fused_gru_stream_get_state(const fused_gru_stream* stream, float* state) {
  if (!stream || !state) return FUSED_GRU_NULL_POINTER;
  stream->stream->get_state(stream->state(state));
  return FUSED_GRU_OK;
}

fused_gru_status fused_gru_stream_set_state(fused_gru_stream* stream, const float* state) {
  if (!stream || !state) return FUSED_GRU_NULL_POINTER;
  stream->stream->set_state(stream->state(state));
  return FUSED_GRU_OK;
}
