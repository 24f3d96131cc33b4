// What the forward and backward pass of one layer have in common: what is saved between them, and
// how a plan's workers are started.
#pragma once

#include <new>
#include <optional>

#include "norm.h"
#include "planner.h"
#include "sequences.h"
#include "threads.h"
#include "weights.h"

namespace fused_gru::cpu {

// One cell's saved rows, in the order of Sequences::first_row. All absent in inference.
template <class T>
struct Saved {
  Matrix<T> rows;
  int64_t hidden;

  explicit operator bool() const { return bool(rows); }
  Saved from(int64_t row, int64_t unit) const { return {rows.from(row, unit), hidden}; }

  Matrix<T> reset() const { return slot(0); }
  Matrix<T> update() const { return slot(1); }
  Matrix<T> candidate() const { return slot(2); }
  // h_n of cell.h if reset comes after; r*m*h, which W_hn multiplies, if before.
  Matrix<T> recurrent() const { return slot(3); }
  // The state that the step started from: zero after a reset, and not masked.
  Matrix<T> previous() const { return slot(4); }
  SavedNorm<T> norm(int gate) const { return {slot(5 + gate), slot(8).from(0, gate)}; }

  Upcoming upcoming(int64_t count, int64_t units) const {
    constexpr int64_t kSize = sizeof(T);
    if (!rows) return {};
    const char* start = reinterpret_cast<const char*>(rows.data);
    if (units == hidden) return {start, 1, count * rows.pitch * kSize};
    return {start, 5 * count, units * kSize, hidden * kSize};
  }

 private:
  Matrix<T> slot(int index) const { return rows.from(0, index * hidden); }
};

template <class T>
struct Layer {
  const Stack& stack;
  const Sequences& sequences;
  int64_t index;
  Tensor input;  // sequence tensor
  T* saved;      // this layer's part; null in inference

  int64_t inputs() const { return index == 0 ? stack.inputs : stack.directions * stack.hidden; }
  int64_t cell(int direction) const { return index * stack.directions + direction; }

  Saved<T> saved_by(int direction) const {
    const int64_t width = saved_per_cell(stack.hidden, stack.layer_norm);
    return {Matrix<T>{saved, width}.from(direction * stack.rows, 0), stack.hidden};
  }

  Plan plan(bool backward) const {
    const Tensor& weight_hh = stack.weights[cell(0)].weight_hh;
    const bool usable =
        backward ? is_padded<T>(weight_hh, stack.hidden) : is_readable<T>(weight_hh, stack.hidden);
    return plan_here({sequences.length(0), stack.batch, sequences.rows(), inputs(), stack.hidden,
                      stack.directions, stack.reset_after, stack.layer_norm, backward, sizeof(T),
                      usable, stack.bfloat16_products()});
  }
};

// A team's job: one direction of a range of sequences.
struct Job {
  int direction, part;
  int64_t first, last;

  // Calls body(sweep) on sweeps of about equal size that cover the range: at least one.
  template <class Body>
  void for_each_sweep(const Sequences& sequences, const Plan& plan, bool descending,
                      const Body& body) const {
    int64_t start = first;
    do {
      const int64_t even =
          ceil_div(even_pieces(last - start, plan.sequences), kTileRows) * kTileRows;
      const int64_t count = std::min({even, plan.sequences, last - start});
      body(Sweep{sequences, start, count, descending});
      start += count;
    } while (start < last);
  }
};

// Takes each block of a sweep, and at least one, through early(team, block) and then
// late(team, block). In a pipeline, each member has a stage to itself, and they are one block
// apart.
template <class Early, class Late>
void for_each_block(Team& team, const Plan& plan, const Sweep& sweep, const Early& early,
                    const Late& late) {
  Team alone(nullptr, 1, 0);
  Team& crew = plan.pipelined ? alone : team;
  Block block = sweep.block_at(0, plan.block_rows, 0);
  const auto run = [&](const Block* for_late, const Block* for_early) {
    const auto work = [&](int stage) {
      if (stage == 0 && for_early) early(crew, *for_early);
      if (stage == 1 && for_late) late(crew, *for_late);
    };
    plan.pipelined ? team.phase(work) : (work(1), work(0));
  };
  run(nullptr, &block);
  while (block.end < sweep.steps) {
    const Block before = block;
    const int64_t first_row = plan.pipelined ? plan.block_rows - before.first_row : 0;
    block = sweep.block_at(before.end, plan.block_rows, first_row);
    run(&before, &block);
  }
  run(&block, nullptr);
}

// A plan's teams, with the memory of each one's slices.
template <class Slice>
class Workers {
 public:
  explicit Workers(const Plan& plan) : plan_(plan) { slices_.reserve(plan.teams() * plan.slices); }

  // The pass and `arguments` go on to the constructor of each slice.
  template <class Pass, class... Arguments>
  void carve(Scratch& scratch, const Pass& pass, const Arguments&... arguments) {
    const auto apart = [&] {
      if (plan_.workers() > 1) scratch.gap();
    };
    progress_ = scratch.take<Team::Progress>(plan_.workers());
    slices_.clear();
    for (int team = 0; team < plan_.teams(); ++team) {
      apart();
      const typename Slice::Shared shared(scratch, pass, plan_);
      for (int i = 0; i < plan_.slices; ++i) {
        apart();
        slices_.emplace_back(scratch, plan_, shared, i, pass, arguments...);
      }
    }
  }

  // Each member of each team calls body(team, the team's slices, job) for the team's jobs.
  template <class Body>
  void run(const Sequences& sequences, int directions, const Body& body) {
    for (int i = 0; i < plan_.workers(); ++i) new (progress_ + i) Team::Progress;
    parallel(plan_.workers(), [&](int worker) {
      const int size = plan_.team_size(), index = worker / size, part = index % plan_.parts;
      Team team(progress_ + index * size, size, worker % size);
      Job job{index / plan_.parts, part, sequences.part_start(part, plan_.parts),
              sequences.part_start(part + 1, plan_.parts)};
      const int end = plan_.split_directions ? job.direction + 1 : directions;
      for (; job.direction < end; ++job.direction) body(team, &slices_[index * plan_.slices], job);
    });
  }

 private:
  const Plan plan_;
  Team::Progress* progress_;
  std::vector<Slice> slices_;
};

// forward.cpp: writes the layer's output and its slabs of h_n.
template <class T>
void forward_layer(const Forward& pass, const Layer<T>& layer, const Tensor& output);

// streaming.cpp: a plan, if inference is a plain step of a few sequences; and the whole pass on it.
template <class T>
std::optional<Plan> streaming_plan(const Stack& stack);
template <class T>
void stream(const Forward& pass, const Plan& plan);

// backward.cpp: writes `grad_input`, if present, and the layer's other gradients.
template <class T>
void backward_layer(const Backward& pass, const Layer<T>& layer, const Tensor& grad_output,
                    const Tensor& grad_input);

}  // namespace fused_gru::cpu
