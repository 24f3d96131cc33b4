// One step of a few sequences through a whole stack. Nothing here is worth
// packing or blocking, so a team starts once, and each layer is one of its phases. It rounds as
// forward.cpp does, so that a step gives the same bits with and without gradients.
#include "cpu/forward_unit.h"
#include "cpu/workers.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

// One slice of the hidden units. "Gates" are columns [r | z | n] of these units.
template <class T>
class SingleStepSlice {
 public:
  struct Shared {
    Matrix<T> states[2];  // (B, H): layers read one and write the other in turn

    Shared(Scratch& scratch, const Plan&, const Stack& stack) {
      for (Matrix<T>& state : states) state = scratch.matrix<T>(stack.batch, stack.hidden);
    }
  };

  SingleStepSlice(Scratch& scratch, const Plan& plan, const Shared& shared, int index,
                  const Forward& pass)
      : pass_(pass), shared_(shared), units_(Columns<T>::share(pass.hidden, index, plan.slices)) {
    input_ = scratch.matrix<T>(pass.batch, pass.inputs);
    previous_ = scratch.matrix<T>(pass.batch, pass.hidden);
    for (T** row : {&bias_ih_, &bias_hh_}) *row = scratch.take<T>(pass_.gates() * units_.padded());
    input_terms_ = scratch.matrix<T>(pass.batch, pass_.gates() * units_.padded());
    recurrent_terms_ = scratch.matrix<T>(pass.batch, pass_.gates() * units_.padded());
    if (!pass.prepacked) return;
    of_input_.emplace(scratch, pass, pass.prepacked, units_, pass.inputs, plan, pass.batch);
    of_state_.emplace(scratch, pass, pass.prepacked, units_, pass.hidden, plan, pass.batch);
  }

  void step(int64_t layer) {
    const int64_t batch = pass_.batch, hidden = pass_.hidden, padded = units_.padded();
    const Weights& weights = pass_.weights[layer];
    if (layer == 0) read_rows({pass_.input, batch}, pass_.inputs, input_);
    read_rows({pass_.h0.from(layer, 0, 0), batch}, hidden, previous_);
    read_biases(pass_, layer, units_, bias_ih_, bias_hh_);
    const Matrix<T> below = layer == 0 ? input_ : shared_.states[~layer & 1];
    if (pass_.prepacked) {
      ForwardWeights<T>& of_below = layer == 0 ? *of_input_ : *of_state_;
      of_state_->load(pass_.prepacked->cells[layer].weight_hh);
      of_state_->apply(previous_, batch, 0, pass_.gates(), {}, recurrent_terms_);
      of_below.load(pass_.prepacked->cells[layer].weight_ih);
      of_below.project(below, batch, layer == 0, {bias_ih_, 0}, input_terms_);
    } else {
      affine(previous_, hidden, weights.weight_hh, nullptr, recurrent_terms_);
      affine(below, layer == 0 ? pass_.inputs : hidden, weights.weight_ih, bias_ih_, input_terms_);
    }

    const ForwardRows<T> rows{.count = batch,
                              .units = units_.count,
                              .gate_pitch = padded,
                              .input_terms = input_terms_,
                              .recurrent_terms = recurrent_terms_,
                              .candidate_bias = bias_hh_ + (pass_.gates() - 1) * padded,
                              .previous = own(previous_),
                              .variant = pass_.variant()};
    const Matrix<T> next = own(shared_.states[layer & 1]);
    for_each_unit<ForwardUnit, T>(
        rows, [=](auto& unit) FUSED_GRU_LAMBDA { unit.at.store(next, step::forward(unit)); });
    write_rows(next, units_.count, {pass_.h_n.from(layer, 0, units_.first), batch});
    if (layer < pass_.layers - 1) return;
    write_rows(next, units_.count, {pass_.output.from(0, 0, units_.first), batch});
  }

 private:
  // terms = a * weight^T + bias, if there is one.
  void affine(Matrix<T> a, int64_t k, const Tensor& weight, T* bias, Matrix<T> terms) const {
    const int64_t hidden = pass_.hidden, padded = units_.padded();
    const int together = units_.count == hidden && padded == hidden ? pass_.gates() : 1;
    for (int gate = 0; gate < pass_.gates(); gate += together) {
      multiply_in_place<T>(a, pass_.batch, k, weight.from(0, gate * hidden + units_.first, 0),
                           together * units_.count, Matrix<T>{bias, 0}.from(0, gate * padded),
                           terms.from(0, gate * padded));
    }
  }

  Matrix<T> own(Matrix<T> all_units) const { return all_units.from(0, units_.first); }

  const Forward& pass_;
  const Shared shared_;
  const Columns<T> units_;
  Matrix<T> input_, previous_;               // (B, I) and (B, H)
  T *bias_ih_, *bias_hh_;                    // (gates)
  Matrix<T> input_terms_, recurrent_terms_;  // (B, gates)
  std::optional<ForwardWeights<T>> of_input_,
      of_state_;  // for frozen weights, with I and H columns
};

}  // namespace

template <class T>
std::optional<Plan> single_step_plan(const Forward& stack) {
  // With more sequences, it is faster to share them out than the units.
  const bool few =
      stack.batch >= 1 && stack.batch <= 8 && ForwardWeights<T>::vectors_across(stack.batch) == 0;
  const bool plain = stack.directions == 1 && stack.reset_after && stack.norm == Norm::none &&
                     !stack.lengths && !stack.resets && !stack.masks &&
                     !stack.variant().scales_update && !stack.state_scale && !stack.residual;
  if (stack.steps != 1 || !few || !plain) return {};
  int64_t inputs = stack.inputs;
  for (const Weights& cell : stack.weights) {
    const bool readable =
        is_readable<T>(cell.weight_ih, inputs) && is_readable<T>(cell.weight_hh, stack.hidden);
    if (!readable && !stack.prepacked) return {};
    inputs = stack.hidden;
  }
  return choose_plan(single_step_of<T>(stack), this_machine());
}

template <class T>
void single_step(const Forward& pass, const Plan& plan) {
  Scratch scratch;
  Workers<SingleStepSlice<T>> workers(plan);
  scratch.allocate([&] { workers.carve(scratch, pass); });
  workers.run(Sequences(pass), 1, [&](Team& team, auto* slices, const Job&) {
    for (int64_t layer = 0; layer < pass.layers; ++layer) {
      team.phase([&](int i) { slices[i].step(layer); });
    }
  });
}

template std::optional<Plan> single_step_plan<float>(const Forward&);
template std::optional<Plan> single_step_plan<double>(const Forward&);
template void single_step<float>(const Forward&, const Plan&);
template void single_step<double>(const Forward&, const Plan&);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
