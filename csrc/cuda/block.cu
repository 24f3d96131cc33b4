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

// Parts of a row, which lie `hidden` apart. Each value comes in the word that holds it.
template <int kWidth, class Stored, int kParts>
struct RowCopy {
  uint32_t words[kParts][kWidth];

  FUSED_GRU_DEVICE void start(const Stored* own, int hidden) {
#pragma unroll
    for (int part = 0; part < kParts; ++part, own += hidden)
      start_copy_if(true, &words[part][own_unit()], own);
  }

  // `own` is where this unit lies in any row: rows start on a word.
  FUSED_GRU_DEVICE void read(float (&values)[kParts], const Stored* own, int hidden) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const char* word = reinterpret_cast<const char*>(&words[part][own_unit()]);
      values[part] =
          widen(*reinterpret_cast<const Stored*>(word + place_in_word(own + part % 2 * hidden)));
    }
  }
};

template <int kWidth, class Stored>
union ForwardMemory {
  typename RegisterWeights<kWidth, false>::Staging staging;
  struct {
    float operand[2][kWidth];
    RowCopy<kWidth, Stored, kGates> inputs[2][kBurst];
    float gates[kBurst][kSlots][kWidth];
  } loop;
};

template <int kWidth, class Stored>
__global__ void __launch_bounds__(kWidth* kReplicas)
    block_forward(const __grid_constant__ ForwardLayer<float> layer) {
  auto& memory = *shared_memory<ForwardMemory<kWidth, Stored>>();
  auto& shared = memory.loop;
  const Track track = track_of(layer.sequences, blockIdx.x, blockIdx.y);
  const int hidden = layer.hidden, unit = own_unit();
  const Sweep sweep{layer.sequences, track, track.direction == 1, unit < hidden};
  RegisterWeights<kWidth, false> weights;
  weights.template load<Stored>(layer.recurrent[track.direction], hidden, memory.staging);

  const auto fetch = [&](int begin) {
    if (!sweep.real || begin >= track.length) return;
    const Turns turns = sweep.turns(begin);
    turns.each([&](int turn, int origin) {
      shared.inputs[begin / kBurst % 2][turns.place(turn)].start(
          track.saved<Stored>(layer, origin) + unit, hidden);
    });
  };
  fetch(0);
  const int clamped = sweep.real ? unit : 0;
  const Biases<float> biases = biases_of(layer, track.direction, clamped);
  const float mask = track.mask(layer, clamped);
  float state = load<float>(layer.h0, track.direction, track.sequence, clamped);

  for (int begin = 0; begin < track.length; begin += kBurst) {
    const uint32_t starts = sweep.starts(begin);
    group_copies();
    wait_copies<0>();
    sync_block();
    fetch(begin + kBurst);
    const int count = sweep.steps_in(begin);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const bool own = i % kReplicas == own_replica();
      const float previous = starts >> i & 1 ? 0 : state;
      if (own) shared.operand[i % 2][unit] = sweep.real ? previous * mask : 0;
      sync_block();  // the operand is complete
      float inputs[kGates];
      shared.inputs[begin / kBurst % 2][i].read(inputs, static_cast<Stored*>(layer.saved) + unit,
                                                hidden);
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
    Stored* output = track.in<Stored>(layer.output, hidden, unit);
    turns.each([&](int turn, int origin) {
      put(output[origin * layer.output.stride[0]], gates(turn).next_state());
    });
    if (!layer.training) continue;
    turns.each([&](int turn, int origin) {
      gates(turn).write(track.saved<Stored>(layer, origin) + unit, hidden);
    });
  }
  sweep.for_own_padding([&](int step) { store_output<Stored>(layer, track, step, unit, 0.f); });
  if (sweep.real && own_replica() == 0) {
    store(layer.h_n, track.direction, track.sequence, unit, state);
  }
}

template <int kWidth, class Stored>
union BackwardMemory {
  typename RegisterWeights<kWidth, true>::Staging staging;
  struct {
    float grads[kBurst][4][kWidth];  // of the recurrent products, and then of n's sum
    RowCopy<kWidth, Stored, kSlots> gates[2][kBurst];
    RowCopy<kWidth, Stored, 1> incoming[2][kBurst];
  } loop;
};

template <int kWidth, class Stored>
__global__ void __launch_bounds__(kWidth* kReplicas)
    block_backward(const __grid_constant__ BackwardLayer<float> layer) {
  auto& memory = *shared_memory<BackwardMemory<kWidth, Stored>>();
  auto& shared = memory.loop;
  const Track track = track_of(layer.sequences, blockIdx.x, blockIdx.y);
  const int hidden = layer.hidden, unit = own_unit();
  const Sweep sweep{layer.sequences, track, track.direction == 0, unit < hidden};
  RegisterWeights<kWidth, true> weights;
  weights.template load<Stored>(layer.recurrent[track.direction], hidden, memory.staging);

  const Stored* const grad_output = track.in<Stored>(layer.grad_output, hidden, unit);
  const auto fetch = [&](int begin) {
    if (!sweep.real || begin >= track.length) return;
    const Turns turns = sweep.turns(begin);
    turns.each([&](int turn, int origin) {
      shared.gates[begin / kBurst % 2][turns.place(turn)].start(
          track.saved<Stored>(layer, origin) + unit, hidden);
      if (!layer.grad_output.data) return;
      shared.incoming[begin / kBurst % 2][turns.place(turn)].start(
          grad_output + origin * layer.grad_output.stride[0], 0);
    });
  };
  fetch(0);
  const int clamped = sweep.real ? unit : 0;
  const float mask = track.mask(layer, clamped);
  float carry = load<float>(layer.grad_h_n, track.direction, track.sequence, clamped);
  Gradients<float> totals{};

  for (int begin = 0; begin < track.length; begin += kBurst) {
    const uint32_t starts = sweep.starts(begin);
    group_copies();
    wait_copies<0>();
    sync_block();
    fetch(begin + kBurst);
    const auto saved = [&](int i) {
      Activations<float> gates;
      shared.gates[begin / kBurst % 2][i].read(gates.slots,
                                               static_cast<Stored*>(layer.saved) + unit, hidden);
      return gates;
    };
    const auto incoming = [&](int i) {
      float value[1];
      shared.incoming[begin / kBurst % 2][i].read(value, grad_output, 0);
      return layer.grad_output.data ? value[0] : 0;
    };
    const int count = sweep.steps_in(begin);
    Activations<float> gates = saved(0);
    float from_output = incoming(0);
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
      from_output = incoming(next);
      sync_block();  // the gradients are complete
      gates = saved(next);
      const float product = weights.multiply_transposed(shared.grads[i]);
      carry = carried_back(starts >> i & 1, carry, mask, product);
    }
    if (!sweep.real) continue;
    const Turns turns = sweep.turns(begin);
    turns.each([&](int turn, int origin) {
      const auto& own = shared.grads[turns.index(turn)];
      const Gradients<float> grads{own[0][unit], own[1][unit], own[3][unit], own[2][unit]};
      const float operand = saved(turns.index(turn)).slots[kSavedPrevious] * mask;
      put_factors(track.factors<Stored>(layer, origin) + unit, hidden, grads, operand);
      totals = totals + (turns.place(turn) < count ? grads : Gradients<float>{});
    });
  }
  sweep.for_own_padding(
      [&](int step) { put_factors(track.factors<Stored>(layer, step) + unit, hidden, {}, 0.f); });
  const Gradients<float> others{shuffle_xor(totals.reset, 16), shuffle_xor(totals.update, 16),
                                shuffle_xor(totals.candidate, 16),
                                shuffle_xor(totals.recurrent, 16)};
  if (sweep.real && own_replica() == 0) {
    store_totals(layer, track, unit, totals + others);
    store(layer.grad_h0, track.direction, track.sequence, unit, carry);
  }
}

template <int kWidth, class Stored>
void run(const Queue& queue, const ForwardLayer<float>& layer, Launch shape) {
  shape.shared_bytes = sizeof(ForwardMemory<kWidth, Stored>);
  launch(queue, block_forward<kWidth, Stored>, shape, layer);
}

template <int kWidth, class Stored>
void run(const Queue& queue, const BackwardLayer<float>& layer, Launch shape) {
  static_assert(sizeof(BackwardMemory<kWidth, Stored>) <= 64 << 10, "sm_75 has no more");
  shape.shared_bytes = sizeof(BackwardMemory<kWidth, Stored>);
  launch(queue, block_backward<kWidth, Stored>, shape, layer);
}

}  // namespace

template <class Pass>
void run_blocks(const Workspace& workspace, const Pass& layer, int width) {
  const Launch shape{{layer.sequences.batch, layer.directions, 1}, width * kReplicas};
  with_stored_type<float>(workspace.operand_dtype(), [&](auto stored) {
    using Stored = decltype(stored);
    if (width == 32) return run<32, Stored>(workspace.queue, layer, shape);
    if (width == 64) return run<64, Stored>(workspace.queue, layer, shape);
    run<128, Stored>(workspace.queue, layer, shape);
  });
}

template void run_blocks(const Workspace&, const ForwardLayer<float>&, int);
template void run_blocks(const Workspace&, const BackwardLayer<float>&, int);

}  // namespace fused_gru::cuda
