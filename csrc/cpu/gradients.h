// The gradients of one cell's parameters. Each part of the batch sums its own, and the parts are
// added in order at the end, so the result does not depend on which thread ran what.
#pragma once

#include <vector>

#include "cpu/layer.h"
#include "cpu/simd/elementwise.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// Rows of column sums: [r | z | n] for b_ih, for b_hh and for the gain.
enum SumRow {
  kBiasIhSums = 0,
  kBiasHhSums = kGates,
  kGainSums = 2 * kGates,
  kSumRows = 3 * kGates
};

// With all rows in one block there is nothing to add up. A weight's gradient then needs no copy in
// scratch, even if it has another dtype or layout: it is written as the product makes it.
template <class T>
bool is_one_block(const Plan& plan, const Layer<T>& layer) {
  return plan.parts == 1 && plan.sequences >= layer.stack.batch &&
         plan.block_rows >= layer.sequences.rows();
}

template <class T>
struct PartialGradients {
  Matrix<T> weight_ih;  // (3H, inputs); absent if not wanted, or written directly
  Matrix<T> weight_hh;  // (3H, H); the same
  Matrix<T> sums;       // (kSumRows, H)
};

template <class T>
void clear_rows(Matrix<T> matrix, int64_t rows, int64_t columns) {
  read_rows({Tensor{}, rows}, columns, matrix);
}

// What one part of the batch sums into. The rounding error of a sum grows with its terms, so rows
// are summed in blocks, blocks in `recent`, and on a long job every `period` of them in `older`.
template <class T>
struct PartTotals {
  PartialGradients<T> recent, older;
  int64_t period;  // 0 if there is no `older`
  const Weights* results;
};

// One slice's rows of those totals. In a pipeline, the thread that sums the biases' gradients is a
// block ahead of the one that multiplies for the weights', so each counts its own blocks.
template <class T>
class SliceTotals {
 public:
  SliceTotals(Scratch& scratch, const Plan& plan, const Layer<T>& layer, Columns<T> units)
      : gemm_(gemm_for<T>(plan.format)),
        gates_(layer.stack.gates()),
        inputs_(layer.inputs()),
        hidden_(layer.stack.hidden),
        units_(units) {
    if (gemm_.converts()) {
      converted_ = scratch.matrix<T>(gemm_.operands(plan.block_rows), gates_ * units.padded());
    }
    if (is_one_block(plan, layer)) {
      band_ =
          scratch.matrix<T>(std::min(kBandRows, gates_ * units.count), std::max(inputs_, hidden_));
    }
  }

  void start(const PartTotals<T>& totals) {
    totals_ = totals;
    sum_blocks_ = product_blocks_ = 0;
    clear_rows(own(totals.recent.sums), kSumRows, units_.count);
    if (totals.period == 0) return;
    clear_rows(own(totals.older.sums), kSumRows, units_.count);
    for_own_rows(
        [&](Matrix<T> older, Matrix<T>, int64_t n) { clear_rows(older, units_.count, n); });
  }

  // Where the gradient of a weight is summed, and else written. Neither, if it is not wanted.
  struct Target {
    Matrix<T> total;
    const Tensor& result;
  };
  Target weight_ih() const { return {recent().weight_ih, totals_.results->weight_ih}; }
  Target weight_hh() const { return {recent().weight_hh, totals_.results->weight_hh}; }

  // Takes over a block's column sums, and leaves zeros.
  void take_sums(Matrix<T> sums) {
    const auto move = [&](Matrix<T> to, Matrix<T> from) {
      add_rows(to, from, kSumRows, units_.count);
      clear_rows(from, kSumRows, units_.count);
    };
    move(own(recent().sums), sums);
    if (ends_period(++sum_blocks_)) move(own(totals_.older.sums), own(recent().sums));
  }

  // Call before a block's products. At the end of a period it moves `recent` into `older`.
  void begin_block() {
    adds_ = product_blocks_ > 0 && !ends_period(product_blocks_);
    if (product_blocks_++ == 0 || adds_) return;
    for_own_rows([&](Matrix<T> older, Matrix<T> recent, int64_t columns) {
      add_rows(older, recent, units_.count, columns);
    });
  }

  // target += grads^T * operands, for gates [first, last). `grads` has [r | z | n] of own units,
  // and `operands` is in panels, which this may overwrite.
  void add_product(const Target& target, Matrix<T> grads, int64_t rows, Matrix<T> operands,
                   int64_t columns, int first, int last) const {
    const int64_t padded = units_.padded(), vectors = vectors_for<T>(columns);
    for (int64_t i = 0; converted_ && i < vectors; ++i) {
      const Matrix<T> panel{operands[i], kLanes<T>};
      gemm_.convert_down(panel, rows, kLanes<T>, panel);
    }
    const int together = units_.count == padded && padded == hidden_ ? last - first : 1;
    for (int gate = first; gate < last; gate += together) {
      const int64_t count = together * units_.count;
      const Matrix<T> own = grads.from(0, gate * padded);
      if (converted_) gemm_.convert_down(own, rows, count, converted_);
      const Factors factors{converted_ ? converted_ : own, operands, rows, columns};
      const int64_t first_row = gate * hidden_ + units_.first;
      if (target.total) {
        multiply(factors, 0, count, target.total.from(first_row, 0));
      } else {
        write(factors, count, target.result.from(0, first_row, 0));
      }
    }
  }

 private:
  static constexpr int64_t kBandRows = 48;

  // Of grads^T * operands, both with `rows` rows before any conversion.
  struct Factors {
    Matrix<T> grads, operands;
    int64_t rows, columns;
  };

  // Rows [first, first + count) of the product.
  void multiply(const Factors& factors, int64_t first, int64_t count, Matrix<T> result) const {
    gemm_.multiply({.rows = count,
                    .k = gemm_.operands(factors.rows),
                    .vectors = vectors_for<T>(factors.columns),
                    .a = transposed(factors.grads.from(0, first)),
                    .b = by_panels(factors.operands),
                    .start = adds_ ? result : Matrix<T>{},
                    .result = result});
  }

  // The product's `count` rows, into a tensor of any dtype and layout.
  void write(const Factors& factors, int64_t count, const Tensor& result) const {
    const Tensor transpose = transposed(result);
    const int64_t whole = !converted_ && is_native<T>(transpose) ? count / kLanes<T> : 0;
    // A gradient that is stored transposed is operands^T * grads, a panel at a time.
    for (int64_t column = 0; whole > 0 && column < factors.columns; column += kLanes<T>) {
      gemm_.multiply({.rows = std::min<int64_t>(kLanes<T>, factors.columns - column),
                      .k = factors.rows,
                      .vectors = whole,
                      .a = transposed(Matrix<T>{factors.operands[column / kLanes<T>], kLanes<T>}),
                      .b = by_rows(factors.grads),
                      .result = in_place<T>(transpose).from(column, 0)});
    }
    for (int64_t row = whole * kLanes<T>; row < count; row += kBandRows) {
      const int64_t height = std::min(kBandRows, count - row);
      multiply(factors, row, height, band_);
      write_rows(band_, factors.columns, {result.from(0, row, 0), height});
    }
  }

  const PartialGradients<T>& recent() const { return totals_.recent; }
  bool ends_period(int64_t blocks) const { return totals_.period && blocks % totals_.period == 0; }
  Matrix<T> own(Matrix<T> sums) const { return sums.from(0, units_.first); }

  // Calls body(older, recent, columns) for each gate of each weight that is wanted.
  template <class Body>
  void for_own_rows(const Body& body) const {
    const PartialGradients<T>& older = totals_.older;
    for (int64_t row = units_.first; row < gates_ * hidden_; row += hidden_) {
      if (older.weight_ih)
        body(older.weight_ih.from(row, 0), recent().weight_ih.from(row, 0), inputs_);
      if (older.weight_hh)
        body(older.weight_hh.from(row, 0), recent().weight_hh.from(row, 0), hidden_);
    }
  }

  const Gemm<T>& gemm_;
  int gates_;
  int64_t inputs_, hidden_;
  Columns<T> units_;
  Matrix<T> converted_;  // the gradients of the gates, if the format converts them
  Matrix<T> band_;       // some rows of a gradient, on their way to its tensor
  PartTotals<T> totals_;
  int64_t sum_blocks_ = 0, product_blocks_ = 0;
  bool adds_ = false;  // whether `recent` holds anything
};

template <class T>
class CellGradients {
 public:
  CellGradients(Scratch& scratch, const Weights& grads, const Layer<T>& layer, const Plan& plan)
      : grads_(grads),
        gates_(layer.stack.gates()),
        inputs_(layer.inputs()),
        hidden_(layer.stack.hidden),
        period_(plan.summing_period(layer.sequences.rows())),
        parts_(period_ ? 2 * plan.parts : plan.parts) {
    for (size_t part = 0; part < parts_.size(); ++part) {
      scratch.gap();
      // The first part works in the result itself if it can.
      const auto matrix = [&](const Tensor& grad, int64_t columns) {
        if (!grad) return Matrix<T>{};
        if (part == 0 && is_padded<T>(grad, columns)) return in_place<T>(grad);
        if (is_one_block(plan, layer)) return Matrix<T>{};
        return scratch.matrix<T>(gates_ * hidden_, columns);
      };
      parts_[part] = {matrix(grads.weight_ih, inputs_), matrix(grads.weight_hh, hidden_),
                      scratch.matrix<T>(kSumRows, hidden_)};
    }
  }

  PartTotals<T> part(int index) const {
    if (period_ == 0) return {parts_[index], {}, 0, &grads_};
    return {parts_[2 * index], parts_[2 * index + 1], period_, &grads_};
  }

  // How many values finish() goes through.
  int64_t work() const {
    const auto values = [&](Matrix<T> total, const Tensor& grad, int64_t columns) -> int64_t {
      return total ? gates_ * hidden_ * columns * (parts_.size() - (total.data == grad.data)) : 0;
    };
    return values(parts_[0].weight_ih, grads_.weight_ih, inputs_) +
           values(parts_[0].weight_hh, grads_.weight_hh, hidden_);
  }

  // Adds up the parts and writes the results: one share of the work.
  void finish(int share, int shares) const {
    const int64_t first = gates_ * hidden_ * share / shares;
    const int64_t count = gates_ * hidden_ * (share + 1) / shares - first;
    write(&PartialGradients<T>::weight_ih, first, count, inputs_,
          grads_.weight_ih.from(0, first, 0));
    write(&PartialGradients<T>::weight_hh, first, count, hidden_,
          grads_.weight_hh.from(0, first, 0));
    if (share != 0) return;
    const auto sums = &PartialGradients<T>::sums;
    write(sums, kBiasIhSums, gates_, hidden_, by_gates(grads_.bias_ih, hidden_));
    write(sums, kBiasHhSums, gates_, hidden_, by_gates(grads_.bias_hh, hidden_));
    write(sums, kGainSums, gates_, hidden_, by_gates(grads_.gain_hh, hidden_));
  }

 private:
  void write(Matrix<T> PartialGradients<T>::* field, int64_t first, int64_t count, int64_t columns,
             const Tensor& result) const {
    if (!result || !(parts_[0].*field)) return;
    const Matrix<T> total = (parts_[0].*field).from(first, 0);
    for (size_t part = 1; part < parts_.size(); ++part) {
      add_rows(total, (parts_[part].*field).from(first, 0), count, columns);
    }
    if (total.data != result.data) write_rows(total, columns, {result, count});
  }

  const Weights& grads_;
  int gates_;
  int64_t inputs_, hidden_, period_;
  std::vector<PartialGradients<T>> parts_;
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
