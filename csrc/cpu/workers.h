// Spreads a layer's pass over teams of threads, as its plan says.
#pragma once

#include <new>

#include "cpu/gemm/product.h"
#include "cpu/planner.h"
#include "cpu/scratch.h"
#include "cpu/sequences.h"
#include "cpu/team.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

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
      constexpr int64_t kRows = NativeTile::kRows;
      const int64_t even = ceil_div(even_pieces(last - start, plan.sequences), kRows) * kRows;
      const int64_t count = std::min({even, plan.sequences, last - start});
      body(Sweep{sequences, start, count, descending});
      start += count;
    } while (start < last);
  }
};

// Takes each block of a sweep, and at least one, through early(team, block) and then
// late(team, block). In a pipeline each of the two stages has its own thread, one block apart.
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

  // `work` says what is to be computed. It goes on to the constructor of each slice.
  template <class Work>
  void carve(Scratch& scratch, const Work& work) {
    const auto apart = [&] {
      if (plan_.workers() > 1) scratch.gap();
    };
    progress_ = scratch.take<Team::Progress>(plan_.workers());
    slices_.clear();
    for (int team = 0; team < plan_.teams(); ++team) {
      apart();
      const typename Slice::Shared shared(scratch, plan_, work);
      for (int i = 0; i < plan_.slices; ++i) {
        apart();
        slices_.emplace_back(scratch, plan_, shared, i, work);
      }
    }
  }

  // Each member of each team calls body(team, the team's slices, job) for the team's jobs. Unless
  // it `launches`, this thread does the work of them all.
  template <class Body>
  void run(const Sequences& sequences, int directions, const Body& body, bool launches = true) {
    const int size = plan_.team_size();
    const auto work = [&](int index, Team team) {
      const int part = index % plan_.parts;
      Job job{index / plan_.parts, part, sequences.part_start(part, plan_.parts),
              sequences.part_start(part + 1, plan_.parts)};
      const int end = plan_.split_directions ? job.direction + 1 : directions;
      for (; job.direction < end; ++job.direction) body(team, &slices_[index * plan_.slices], job);
    };
    const int count = launches ? plan_.workers() : 1;
    for (int i = 0; count > 1 && i < count; ++i) new (progress_ + i) Team::Progress;
    parallel(count, [&](int worker) {
      const int first = worker / size, end = launches ? first + 1 : plan_.teams();
      for (int index = first; index < end; ++index) {
        work(index, Team(launches ? progress_ + index * size : nullptr, size, worker % size));
      }
    });
  }

  std::vector<Slice>& slices() { return slices_; }

 private:
  const Plan plan_;
  Team::Progress* progress_;
  std::vector<Slice> slices_;
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
