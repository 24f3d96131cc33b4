// Which sequences are alive at which step, and where their rows lie. Sequences are numbered by
// falling length, so the live ones always come first, and padding is never read or computed.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/stack.h"
#include "cpu/simd/rows.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

class Sequences {
 public:
  explicit Sequences(const Stack& stack)
      : steps_(stack.steps), batch_(stack.batch), packed_(stack.packed()), resets_(stack.resets) {
    if (packed_) {
      first_rows_.assign(steps_ + 1, 0);
      std::partial_sum(stack.batch_sizes.begin(), stack.batch_sizes.end(), first_rows_.begin() + 1);
    } else if (stack.lengths) {
      sort(stack.lengths);
    }
  }

  // For dense sequences, whose next call has this many.
  void set_steps(int64_t steps) { steps_ = steps; }

  int64_t alive(int64_t step) const {
    if (step >= steps_) return 0;
    return first_rows_.empty() ? batch_ : first_rows_[step + 1] - first_rows_[step];
  }

  // The number of rows in all earlier steps.
  int64_t first_row(int64_t step) const {
    return first_rows_.empty() ? step * batch_ : first_rows_[step];
  }

  bool packed() const { return packed_; }
  int64_t rows() const { return first_row(steps_); }

  int64_t length(int64_t sequence) const {
    if (first_rows_.empty()) return steps_;
    return first_where(steps_, [&](int64_t step) { return alive(step) <= sequence; });
  }

  // The first sequence of part `index`, when all are cut into `parts` with about equal rows.
  int64_t part_start(int index, int parts) const {
    if (index == 0 || index == parts || first_rows_.empty()) return batch_ * index / parts;
    return first_where(batch_, [&](int64_t sequence) {
      const int64_t own = length(sequence), before = own * sequence + rows() - first_row(own);
      return before + own / 2 >= rows() * index / parts;
    });
  }

  // Where a sequence is in the call's batch.
  int64_t place(int64_t sequence) const { return order_.empty() ? sequence : order_[sequence]; }

  // Some sequences' rows of a sequence tensor at one step, from a column on.
  FUSED_GRU_INLINE Rows at_step(const Tensor& tensor, int64_t step, int64_t first, int64_t count,
                                int64_t column) const {
    if (packed_) return {tensor.from(0, first_rows_[step] + first, column), count};
    return in_slab(tensor, step, first, count, column);
  }

  // The same in tensor[slab], for a tensor whose middle dimension is the batch.
  FUSED_GRU_INLINE Rows in_slab(const Tensor& tensor, int64_t slab, int64_t first, int64_t count,
                                int64_t column) const {
    if (order_.empty()) return {tensor.from(slab, first, column), count};
    return {tensor.from(slab, 0, column), count, order_.data() + first};
  }

  // Zeroes some columns of a sequence tensor past the lengths of some sequences.
  void zero_padding(const Tensor& tensor, int64_t first, int64_t count, int64_t column,
                    int64_t columns) const {
    for (int64_t step = 0; !order_.empty() && step < steps_; ++step) {
      const int64_t dead = std::clamp(alive(step), first, first + count);
      zero_rows(in_slab(tensor, step, dead, first + count - dead, column), columns);
    }
  }

  // A sequence tensor on contiguous memory.
  template <class T>
  Tensor tensor_on(T* data, int64_t width) const {
    return {data, kDtype<T>, {packed_ ? 0 : batch_ * width, width, 1}};
  }

  // Calls body(i) for each of some sequences that takes this step from a zero state.
  template <class Body>
  void for_each_reset(int64_t step, bool reverse, int64_t first, int64_t count,
                      const Body& body) const {
    if (!resets_) return;
    const int64_t marked = step + reverse, end = std::min(count, alive(marked) - first);
    for (int64_t i = 0; i < end; ++i) {
      if (*resets_.at(0, marked, place(first + i))) body(i);
    }
  }

 private:
  // The least index below `end` from which `holds` is true, or `end`.
  template <class Predicate>
  static int64_t first_where(int64_t end, const Predicate& holds) {
    int64_t begin = 0;
    while (begin < end) {
      const int64_t middle = begin + (end - begin) / 2;
      holds(middle) ? end = middle : begin = middle + 1;
    }
    return begin;
  }

  void sort(const Tensor& tensor) {
    std::vector<int64_t> lengths(batch_);
    for (int64_t i = 0; i < batch_; ++i) {
      std::memcpy(&lengths[i], tensor.at(0, 0, i), sizeof(int64_t));
    }
    order_.resize(batch_);
    std::iota(order_.begin(), order_.end(), 0);
    std::stable_sort(order_.begin(), order_.end(),
                     [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
    first_rows_.assign(steps_ + 1, 0);
    for (int64_t step = 0, alive = batch_; step < steps_; ++step) {
      while (alive > 0 && lengths[order_[alive - 1]] <= step) --alive;
      first_rows_[step + 1] = first_rows_[step] + alive;
    }
  }

  int64_t steps_, batch_;
  bool packed_;
  Tensor resets_;
  std::vector<int64_t> first_rows_;  // T + 1; empty if all sequences have T steps
  std::vector<int64_t> order_;       // each sequence's place in the batch; empty without lengths
};

// Consecutive steps of a sweep, whose rows go through the large products together.
struct Block {
  int64_t begin, end;  // positions
  int64_t rows;
  int64_t first_row;  // in the buffer that the two stages of a block share
};

// A few consecutive sequences on their way through all their steps, in one order or the other.
struct Sweep {
  const Sequences& sequences;
  int64_t first, count;
  bool descending;
  int64_t steps = count > 0 ? sequences.length(first) : 0;

  // These count positions in the order of the sweep.
  int64_t step(int64_t position) const { return descending ? steps - 1 - position : position; }
  FUSED_GRU_INLINE int64_t alive(int64_t position) const {
    return std::min(count, sequences.alive(step(position)) - first);
  }
  int64_t first_row(int64_t position) const { return sequences.first_row(step(position)) + first; }
  FUSED_GRU_INLINE Rows rows(const Tensor& tensor, int64_t position, int64_t column) const {
    return sequences.at_step(tensor, step(position), first, alive(position), column);
  }

  // Whether it is one sequence, whose rows lie evenly apart. `line` then gives all of a block's.
  bool is_even_line() const { return count == 1 && !sequences.packed(); }
  Rows line(const Tensor& tensor, const Block& block, int64_t column) const {
    if (block.rows == 0) return {{}, 0};
    Tensor own = tensor.from(step(block.begin), sequences.place(first), column);
    own.stride[1] = descending ? -own.stride[0] : own.stride[0];
    return {own, block.rows};
  }

  // All of the sweep's rows in one cell's slab of a state.
  Rows state_rows(const Tensor& tensor, int64_t cell, int64_t column) const {
    return sequences.in_slab(tensor, cell, first, count, column);
  }

  // The longest block that starts at `begin` and has at most `capacity` rows.
  Block block_at(int64_t begin, int64_t capacity, int64_t first_row) const {
    Block block{begin, begin, 0, first_row};
    while (block.end < steps && block.rows + alive(block.end) <= capacity) {
      block.rows += alive(block.end++);
    }
    return block;
  }

  // Calls body(position, row) for a block's steps, with each one's first row in the block.
  template <class Body>
  void for_each_step(const Block& block, const Body& body) const {
    for (int64_t position = block.begin, row = 0; position < block.end; row += alive(position++)) {
      body(position, row);
    }
  }
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
