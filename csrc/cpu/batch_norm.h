// Batch norm in training, over the live sequences of one step: in place, forward and backward. Each
// unit is on its own, so slices of the units need nothing from each other.
#pragma once

#include "cpu/layer.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// Calls body(at) for each few vectors of columns. `at` points at their top row, and the body goes
// down the rows by setting `at.row`.
template <class T, class Body>
FUSED_GRU_INLINE void for_each_column_group(int64_t columns, const Body& body) {
  elementwise<T>(1, columns, body);
}

// One slice's share of a cell's statistics.
template <class T>
class BatchNorm {
 public:
  BatchNorm(Scratch& scratch, const Stack& stack, Columns<T> units)
      : stack_(stack), units_(units), width_(stack.gates() * units.padded()) {
    if (stack.norm != Norm::batch) return;
    running_ = scratch.matrix<T>(2, width_);
    seen_ = scratch.matrix<T>(2, width_);
    sums_ = scratch.take<double>(2 * width_);
  }

  explicit operator bool() const { return bool(running_); }

  void start(const Weights& weights) {
    read_gates(stack_, weights.running_mean_hh, units_, running_[kMean]);
    read_gates(stack_, weights.running_var_hh, units_, running_[kVariance]);
    std::fill_n(sums_, 2 * width_, 0);
    steps_ = 0;
  }

  // Replaces one gate's products by N of them.
  void normalise(int gate, Matrix<T> values, int64_t rows, T* gain, SavedNorm<T> saved) {
    const int64_t offset = gate * units_.padded();
    const Matrix<T> running = running_.from(0, offset), seen = seen_.from(0, offset);
    const bool measured = rows >= 2;
    for_each_column_group<T>(units_.count, [=](auto at) FUSED_GRU_LAMBDA {
      using V = typename decltype(at)::V;
      const auto top = at;
      // Distances from the first row are exactly zero for equal sequences, whatever their number.
      V origin = top.load(measured ? values : running), shift = 0;
      norm::BatchStep<V> step{measured, top.load(running.from(kVariance, 0))};
      if (measured) {
        shift = mean_over_rows(
            at, rows, [&](auto row) FUSED_GRU_LAMBDA { return row.load(values) - origin; });
        step.variance = mean_over_rows(at, rows, [&](auto row) FUSED_GRU_LAMBDA {
          const V centred = row.load(values) - origin - shift;
          return centred * centred;
        });
        top.store(seen, origin + shift);
        top.store(seen.from(kVariance, 0), step.floored());
      }
      if (saved.statistic) top.store_exact(saved.statistic, step.variance);
      const V scale = step.scale(), factor = top.load({gain, 0});
      for (at.row = 0; at.row < rows; ++at.row) {
        const V normalised = (at.load(values) - origin - shift) * scale;
        if (saved.normalised) at.store_exact(saved.normalised, normalised);
        at.store(values, normalised * factor);
      }
    });
    if (!measured) return;
    steps_ += gate == 0;
    for (const int which : {kMean, kVariance}) {
      double* const sums = sums_ + which * width_ + offset;
      for (int64_t k = 0; k < units_.count; ++k) sums[k] += seen[which][k];
    }
  }

  // Writes the next running statistics into a tensor of shape (2, gates * H).
  void finish(const Tensor& result) const {
    for (const int which : {kMean, kVariance}) {
      for (int64_t k = 0; k < width_; ++k) {
        seen_[which][k] = norm::next_running(running_[which][k], sums_[which * width_ + k], steps_);
      }
      const Tensor gates = by_gates(result.from(0, which, 0), stack_.hidden);
      write_rows<T>({seen_[which], units_.padded()}, units_.count,
                    {gates.from(0, 0, units_.first), stack_.gates()});
    }
  }

  // Turns the gradient of N(v) into that of v, and adds to the gain's.
  static void backward(Matrix<T> grads, int64_t rows, int64_t units, T* gain, T* grad_gain,
                       SavedNorm<T> saved) {
    for_each_column_group<T>(units, [=](auto at) FUSED_GRU_LAMBDA {
      using V = typename decltype(at)::V;
      const norm::BatchStep<V> step{rows >= 2, at.load_exact(saved.statistic)};
      const V mean =
          mean_over_rows(at, rows, [&](auto row) FUSED_GRU_LAMBDA { return row.load(grads); });
      const V mean_product = mean_over_rows(at, rows, [&](auto row) FUSED_GRU_LAMBDA {
        return row.load(grads) * row.load_exact(saved.normalised);
      });
      at.accumulate(grad_gain, mean_product * V(rows));
      // A unit's gain is the same in every row, so it can wait until after the means.
      const V scale = step.scale() * at.load({gain, 0});
      const V shift = step.mean_grad(mean), slope = step.mean_product(mean_product);
      for (at.row = 0; at.row < rows; ++at.row) {
        const V normalised = at.load_exact(saved.normalised);
        at.store(grads, norm::backward(at.load(grads), normalised, shift, slope, scale));
      }
    });
  }

 private:
  enum Row { kMean, kVariance };

  // Sums four rows at a time, so that each addition need not wait for the last.
  template <class At, class Term, class V = typename At::V>
  static FUSED_GRU_INLINE V mean_over_rows(At at, int64_t rows, const Term& term) {
    const auto of_row = [&](int64_t row) FUSED_GRU_LAMBDA { return at.row = row, term(at); };
    // The rounding error grows with the length of a chain of additions. So a chain ends after some
    // rows, and the next starts with what adding it to the total has lost (Kahan's summation).
    constexpr int64_t kChainRows = 128;
    V total = 0, sum = 0;
    for (int64_t i = 0;;) {
      const int64_t end = std::min(i + kChainRows, rows);
      for (; i + 4 <= end; i += 4) {
        const V first = of_row(i), second = of_row(i + 1), third = of_row(i + 2);
        sum = sum + ((first + second) + (third + of_row(i + 3)));
      }
      for (; i < end; ++i) sum = sum + of_row(i);
      const V before = total;
      total = total + sum;
      if (i == rows) return total * V(T(1) / rows);
      sum = sum - (total - before);
    }
  }

  const Stack& stack_;
  const Columns<T> units_;
  const int64_t width_;
  // Both are (2, gates): a row of means and one of variances. `seen_` has those of the last step.
  Matrix<T> running_, seen_;
  double* sums_ = nullptr;  // of `seen_`, over the steps
  int64_t steps_ = 0;       // that had statistics of their own
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
