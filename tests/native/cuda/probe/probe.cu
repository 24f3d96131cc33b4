#include "probe.h"

#include "primitives.h"

namespace fused_gru::cuda {
namespace {

constexpr int kThreads = 64, kInputs = 10, kOutputs = 20;

struct Probe {
  const uint32_t* input;
  uint32_t* output;
  bool has_sm_80;
};

// Inputs: A's four words, B's two, and four floats. tests/test_cuda_primitives.py names the
// outputs.
__global__ void probe_kernel(const Probe probe) {
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t* in = probe.input + thread * kInputs;
  uint32_t* out = probe.output + thread * kOutputs;
  const uint32_t a[] = {in[0], in[1], in[2], in[3]};
  for (int kind = 0; kind < (probe.has_sm_80 ? 3 : 1); ++kind) {
    float c[] = {float_of(in[6]), float_of(in[7]), float_of(in[8]), float_of(in[9])};
    if (kind == 0) mma_float16(c, a, in[4], in[5]);
    if (kind == 1) mma_bfloat16(c, a, in[4], in[5]);
    if (kind == 2) mma_tf32(c, a, in[4], in[5]);
    for (int i = 0; i < 4; ++i) out[4 * kind + i] = bits_of(c[i]);
  }
  const float value = float_of(in[6]);
  out[12] = bits_of(from_float16(to_float16(value)));
  out[13] = uint32_t{to_bfloat16(value)} << 16;
  if (probe.has_sm_80) out[14] = to_tf32(value) & 0xffffe000;
  out[15] = bits_of(fast_exp2(value));
  out[16] = bits_of(fast_reciprocal(value));
  out[17] = bits_of(shuffle_xor(value, 20));

  uint32_t* shared = shared_memory<uint32_t>();
  start_copy_if(true, shared + threadIdx.x, in + 6);
  group_copies();
  wait_copies<0>();
  sync_block();
  out[18] = shared[kThreads - 1 - threadIdx.x];

  wait_grid(arrive_grid());
  out[19] = probe.output[(gridDim.x * kThreads - 1 - thread) * kOutputs + 18];
}

}  // namespace

bool probe(Device device, int blocks, uintptr_t input, uintptr_t output) {
  runtime::attach(device.index);
  const Queue queue{device, nullptr, runtime::limits(device)};
  return launch(queue, probe_kernel, {{blocks, 1, 1}, kThreads, kThreads * sizeof(float), true},
                Probe{reinterpret_cast<const uint32_t*>(input), reinterpret_cast<uint32_t*>(output),
                      queue.limits.architecture >= 80});
}

}  // namespace fused_gru::cuda
