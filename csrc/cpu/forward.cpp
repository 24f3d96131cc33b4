// The forward time loop of one layer. The input is projected a block of steps at a time, so that
// the projection is still in the cache when the steps use it.
#include "cpu/forward.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

template <class T>
void run_sweep(Team& team, ForwardSlice<T>* slices, int direction, const Sweep& sweep,
               const Plan& plan) {
  const bool reset_after = slices[0].resets_after();
  const auto begin_block = [&](ForwardSlice<T>& slice, const Block& block) {
    if (block.begin == 0) slice.load_weights(direction), slice.start(sweep);
    slice.project(sweep, block);
  };
  // Slices project a block in the phase of its first step if they can. That saves a barrier, and
  // passes the time that the state takes to arrive.
  const auto begins_in_step = [&](const Block& block) {
    return plan.slices > 1 && !slices[0].overwrites_input() &&
           (block.begin > 0 || (sweep.steps > 0 && slices[0].reads_h0()));
  };
  const auto project = [&](Team& crew, const Block& block) {
    if (begins_in_step(block)) return;
    crew.phase([&](int i) {
      begin_block(slices[i], block);
      if (sweep.steps == 0) slices[i].finish(sweep);
    });
  };
  const auto recur = [&](Team& crew, const Block& block) {
    if (block.rows > 0 && plan.slices == 1 && slices[0].takes_blocks(sweep)) {
      slices[0].step_through(sweep, block);
      if (block.end == sweep.steps) slices[0].finish(sweep);
      return;
    }
    sweep.for_each_step(block, [&](int64_t position, int64_t offset) {
      const int64_t row = block.first_row + offset;
      const auto begin_step = [&](ForwardSlice<T>& slice) {
        if (position == 0) slice.load_weights(direction);
        slice.fetch_operand(sweep, position);
        if (position == block.begin && begins_in_step(block)) begin_block(slice, block);
      };
      if (!reset_after) {
        crew.phase(
            [&](int i) { begin_step(slices[i]), slices[i].reset_phase(sweep, position, row); });
      }
      crew.phase([&](int i) {
        if (reset_after) begin_step(slices[i]);
        reset_after ? slices[i].step(sweep, position, row)
                    : slices[i].candidate_phase(sweep, position, row);
        if (position == sweep.steps - 1) slices[i].finish(sweep);
      });
    });
  };
  for_each_block(team, plan, sweep, project, recur);
}

}  // namespace

template <class T>
void run_job(Team& team, ForwardSlice<T>* slices, const Job& job, const Sequences& sequences,
             const Plan& plan) {
  job.for_each_sweep(sequences, plan, job.direction == 1, [&](const Sweep& sweep) {
    run_sweep(team, slices, job.direction, sweep, plan);
  });
}

template <class T>
void forward_layer(const Forward& pass, const Layer<T>& layer, const Tensor& output) {
  const Plan plan = layer.plan(false, pass.prepacked);
  Scratch scratch;
  Workers<ForwardSlice<T>> workers(plan);
  scratch.allocate([&] { workers.carve(scratch, ForwardWork<T>{pass, layer, output}); });
  workers.run(layer.sequences, pass.directions, [&](Team& team, auto* slices, const Job& job) {
    run_job(team, slices, job, layer.sequences, plan);
  });
}

template void run_job(Team&, ForwardSlice<float>*, const Job&, const Sequences&, const Plan&);
template void run_job(Team&, ForwardSlice<double>*, const Job&, const Sequences&, const Plan&);
template void forward_layer(const Forward&, const Layer<float>&, const Tensor&);
template void forward_layer(const Forward&, const Layer<double>&, const Tensor&);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
