// The update scale and the state scale of core/step.h, and their gradients.
#pragma once

#include <vector>

#include "core/zoneout.h"
#include "cpu/layer.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// A 32-bit integer for each lane of T.
template <class T>
struct Words {
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes<T>)));
  typedef int32_t Signed __attribute__((vector_size(4 * kLanes<T>)));
};

// One slice's columns of both scales, a step at a time.
template <class T>
class StepScales {
 public:
  StepScales(Scratch& scratch, const Stack& stack, int64_t sequences, Columns<T> units)
      : stack_(stack), units_(units) {
    if (stack.variant().scales_update) update = scratch.matrix<T>(sequences, units.count);
    if (stack.state_scale) state = scratch.matrix<T>(sequences, units.count);
  }

  Matrix<T> update, state;  // (sequences, units); absent if the stack has no such scale

  void read_update(const Sweep& sweep, int64_t position, int64_t cell) const {
    if (!update) return;
    const Tensor& given = stack_.update_scale.values;
    if (given) read_rows(sweep.rows(given, position, units_.first), units_.count, update);
    apply_zoneout(sweep, position, cell, given ? update : Matrix<T>{}, update);
  }

  void read_state(const Sweep& sweep, int64_t position) const {
    if (!state) return;
    read_rows(sweep.rows(stack_.state_scale.values, position, units_.first), units_.count, state);
  }

  // to = from * zoneout's factors at this step, which are 0 or 1 in training. An absent `from` is
  // all ones. Without zoneout this does nothing.
  void apply_zoneout(const Sweep& sweep, int64_t position, int64_t cell, Matrix<T> from,
                     Matrix<T> to) const {
    if (stack_.zoneout == 0) return;
    using S = Simd<T>;
    using Bits = typename Words<T>::Bits;
    using Signed = typename Words<T>::Signed;
    const auto each_vector = [&](int64_t row, const auto& factor) FUSED_GRU_LAMBDA {
      for (int64_t k = 0; k < units_.count; k += kLanes<T>) {
        S::store(to[row] + k, from ? S::load(from[row] + k) * factor(k) : factor(k));
      }
    };
    const int64_t rows = sweep.alive(position);
    if (!stack_.zoneout_seeds) {
      const auto expected = S::broadcast(1 - stack_.zoneout);
      for (int64_t i = 0; i < rows; ++i) each_vector(i, [&](int64_t) { return expected; });
      return;
    }
    uint64_t seed;
    std::memcpy(&seed, stack_.zoneout_seeds.at(0, 0, cell), sizeof seed);
    const int32_t threshold = zoneout::threshold(stack_.zoneout);
    Bits first_units;
    for (int lane = 0; lane < kLanes<T>; ++lane) first_units[lane] = units_.first + lane;
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t sequence = sweep.sequences.place(sweep.first + i);
      const uint32_t key = zoneout::row_key(seed, sweep.step(position), sequence);
      each_vector(i, [&](int64_t k) FUSED_GRU_LAMBDA {
        const Signed drawn = (Signed)zoneout::draw(key, first_units + static_cast<uint32_t>(k));
        return __builtin_convertvector((drawn >= threshold) & 1, typename S::Register);
      });
    }
  }

 private:
  const Stack& stack_;
  const Columns<T> units_;
};

// The gradient of a scale, which sums over layers and directions, and over the units if they share
// one value. Workers that could touch the same element at once each add into a tensor of their own.
// Those are added up in order after each layer, so the result does not depend on timing.
template <class T>
class ScaleGradient {
 public:
  ScaleGradient(const Stack& stack, const Sequences& sequences, const Scale& result)
      : stack_(stack), sequences_(sequences), result_(result) {
    if (!result) return;
    // The result serves as the total if it has the compute dtype.
    total_ = result.values;
    if (!is_native<T>(total_)) scratch_.allocate([&] { total_ = new_tensor(scratch_); });
    clear(total_);
  }

  explicit operator bool() const { return bool(result_); }

  // Takes room for one layer's workers, and then clears it.
  void carve(Scratch& scratch, const Plan& plan) {
    if (!result_) return;
    per_direction_ = result_.width == 1 ? plan.slices : 1;
    splits_directions_ = plan.split_directions;
    partials_.assign(1, total_);
    while (std::ssize(partials_) < per_direction_ * (1 + splits_directions_)) {
      partials_.push_back(new_tensor(scratch));
    }
  }
  void begin_layer() const {
    for (size_t i = 1; i < partials_.size(); ++i) clear(partials_[i]);
  }

  // Adds one slice's gradients at a step.
  void add(const Sweep& sweep, int64_t position, int direction, int slice, Columns<T> units,
           Matrix<T> grads) const {
    const bool shared = result_.width == 1;
    const Tensor& own = partials_[splits_directions_ * direction * per_direction_ + shared * slice];
    const Rows rows = sweep.rows(own, position, shared ? 0 : units.first);
    for (int64_t i = 0; i < rows.count; ++i) {
      T* const row = static_cast<T*>(rows.tensor.data) + rows.offset(i);
      shared ? void(*row += sum_of(grads[i], units.count)) : add_values(row, grads[i], units.count);
    }
  }

  void end_layer() const {
    for (size_t i = 1; i < partials_.size(); ++i) {
      for_each_row([&](int64_t step, int64_t row) {
        add_values(row_of(total_, step, row), row_of(partials_[i], step, row), result_.width);
      });
    }
  }

  void finish() const {
    if (!result_ || total_.data == result_.values.data) return;
    for_each_row([&](int64_t step, int64_t row) {
      write_rows<T>({row_of(total_, step, row), 0}, result_.width,
                    {result_.values.from(step, row, 0), 1});
    });
  }

 private:
  Tensor new_tensor(Scratch& scratch) const {
    // write_rows reads whole vectors, so the last row needs room after it.
    return sequences_.tensor_on(scratch.take<T>(stack_.rows * result_.width + kLanes<T>),
                                result_.width);
  }

  // A packed sequence's tensors have all their rows at step 0.
  int64_t steps() const { return stack_.packed() ? 1 : stack_.steps; }
  int64_t rows_per_step() const { return stack_.rows / steps(); }

  template <class Body>
  void for_each_row(const Body& body) const {
    for (int64_t step = 0; step < steps(); ++step) {
      for (int64_t row = 0, rows = rows_per_step(); row < rows; ++row) body(step, row);
    }
  }

  void clear(const Tensor& tensor) const {
    for (int64_t step = 0; step < steps(); ++step) {
      zero_rows({tensor.from(step, 0, 0), rows_per_step()}, result_.width);
    }
  }

  static T* row_of(const Tensor& tensor, int64_t step, int64_t row) {
    return reinterpret_cast<T*>(tensor.at(step, row, 0));
  }

  static FUSED_GRU_INLINE void add_values(T* to, const T* from, int64_t count) {
    using S = Simd<T>;
    int64_t k = 0;
    for (; k + kLanes<T> <= count; k += kLanes<T>) {
      S::store(to + k, S::load(to + k) + S::load(from + k));
    }
    if (const int rest = count - k) {
      S::store(to + k, S::load(to + k, rest) + S::load(from + k, rest), rest);
    }
  }

  static FUSED_GRU_INLINE T sum_of(const T* values, int64_t count) {
    using S = Simd<T>;
    typename S::Register sums{};
    int64_t k = 0;
    for (; k + kLanes<T> <= count; k += kLanes<T>) sums += S::load(values + k);
    if (k < count) sums += S::load(values + k, count - k);
    return S::sum(sums);
  }

  const Stack& stack_;
  const Sequences& sequences_;
  const Scale& result_;
  Scratch scratch_;
  Tensor total_;
  std::vector<Tensor> partials_;  // the first is the total itself
  int per_direction_ = 1;
  bool splits_directions_ = false;
};

// What the layers of a backward pass add to.
template <class T>
struct ScaleGradients {
  ScaleGradient<T> update, state;

  template <class Body>
  void each(const Body& body) {
    body(update), body(state);
  }
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
