// Multiplying by one slice's share of a weight matrix, in panels or in place as the plan says.
#pragma once

#include <algorithm>

#include "cpu/gemm/in_place.h"
#include "cpu/gemm/prepacked.h"
#include "cpu/planner.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// Copies rows into panels from `k` on. `stage` holds one vector's count of rows.
template <class T>
void read_to_panels(Rows from, int64_t columns, Matrix<T> stage, Matrix<T> panels, int64_t k) {
  const int64_t run = is_native<T>(from.tensor) && !from.order ? from.count : kLanes<T>;
  for (int64_t row = 0; row < from.count; row += run) {
    const Rows rows = from.part(row, std::min(run, from.count - row));
    copy_to_panels<T>(Striped<T>::of(as_matrix(rows, columns, stage)), rows.count, columns, {},
                      panels.from(0, (k + row) * kLanes<T>));
  }
}

// The forward product: from rows of k values to [r | z | n] of some units, each padded.
template <class T>
class ForwardWeights {
 public:
  ForwardWeights(Scratch& scratch, const Stack& pass, bool frozen, Columns<T> units, int64_t k,
                 const Plan& plan, int64_t most_rows)
      : matrix_{&gemm_for<T>(plan.format), pass.gates(), pass.hidden, k, units},
        units_(units),
        int8_dot_(plan.int8_dot) {
    // There is room for the operands of any format that prepacked weights may have.
    if (frozen || matrix_.gemm->converts()) {
      operands_ = scratch.matrix<T>(most_rows, ceil_div(k, 2) + 2);
    }
    if (frozen) return;
    stage_ = scratch.matrix<T>(kLanes<T>, k);
    // A live layer's weights can change without a trace, so each call packs the units anew.
    if (plan.prepacked) matrix_.allocate(scratch);
    if (!plan.prepacked) a_panels_ = scratch.matrix<T>(vectors_across(most_rows), k * kLanes<T>);
  }

  void load(const Tensor& weights) {
    weights_ = weights;
    if (matrix_.panels) matrix_.pack(weights, stage_);
  }

  void load(const PrepackedWeights::Matrix& ready) {
    matrix_.gemm = &gemm_for<T>(ready.format, int8_dot_);
    matrix_.units = {0, matrix_.hidden};
    matrix_.panels = {static_cast<T*>(ready.panels), ready.pitch};
  }

  // Computes the columns of gates [first, last) of `result`.
  void apply(Matrix<T> a, int64_t rows, int first, int last, Matrix<T> start, Matrix<T> result,
             Hints* hints = nullptr) const {
    if (!matrix_.panels) return apply_in_place(a, rows, first, last, start, result);
    const Gemm<T>& gemm = *matrix_.gemm;
    if (gemm.converts()) gemm.convert_along(a, rows, matrix_.k, operands_);
    // The slice's panels of one gate adjoin those of the next unless other units lie between.
    const int together = units_.count == matrix_.units.count ? last - first : 1;
    const bool backwards = hints && hints->backwards;
    for (int done = 0; done < last - first; done += together) {
      const int gate = backwards ? last - together - done : first + done;
      gemm.multiply({.rows = rows,
                     .k = gemm.operands(matrix_.k),
                     .vectors = together * units_.vectors(),
                     .a = as_is(gemm.converts() ? operands_ : a),
                     .b = by_panels(matrix_.from(gate, units_.first), gemm.width),
                     .start = start.from(0, gate * units_.padded()),
                     .result = result.from(0, gate * units_.padded()),
                     .hints = hints});
    }
  }

  // The same for all gates, on a layer's input. If that comes from outside the stack, its values
  // may differ so much in size that a second product must add what rounding lost. This overwrites
  // `a`.
  void project(Matrix<T> a, int64_t rows, bool is_first_layer, Matrix<T> bias, Matrix<T> result,
               Hints* hints = nullptr) const {
    apply(a, rows, 0, matrix_.gates, bias, result, hints);
    const auto keep_remainders = matrix_.gemm->keep_remainders;
    if (is_first_layer && keep_remainders && keep_remainders(a, rows, matrix_.k, operands_)) {
      apply(a, rows, 0, matrix_.gates, result, result, hints);
    }
  }

  const Prepacked<T>& matrix() const { return matrix_; }

  // How many whole vectors of rows go to multiply_across_rows.
  static int64_t vectors_across(int64_t rows) {
    return rows >= 2 * kLanes<T> ? rows / kLanes<T> : 0;
  }

 private:
  void apply_in_place(Matrix<T> a, int64_t rows, int first, int last, Matrix<T> start,
                      Matrix<T> result) const {
    const int64_t k = matrix_.k, across = vectors_across(rows), done = across * kLanes<T>;
    const bool direct = across > 0 ? is_native<T>(weights_) : is_readable<T>(weights_, k);
    bool has_panels = false;
    // Weights that the products cannot read are converted into the stage, a few rows at a time.
    const int64_t run = direct ? units_.count : kLanes<T>;
    const Tensor staged{stage_.data, kDtype<T>, {0, stage_.pitch, 1}};
    for (int gate = first; gate < last; ++gate) {
      const Tensor of_gate = weights_.from(0, gate * matrix_.hidden + units_.first, 0);
      // Weights that are stored transposed have the layout of B already.
      const RowsAsB<T> stored(transposed(of_gate));
      const int64_t vectors = !direct && stored.gemm ? units_.count / kLanes<T> : 0;
      if (vectors > 0) {
        stored.gemm->multiply({.rows = rows,
                               .k = k,
                               .vectors = vectors,
                               .a = as_is(a),
                               .b = stored.b,
                               .start = start.from(0, gate * units_.padded()),
                               .result = result.from(0, gate * units_.padded())});
      }
      for (int64_t unit = vectors * kLanes<T>; unit < units_.count; unit += run) {
        const Rows own{of_gate.from(0, unit, 0), std::min(run, units_.count - unit)};
        if (!direct) read_rows(own, k, stage_);
        const Tensor& weights = direct ? own.tensor : staged;
        const int64_t column = gate * units_.padded() + unit;
        if (across > 0) {
          for (int64_t i = 0; !has_panels && i < across; ++i) {
            transpose_to_panel(a.from(i * kLanes<T>, 0), kLanes<T>, k, a_panels_[i]);
          }
          has_panels = true;
          multiply_across_rows(a_panels_, across, k, in_place<T>(weights), own.count,
                               start.from(0, column), result.from(0, column));
        }
        if (done < rows) {
          multiply_in_place(a.from(done, 0), rows - done, k, weights, own.count,
                            start.from(done, column), result.from(done, column));
        }
      }
    }
  }

  Prepacked<T> matrix_;
  Columns<T> units_;
  bool int8_dot_;
  Tensor weights_;
  Matrix<T> stage_;     // rows of weights that had to be converted
  Matrix<T> operands_;  // A, if the format converts it
  Matrix<T> a_panels_;  // A, if the weights are read in place
};

// The backward product: from rows of [r | z | n] of some units, each padded, to all columns.
template <class T>
class BackwardWeights {
 public:
  BackwardWeights(Scratch& scratch, const Stack& stack, Columns<T> units, int64_t columns,
                  bool packs, GemmFormat format, int64_t most_rows)
      : gemm_(&gemm_for<T>(format)),
        gates_(stack.gates()),
        hidden_(stack.hidden),
        columns_(columns),
        units_(units),
        gate_k_(gemm_->operands(units.count)),
        gate_rows_(packs ? gate_k_ : hidden_) {
    if (!packs) return;
    panels_ = scratch.matrix<T>(vectors_for<T>(columns), gates_ * gate_k_ * kLanes<T>);
    stage_ = scratch.matrix<T>(kLanes<T>, columns);
    if (gemm_->converts()) {
      operands_ = scratch.matrix<T>(most_rows, gates_ * vectors_for<T>(gate_k_) * kLanes<T>);
    }
  }

  // Whether the product can do without a copy of these weights.
  static bool reads_in_place(const Tensor& weights, int64_t columns) {
    if (RowsAsB<T>(weights).gemm) return columns % kLanes<T> == 0;
    return is_native<T>(transposed(weights));
  }

  void load(const Tensor& weights) {
    if (columns_ == 0) return;
    if (!panels_) {
      const Tensor own = weights.from(0, units_.first, 0);
      const RowsAsB<T> stored(own);
      if (stored.gemm) gemm_ = stored.gemm, b_ = stored.b;
      transpose_ = stored.gemm ? Tensor{} : transposed(own);
      return;
    }
    b_ = by_panels(panels_);
    for (int gate = 0; gate < gates_; ++gate) {
      const Rows own{weights.from(0, gate * hidden_ + units_.first, 0), units_.count};
      gemm_->converts() ? pack_converted(own, gate * gate_k_)
                        : read_to_panels(own, columns_, stage_, panels_, gate * gate_k_);
    }
  }

  // result = start + the product over gates [first, last).
  void apply(Matrix<T> grads, int64_t rows, int first, int last, Matrix<T> start, Matrix<T> result,
             Hints* hints = nullptr) const {
    int64_t pitch = units_.padded();  // of the gates in a row
    if (gemm_->converts()) {
      for (int gate = first; gate < last; ++gate) {
        gemm_->convert_along(grads.from(0, gate * pitch), rows, units_.count,
                             operands_.from(0, gate * gate_k_));
      }
      grads = operands_, pitch = gate_k_;
    }
    const int together = pitch == gate_k_ && gate_rows_ == gate_k_ ? last - first : 1;
    for (int gate = first; gate < last; gate += together, start = result) {
      if (transpose_) {
        multiply_in_place(grads.from(0, gate * pitch), rows, together * gate_k_,
                          transpose_.from(0, 0, gate * gate_rows_), columns_, start, result);
        // The padding of gradients is zero.
        const int64_t padded = vectors_for<T>(columns_) * kLanes<T>;
        for (int64_t i = 0; i < rows; ++i) std::fill(result[i] + columns_, result[i] + padded, 0);
        continue;
      }
      gemm_->multiply({.rows = rows,
                       .k = together * gate_k_,
                       .vectors = vectors_for<T>(columns_),
                       .a = as_is(grads.from(0, gate * pitch)),
                       .b = b_.from(gate * gate_rows_, 0),
                       .start = start,
                       .result = result,
                       .hints = hints});
    }
  }

 private:
  // Into the panels from operand `k` on.
  void pack_converted(const Rows& rows, int64_t k) {
    for (int64_t row = 0; row < rows.count; row += kLanes<T>) {
      const int64_t count = std::min<int64_t>(kLanes<T>, rows.count - row);
      read_rows(rows.part(row, count), columns_, stage_);
      gemm_->convert_down(stage_, count, columns_, stage_);
      copy_to_panels<T>(Striped<T>::of(stage_), gemm_->operands(count), columns_, {},
                        panels_.from(0, (k + gemm_->operands(row)) * kLanes<T>));
    }
  }

  const Gemm<T>* gemm_;
  int gates_;
  int64_t hidden_, columns_;
  Columns<T> units_;
  int64_t gate_k_;            // the operands of one gate along K
  int64_t gate_rows_;         // from one gate to the next in B
  Matrix<T> panels_, stage_;  // absent if the weights are read in place
  Matrix<T> operands_;        // A, if the format converts it
  MatrixB<T> b_;
  Tensor transpose_;  // takes the place of B for weights that are stored transposed
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
