// The block family, for H <= 128: one block takes one sequence through all its steps, with
// weight_hh in its registers and one barrier a step. It computes in float32 whatever the dtype.
//
// A step takes less time than a read from global memory, so steps go in bursts that touch shared
// memory alone. A burst's inputs arrive while the one before it runs, and its results leave after
// it. A unit's two replicas do that for alternate steps.
#include "registers.h"
#include "unit.h"

namespace fused_gru::cuda {
namespace {

constexpr int kBurst = 8, kTurns = kBurst / kReplicas;

// One replica's steps of a burst. A short burst repeats its last step, because with so few warps to
// hide them, branches cost more than the repeated reads and writes.
struct Turns {
  int count;  // of the burst's steps
  int origins[kTurns];

  FUSED_GRU_DEVICE int place(int turn) const { return turn * kReplicas + own_replica(); }
  FUSED_GRU_DEVICE int index(int turn) const {
    return place(turn) < count ? place(turn) : count - 1;
  }

  // Calls body(turn, origin).
  template <class Body>
  FUSED_GRU_DEVICE void each(const Body& body) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) body(turn, origins[turn]);
  }
};

// One thread's view of the sweep over its sequence.
struct Sweep {
  const Sequences& sequences;
  Track track;
  bool descending;
  bool real;  // whether the thread's unit is below H

  // For the burst at position `begin`, which must exist.
  FUSED_GRU_DEVICE Turns turns(int begin) const {
    Turns own{steps_in(begin), {}};
    own.each([&](int turn, int) { own.origins[turn] = step(begin + own.index(turn)); });
    if (sequences.first_rows) {
      own.each([&](int turn, int step) { own.origins[turn] = sequences.first_rows[step]; });
    }
    return own;
  }

  template <class Body>
  FUSED_GRU_DEVICE void for_own_padding(const Body& body) const {
    if (!real || !is_padded(sequences)) return;
    for (int i = track.length + own_replica(); i < sequences.steps; i += kReplicas) body(i);
  }

  // Bit i tells whether step i of the burst is taken from a zero state.
  FUSED_GRU_DEVICE uint32_t starts(int begin) const {
    if (!sequences.resets.data) return 0;
    const int i = threadIdx.x % kBurst;
    uint32_t bits = (i < steps_in(begin) && track.starts(sequences, step(begin + i))) << i;
#pragma unroll
    for (int lanes = 1; lanes < kBurst; lanes *= 2) bits |= shuffle_xor(bits, lanes);
    return bits;
  }

  FUSED_GRU_DEVICE int steps_in(int begin) const {
    return track.length - begin < kBurst ? track.length - begin : kBurst;
  }
  FUSED_GRU_DEVICE int step(int position) const {
    return step_at(position, track.length, descending);
  }
};

template <int kWidth>
union ForwardMemory {
  typename RegisterWeights<kWidth, false>::Staging staging;
  struct {
    float operand[2][kWidth];
    float inputs[2][kBurst][3][kWidth];
    float gates[kBurst][kSlots][kWidth];
  } loop;
};

template <int kWidth>
__global__ void __launch_bounds__(kWidth* kReplicas)
    block_forward(const __grid_constant__ ForwardLayer<float> layer) {
  auto& memory = *shared_memory<ForwardMemory<kWidth>>();
  auto& shared = memory.loop;
  const Track track = track_of(layer.sequences, blockIdx.x, blockIdx.y);
  const int hidden = layer.hidden, unit = own_unit();
  const Sweep sweep{layer.sequences, track, track.direction == 1, unit < hidden};
  RegisterWeights<kWidth, false> weights;
  weights.load(layer.weights[track.direction].weight_hh, hidden, memory.staging);

  const auto fetch = [&](int begin) {
    if (!sweep.real || begin >= track.length) return;
    const Turns turns = sweep.turns(begin);
    turns.each([&](int turn, int origin) {
      const float* terms = track.saved(layer, origin) + unit;
      auto& target = shared.inputs[begin / kBurst % 2][turns.place(turn)];
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) start_copy(&target[gate][unit], terms + gate * hidden);
    });
  };
  fetch(0);
  const int clamped = sweep.real ? unit : 0;
  const Biases<float> biases = biases_of(layer, track.direction, clamped);
  const float mask = track.mask(layer, clamped);
  float state = load<float>(layer.h0, track.direction, track.sequence, clamped);

  for (int begin = 0; begin < track.length; begin += kBurst) {
    const uint32_t starts = sweep.starts(begin);
    wait_copies();
    sync_block();
    fetch(begin + kBurst);
    const int count = sweep.steps_in(begin);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const bool own = i % kReplicas == own_replica();
      const float previous = starts >> i & 1 ? 0 : state;
      if (own) shared.operand[i % 2][unit] = sweep.real ? previous * mask : 0;
      sync_block();  // the operand is complete
      const auto& terms = shared.inputs[begin / kBurst % 2][i];
      const float inputs[] = {terms[0][clamped], terms[1][clamped], terms[2][clamped]};
      float products[3];
      weights.multiply(shared.operand[i % 2], products);
      const Activations<float> gates = activations_of(inputs, products, biases, previous);
      state = gates.next_state();
      if (own) gates.write(&shared.gates[i][0][unit], kWidth);
    }
    sync_block();
    if (!sweep.real) continue;
    const Turns turns = sweep.turns(begin);
    const auto gates = [&](int turn) {
      return Activations<float>::read(&shared.gates[turns.index(turn)][0][unit], kWidth);
    };
    with_elements<float>(layer.output, [&](auto* data) {
      data += offset_of(layer.output, 0, track.sequence, track.direction * hidden + unit);
      turns.each([&](int turn, int origin) {
        put(data[origin * layer.output.stride[0]], gates(turn).next_state());
      });
    });
    if (!layer.training) continue;
    turns.each([&](int turn, int origin) {
      gates(turn).write(track.saved(layer, origin) + unit, hidden);
    });
  }
  sweep.for_own_padding([&](int step) { store_output(layer, track, step, unit, 0.f); });
  if (sweep.real && own_replica() == 0) {
    store(layer.h_n, track.direction, track.sequence, unit, state);
  }
}

template <int kWidth>
union BackwardMemory {
  typename RegisterWeights<kWidth, true>::Staging staging;
  struct {
    float grads[kBurst][4][kWidth];  // of the recurrent products, and then of n's sum
    float gates[2][kBurst][kSlots][kWidth];
    float incoming[kBurst][kWidth];
  } loop;
};

template <int kWidth>
__global__ void __launch_bounds__(kWidth* kReplicas)
    block_backward(const __grid_constant__ BackwardLayer<float> layer) {
  auto& memory = *shared_memory<BackwardMemory<kWidth>>();
  auto& shared = memory.loop;
  const Track track = track_of(layer.sequences, blockIdx.x, blockIdx.y);
  const int hidden = layer.hidden, unit = own_unit();
  const Sweep sweep{layer.sequences, track, track.direction == 0, unit < hidden};
  RegisterWeights<kWidth, true> weights;
  weights.load(layer.weights[track.direction].weight_hh, hidden, memory.staging);

  // grad_output may have 16 bits, too few for an asynchronous copy. It waits in registers.
  uint32_t incoming[kTurns] = {};
  const auto fetch = [&](int begin) {
    if (!sweep.real || begin >= track.length) return;
    const Turns turns = sweep.turns(begin);
    turns.each([&](int turn, int origin) {
      const float* saved = track.saved(layer, origin) + unit;
      auto& target = shared.gates[begin / kBurst % 2][turns.place(turn)];
#pragma unroll
      for (int part = 0; part < kSlots; ++part)
        start_copy(&target[part][unit], saved + part * hidden);
    });
    if (!layer.grad_output.data) return;
    turns.each([&](int turn, int origin) {
      incoming[turn] =
          load_bits(layer.grad_output, origin, track.sequence, track.direction * hidden + unit);
    });
  };
  fetch(0);
  const int clamped = sweep.real ? unit : 0;
  const float mask = track.mask(layer, clamped);
  float carry = load<float>(layer.grad_h_n, track.direction, track.sequence, clamped);
  Gradients<float> totals{};

  for (int begin = 0; begin < track.length; begin += kBurst) {
    const uint32_t starts = sweep.starts(begin);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      shared.incoming[turn * kReplicas + own_replica()][unit] =
          value_of(layer.grad_output, incoming[turn]);
    }
    wait_copies();
    sync_block();
    fetch(begin + kBurst);
    const auto& saved = shared.gates[begin / kBurst % 2];
    const int count = sweep.steps_in(begin);
    Activations<float> gates = Activations<float>::read(&saved[0][0][clamped], kWidth);
    float from_output = shared.incoming[0][unit];
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      carry += from_output;
      const Gradients<float> grads = gradients_of(gates, carry);
      if (i % kReplicas == own_replica()) {
        shared.grads[i][0][unit] = sweep.real ? grads.reset : 0;
        shared.grads[i][1][unit] = sweep.real ? grads.update : 0;
        shared.grads[i][2][unit] = sweep.real ? grads.recurrent : 0;
        shared.grads[i][3][unit] = grads.candidate;
      }
      const int next = i + 1 < count ? i + 1 : i;
      from_output = shared.incoming[next][unit];
      sync_block();  // the gradients are complete
      gates = Activations<float>::read(&saved[next][0][clamped], kWidth);
      const float product = weights.multiply_transposed(shared.grads[i]);
      carry = carried_back(starts >> i & 1, carry, mask, product);
    }
    if (!sweep.real) continue;
    const Turns turns = sweep.turns(begin);
    with_elements<float>(layer.factors, [&](auto* data) {
      turns.each([&](int turn, int origin) {
        const auto& own = shared.grads[turns.index(turn)];
        const Gradients<float> grads{own[0][unit], own[1][unit], own[3][unit], own[2][unit]};
        const float operand = saved[turns.index(turn)][kSavedPrevious][unit] * mask;
        put_factors(data, layer, track, origin, unit, grads, operand);
        totals = totals + (turns.place(turn) < count ? grads : Gradients<float>{});
      });
    });
  }
  sweep.for_own_padding([&](int step) {
    with_elements<float>(layer.factors,
                         [&](auto* data) { put_factors(data, layer, track, step, unit, {}, 0.f); });
  });
  const Gradients<float> others{shuffle_xor(totals.reset, 16), shuffle_xor(totals.update, 16),
                                shuffle_xor(totals.candidate, 16),
                                shuffle_xor(totals.recurrent, 16)};
  if (sweep.real && own_replica() == 0) {
    store_totals(layer, track, unit, totals + others);
    store(layer.grad_h0, track.direction, track.sequence, unit, carry);
  }
}

template <int kWidth>
void run(const Queue& queue, const ForwardLayer<float>& layer, Launch shape) {
  shape.shared_bytes = sizeof(ForwardMemory<kWidth>);
  launch(queue, block_forward<kWidth>, shape, layer);
}

template <int kWidth>
void run(const Queue& queue, const BackwardLayer<float>& layer, Launch shape) {
  static_assert(sizeof(BackwardMemory<kWidth>) <= 64 << 10, "sm_75 has no more");
  shape.shared_bytes = sizeof(BackwardMemory<kWidth>);
  launch(queue, block_backward<kWidth>, shape, layer);
}

template <class Pass>
void run_at_width(const Queue& queue, const Pass& layer, int width) {
  const Launch shape{{layer.sequences.batch, layer.directions, 1}, width * kReplicas};
  if (width == 32) return run<32>(queue, layer, shape);
  if (width == 64) return run<64>(queue, layer, shape);
  run<128>(queue, layer, shape);
}

}  // namespace

void run_blocks(const Queue& queue, const ForwardLayer<float>& layer, int width) {
  run_at_width(queue, layer, width);
}

void run_blocks(const Queue& queue, const BackwardLayer<float>& layer, int width) {
  run_at_width(queue, layer, width);
}

}  // namespace fused_gru::cuda
