// A weight matrix in panels, for the forward product. The layout depends on the matrix and the
// number format alone, so one copy of all units serves every plan.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/scratch.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// The transpose of weights of shape (gates * H, k): for each gate, a panel for each vector of
// `units`.
template <class T>
struct Prepacked {
  const Gemm<T>* gemm;
  int gates;
  int64_t hidden, k;
  Columns<T> units;
  Matrix<T> panels = {};

  void allocate(Scratch& scratch) {
    panels = scratch.matrix<T>(gates * units.vectors(), gemm->operands(k) * kLanes<T>);
  }

  // The panels from this gate and unit on.
  Matrix<T> from(int gate, int64_t unit) const {
    return panels.from(gate * units.vectors() + (unit - units.first) / kLanes<T>, 0);
  }

  // `stage` is (lanes, k).
  void pack(const Tensor& weights, Matrix<T> stage) const {
    const int64_t end = units.first + units.count;
    for (int gate = 0; gate < gates; ++gate) {
      for (int64_t unit = units.first; unit < end; unit += kLanes<T>) {
        const Rows rows{weights.from(0, gate * hidden + unit, 0),
                        std::min<int64_t>(kLanes<T>, end - unit)};
        gemm->pack_panel(rows, k, stage, from(gate, unit).data);
      }
    }
  }
};

// All matrices of a stack, in memory of their own.
template <class T>
PrepackedWeights prepack(const Stack& stack, GemmFormat format) {
  const int64_t hidden = stack.hidden;
  PrepackedWeights result{format, std::vector<PrepackedWeights::Cell>(stack.weights.size()), {}};
  Scratch scratch;
  scratch.allocate([&] {
    const Matrix<T> stage = scratch.matrix<T>(kLanes<T>, stack.inputs + stack.inputs_of(1));
    const auto packed = [&](const Tensor& weights, int64_t k) {
      Prepacked<T> matrix{&gemm_for<T>(format), stack.gates(), hidden, k, {0, hidden}};
      matrix.allocate(scratch);
      if (matrix.panels) matrix.pack(weights, stage);
      return PrepackedWeights::Matrix{matrix.panels.data, matrix.panels.pitch};
    };
    for (size_t i = 0; i < stack.weights.size(); ++i) {
      result.cells[i] = {packed(stack.weights[i].weight_ih, stack.inputs_of(i / stack.directions)),
                         packed(stack.weights[i].weight_hh, hidden)};
    }
  });
  result.memory = scratch.release();
  return result;
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
