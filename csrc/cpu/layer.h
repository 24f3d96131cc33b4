// What the forward and backward pass of one layer have in common.
#pragma once

#include <optional>
#include <utility>

#include "cpu/gemm/weights.h"
#include "cpu/layer_norm.h"
#include "cpu/planner.h"
#include "cpu/sequences.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

inline Machine this_machine(int threads = host::thread_count()) {
  return {.threads = threads,
          .vector_bytes = kVectorBytes,
          .tile_rows = NativeTile::kRows,
          .l2_bytes = platform::l2_bytes(),
          .has_bfloat16 = has_bfloat16_gemm(),
          .fast_bfloat16 = has_fast_bfloat16_gemm(),
          .has_int8_dot = has_int8_dot()};
}

// One step's rows of core/saved.h, in the order of Sequences. Absent in inference.
template <class T>
struct Saved {
  Striped<T> rows = {};
  int64_t slot_pitch = 0;
  Matrix<T> variances = {};  // batch norm's: a row for each gate

  explicit operator bool() const { return bool(rows); }
  FUSED_GRU_INLINE Striped<T> operator[](int slot) const {
    return {rows ? rows.data + slot * slot_pitch : nullptr, rows.pitch, rows.stripe_pitch,
            rows.first};
  }
  bool has_stripes() const { return rows.stripe_pitch != kStripeWidth; }
  // The same, with simpler addresses for a loop that knows that there are no stripes.
  template <bool kUnstriped>
  FUSED_GRU_INLINE auto view(int slot) const {
    if constexpr (kUnstriped) {
      return Matrix<T>{rows.data + rows.first + slot * slot_pitch, rows.pitch};
    } else {
      return (*this)[slot];
    }
  }
  SavedNorm<T> norm(int gate) const {
    const Matrix<T> scales{(*this)[kSavedScales].data, rows.pitch};
    return {(*this)[kSavedNormalised + gate],
            variances ? variances.from(gate, 0) : scales.from(0, gate)};
  }

  // Some units of the first `count` rows.
  Prefetch prefetch(int64_t count, int64_t units) const {
    constexpr int64_t kSize = sizeof(T);
    if (!rows) return {};
    const char* start = reinterpret_cast<const char*>(rows.at(0, 0));
    if (has_stripes()) {
      return {start, ceil_div(units, kStripeWidth), count * rows.pitch * kSize,
              rows.stripe_pitch * kSize};
    }
    if (units == slot_pitch) return {start, 1, count * rows.pitch * kSize};
    return {start, count * rows.pitch / slot_pitch, units * kSize, slot_pitch * kSize};
  }
};

// With few rows the processor's own prefetching is enough, unless another core has the lines.
inline int fewest_prefetching_rows(const Plan& plan) {
  return plan.workers() > 1 ? kPrefetchingRows : NativeTile::kRows;
}

// For a step's product, whose result has `columns`: prefetch some units of the saved rows, and of
// the rows of the output or its gradient, that the gates touch next.
template <class T>
FUSED_GRU_INLINE Hints step_hints(int64_t position, Saved<T> saved, const Rows& output,
                                  int64_t units, int64_t columns) {
  const int64_t slots = saved ? saved.rows.pitch / saved.slot_pitch : 0;
  const int rate = ceil_div(16 * units, columns);
  return {.backwards = position % 2 == 1,
          .memory = {saved.prefetch(output.count, units), output.prefetch(units)},
          .rates = {static_cast<int>(slots * rate), rate}};
}

template <class T>
struct Layer {
  const Stack& stack;
  const Sequences& sequences;
  int64_t index;
  Tensor input;  // sequence tensor
  // This layer's rows of core/saved.h; absent in inference.
  Matrix<T> saved = {}, saved_steps = {};
  bool striped = false;

  int64_t inputs() const { return stack.inputs_of(index); }
  int64_t cell(int direction) const { return index * stack.directions + direction; }
  // From some unit on.
  FUSED_GRU_INLINE Saved<T> saved_at(int direction, const Sweep& sweep, int64_t position,
                                     int64_t unit) const {
    if (!saved || stack.states_only) return {};
    T* const own = saved[direction * stack.rows];
    const int64_t slot_pitch = striped ? kStripeWidth : stack.hidden;
    const int64_t pitch = striped ? kSavedScales * kStripeWidth : saved.pitch;
    const int64_t step = direction * stack.saved_steps + sweep.step(position);
    return {.rows = {own + sweep.first_row(position) * pitch, pitch,
                     striped ? stack.rows * pitch : kStripeWidth, unit},
            .slot_pitch = slot_pitch,
            .variances = {saved_steps.from(step, unit).data, stack.hidden}};
  }

  // The previous states of a step from some unit on, if they are all that is saved.
  Rows states_at(int direction, const Sweep& sweep, int64_t position, int64_t unit) const {
    T* const first = saved.at(direction * stack.rows + sweep.first_row(position), unit);
    return {{first, kDtype<T>, {0, saved.pitch, 1}}, sweep.alive(position)};
  }

  // Whether backward copies a matrix into panels.
  bool packs(const Plan& plan, Tensor Weights::* matrix, int64_t columns) const {
    const auto usable = [&](int direction) {
      return BackwardWeights<T>::reads_in_place(stack.weights[cell(direction)].*matrix, columns);
    };
    return plan.prepacked || !usable(0) || !usable(stack.directions - 1);
  }

  Plan plan(bool backward, const PrepackedWeights* prepacked = nullptr) const {
    return choose_plan(problem(backward, prepacked), this_machine());
  }

  Problem problem(bool backward, const PrepackedWeights* prepacked) const {
    const Tensor& weight_hh = stack.weights[cell(0)].weight_hh;
    return {.steps = sequences.length(0),
            .batch = stack.batch,
            .rows = sequences.rows(),
            .inputs = inputs(),
            .hidden = stack.hidden,
            .directions = stack.directions,
            .reset_after = stack.reset_after,
            .norm = stack.norm,
            .backward = backward,
            .value_bytes = sizeof(T),
            .gates = stack.gates(),
            .usable_in_place = backward
                                   ? BackwardWeights<T>::reads_in_place(weight_hh, stack.hidden)
                                   : is_readable<T>(weight_hh, stack.hidden),
            // Rounding would carry sums across the kink of ReLU, where the gradient jumps.
            .bfloat16_products = stack.bfloat16_products() && !stack.variant().relu,
            .prepacked = prepacked ? &prepacked->cells[cell(0)] : nullptr};
  }
};

// A vector of 3H values as a matrix with one row for each gate.
inline Tensor by_gates(Tensor vector, int64_t hidden) {
  vector.stride[1] = hidden * vector.stride[2];
  return vector;
}

// Reads a vector of 3H values into one row, as [r | z | n] of the given units, each padded.
template <class T>
void read_gates(const Stack& stack, const Tensor& vector, Columns<T> units, T* row) {
  const Tensor gates = by_gates(vector, stack.hidden).from(0, 0, units.first);
  read_rows<T>({gates, stack.gates()}, units.count, {row, units.padded()});
}

// Reads a cell's biases in the same way, and moves all of b_hh that r does not multiply into b_ih.
template <class T>
void read_biases(const Stack& stack, int64_t cell, Columns<T> units, T* bias_ih, T* bias_hh) {
  read_gates(stack, stack.weights[cell].bias_ih, units, bias_ih);
  read_gates(stack, stack.weights[cell].bias_hh, units, bias_hh);
  const int64_t moved = (stack.gates() - stack.reset_after) * units.padded();
  for (int64_t i = 0; i < moved; ++i) bias_ih[i] += std::exchange(bias_hh[i], 0);
}

// Calls body(unit) on units of core/step.h that cover the rows of a step. The plain variant, saved
// without stripes, gets a loop of its own without the others' branches.
template <template <class, class, bool> class Unit, class T, class StepRows, class Body>
FUSED_GRU_INLINE void for_each_unit(const StepRows& rows, const Body& body) {
  const auto loop = [&](auto plain) FUSED_GRU_LAMBDA {
    // The lambda copies the rows, so that the compiler need not reload them after each store.
    elementwise<T>(rows.count, rows.units, [=](auto at) FUSED_GRU_LAMBDA {
      const Unit<T, decltype(at), decltype(plain)::value> unit{rows, at};
      body(unit);
    });
  };
  rows.variant.is_plain() && !rows.saved.has_stripes() ? loop(std::true_type{})
                                                       : loop(std::false_type{});
}

// forward.cpp: writes the layer's output and its part of h_n.
template <class T>
void forward_layer(const Forward& pass, const Layer<T>& layer, const Tensor& output);

// stream.cpp: see InstructionSet.
std::unique_ptr<Stream> open_stream(const Forward& pass, int threads);

template <class T>
struct ScaleGradients;

// backward.cpp: writes `grad_input`, if present, and the layer's other gradients.
template <class T>
void backward_layer(const Backward& pass, const Layer<T>& layer, const Tensor& grad_output,
                    const Tensor& grad_input, ScaleGradients<T>& grad_scales);

template <class T>
SingleStep single_step_of(const Forward& pass) {
  return {
      pass.batch,
      pass.inputs,
      pass.hidden,
      pass.layers,
      pass.gates(),
      sizeof(T),
      pass.prepacked ? std::optional(pass.prepacked->cells.back().weight_hh.format) : std::nullopt};
}

// single_step.cpp: a plan, if the call is one plain step of a few sequences. With it, inference
// takes the whole stack at once.
template <class T>
std::optional<Plan> single_step_plan(const Forward& pass);
template <class T>
void single_step(const Forward& pass, const Plan& plan);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
