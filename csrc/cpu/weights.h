// A slice's share of a weight matrix, ready to multiply by. Nothing outlives the call: the weights
// may change between calls and leave no trace.
#pragma once

#include <algorithm>
#include <utility>

#include "pairs.h"
#include "planner.h"
#include "unpacked.h"

namespace fused_gru::cpu {

enum Gate { kReset, kUpdate, kCandidate, kGates };

// Consecutive columns that start on a vector boundary.
template <class T>
struct Columns {
  int64_t first, count;

  // Share `index` of `shares` in `total` columns.
  static Columns share(int64_t total, int index, int shares) {
    if (shares == 1) return {0, total};
    const auto edge = [&](int i) {
      return std::min(vectors_for<T>(total) * i / shares * kLanes<T>, total);
    };
    return {edge(index), edge(index + 1) - edge(index)};
  }

  int64_t vectors() const { return vectors_for<T>(count); }
  int64_t padded() const { return vectors() * kLanes<T>; }
};

// A vector of 3H values as a matrix with one row for each gate.
inline Tensor by_gates(Tensor vector, int64_t hidden) {
  vector.stride[1] = hidden * vector.stride[2];
  return vector;
}

// Reads a vector of 3H values into one row, as [r | z | n] of the given units, each padded.
template <class T>
void read_gates(const Tensor& vector, int64_t hidden, Columns<T> units, T* row) {
  const Tensor gates = by_gates(vector, hidden).from(0, 0, units.first);
  read_rows<T>({gates, kGates}, units.count, {row, units.padded()});
}

// Reads a cell's biases in the same way, and moves all of b_hh that r does not multiply into b_ih.
template <class T>
void read_biases(const Stack& stack, int64_t cell, Columns<T> units, T* bias_ih, T* bias_hh) {
  read_gates(stack.weights[cell].bias_ih, stack.hidden, units, bias_ih);
  read_gates(stack.weights[cell].bias_hh, stack.hidden, units, bias_hh);
  const int64_t moved = (stack.reset_after ? kCandidate : kGates) * units.padded();
  for (int64_t i = 0; i < moved; ++i) bias_ih[i] += std::exchange(bias_hh[i], 0);
}

// Copies rows into strips from `depth` on. `stage` holds one vector's length of rows.
template <class T>
void read_to_strips(Rows from, int64_t columns, Matrix<T> stage, Matrix<T> strips, int64_t depth) {
  const bool direct = is_native<T>(from.tensor) && !from.order;
  const int64_t run = direct ? from.count : kLanes<T>;
  for (int64_t row = 0; row < from.count; row += run) {
    const Rows rows = from.part(row, std::min(run, from.count - row));
    if (!direct) read_rows(rows, columns, stage);
    copy_to_strips<T>(direct ? in_place<T>(rows.tensor) : stage, rows.count, columns, {},
                      strips.from(0, (depth + row) * kLanes<T>));
  }
}

// The forward product: from rows of `depth` values to [r | z | n] of some units, each padded.
template <class T>
class ForwardWeights {
 public:
  ForwardWeights(Scratch& scratch, int64_t hidden, int64_t depth, Columns<T> units,
                 const Plan& plan, int64_t most_rows)
      : hidden_(hidden),
        depth_(depth),
        strip_depth_(plan.paired ? pairs_for(depth) : depth),
        units_(units) {
    if (plan.packed)
      strips_ = scratch.matrix<T>(kGates * units.vectors(), strip_depth_ * kLanes<T>);
    stage_ = scratch.matrix<T>(kLanes<T>, depth);
    if (plan.paired) left_pairs_ = scratch.matrix<T>(most_rows, strip_depth_);
    if (!plan.packed)
      left_strips_ = scratch.matrix<T>(vectors_across(most_rows), depth * kLanes<T>);
  }

  void load(const Tensor& weights) {
    weights_ = weights;
    if (!strips_) return;
    const bool ready = left_pairs_ && lies_in_pairs(weights, depth_);
    for (int gate = 0; gate < kGates; ++gate) {
      const auto pack = [&](const Tensor& rows, int count, int64_t unit) {
        Matrix<T> from = in_place<T>(rows);
        if (ready) {
          from.pitch /= 2;
        } else if (left_pairs_) {
          pair_columns(from, count, depth_, stage_);
          from = stage_;
        }
        transpose_to_strip(from, count, strip_depth_,
                           strips_[gate * units_.vectors() + unit / kLanes<T>]);
      };
      for_each_run(gate, ready || is_native<T>(weights), kLanes<T>, pack);
    }
  }

  // Computes the columns of gates [first, last) of `result`.
  void apply(Matrix<T> left, int64_t rows, int first, int last, Matrix<T> start, Matrix<T> result,
             Hints* hints = nullptr) const {
    const int64_t vectors = units_.vectors(), padded = units_.padded();
    if (strips_) {
      if (left_pairs_) pair_columns(left, rows, depth_, left_pairs_);
      return multiply<T>(
          {rows, strip_depth_, (last - first) * vectors, as_is(left_pairs_ ? left_pairs_ : left),
           by_strips(strips_.from(first * vectors, 0)), start.from(0, first * padded),
           result.from(0, first * padded), bool(left_pairs_), hints});
    }
    const int64_t across = vectors_across(rows), done = across * kLanes<T>;
    for (int64_t i = 0; i < across; ++i) {
      transpose_to_strip(left.from(i * kLanes<T>, 0), kLanes<T>, depth_, left_strips_[i]);
    }
    const bool direct = across > 0 ? is_native<T>(weights_) : is_readable<T>(weights_, depth_);
    for (int gate = first; gate < last; ++gate) {
      for_each_run(gate, direct, units_.count,
                   [&](const Tensor& weights, int64_t count, int64_t unit) {
                     const int64_t column = gate * padded + unit;
                     if (across > 0)
                       multiply_across_rows(left_strips_, across, depth_, in_place<T>(weights),
                                            count, start.from(0, column), result.from(0, column));
                     if (done < rows)
                       multiply_unpacked(left.from(done, 0), rows - done, depth_, weights, count,
                                         start.from(done, column), result.from(done, column));
                   });
    }
  }

  // How many whole vectors of rows go to multiply_across_rows.
  static int64_t vectors_across(int64_t rows) {
    return rows >= 2 * kLanes<T> ? rows / kLanes<T> : 0;
  }

 private:
  // Calls body(rows, count, unit) on a gate's rows: as they lie, at most `longest` at a time, or
  // converted to T in the stage.
  template <class Body>
  void for_each_run(int gate, bool direct, int64_t longest, const Body& body) const {
    const int64_t run = direct ? longest : kLanes<T>;
    const Tensor staged{stage_.data, kDtype<T>, {0, stage_.pitch, 1}};
    for (int64_t unit = 0; unit < units_.count; unit += run) {
      const Rows rows{weights_.from(0, gate * hidden_ + units_.first + unit, 0),
                      std::min(run, units_.count - unit)};
      if (!direct) read_rows(rows, depth_, stage_);
      body(direct ? rows.tensor : staged, rows.count, unit);
    }
  }

  int64_t hidden_, depth_, strip_depth_;
  Columns<T> units_;
  Tensor weights_;
  Matrix<T> strips_;       // absent unless packed
  Matrix<T> left_pairs_;   // absent unless paired
  Matrix<T> left_strips_;  // absent if packed
  Matrix<T> stage_;        // rows that had to be converted
};

// The backward product: from rows of [r | z | n] of all units, each padded, to some columns.
template <class T>
class BackwardWeights {
 public:
  BackwardWeights(Scratch& scratch, int64_t hidden, Columns<T> columns, bool packed, bool paired,
                  int64_t most_rows)
      : hidden_(hidden), gate_depth_(paired ? pairs_for(hidden) : hidden), columns_(columns) {
    if (!packed) return;
    strips_ = scratch.matrix<T>(columns.vectors(), kGates * gate_depth_ * kLanes<T>);
    stage_ = scratch.matrix<T>(kLanes<T>, columns.count);
    if (paired)
      left_pairs_ = scratch.matrix<T>(most_rows, kGates * vectors_for<T>(gate_depth_) * kLanes<T>);
  }

  void load(const Tensor& weights) {
    if (columns_.count == 0) return;
    const Tensor share = weights.from(0, 0, columns_.first);
    right_ = strips_ ? by_strips(strips_) : by_rows(in_place<T>(share));
    if (left_pairs_) return load_pairs(share);
    if (strips_) read_to_strips({share, kGates * hidden_}, columns_.count, stage_, strips_, 0);
  }

  // result = start + the product over gates [first, last).
  void apply(Matrix<T> grads, int64_t rows, int first, int last, Matrix<T> start, Matrix<T> result,
             Hints* hints = nullptr) const {
    int64_t pitch = vectors_for<T>(hidden_) * kLanes<T>;  // of the gates in a row
    if (left_pairs_) {
      for (int gate = first; gate < last; ++gate) {
        pair_columns(grads.from(0, gate * pitch), rows, hidden_,
                     left_pairs_.from(0, gate * gate_depth_));
      }
      grads = left_pairs_, pitch = gate_depth_;
    }
    const int together = pitch == gate_depth_ ? last - first : 1;
    for (int gate = first; gate < last; gate += together, start = result) {
      multiply<T>({rows, together * gate_depth_, columns_.vectors(),
                   as_is(grads.from(0, gate * pitch)), right_.from(gate * gate_depth_, 0), start,
                   result, bool(left_pairs_), hints});
    }
  }

 private:
  void load_pairs(const Tensor& share) {
    for (int gate = 0; gate < kGates; ++gate) {
      for (int64_t unit = 0; unit < hidden_; unit += kLanes<T>) {
        const int64_t count = std::min<int64_t>(kLanes<T>, hidden_ - unit);
        read_rows({share.from(0, gate * hidden_ + unit, 0), count}, columns_.count, stage_);
        pair_rows(stage_, count, columns_.count, stage_);
        copy_to_strips<T>(stage_, pairs_for(count), columns_.count, {},
                          strips_.from(0, (gate * gate_depth_ + unit / 2) * kLanes<T>));
      }
    }
  }

  int64_t hidden_, gate_depth_;
  Columns<T> columns_;
  Matrix<T> strips_, stage_;  // absent unless packed
  Matrix<T> left_pairs_;      // absent unless paired
  Right<T> right_;
};

}  // namespace fused_gru::cpu
