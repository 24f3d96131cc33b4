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
    panels = scratch.matrix<T>(gates * units.vectors(),
                               (gemm->operands(k) + gemm->trailer) * gemm->width);
  }

  // The panels from this gate and unit on.
  Matrix<T> from(int gate, int64_t unit) const {
    return panels.from(gate * units.vectors() + (unit - units.first) / kLanes<T>, 0);
  }

  // `stage` is (lanes, k).
  void pack(const Tensor& weights, Matrix<T> stage, const Tensor& scales = {}) const {
    const int64_t end = units.first + units.count;
    for (int gate = 0; gate < gates; ++gate) {
      for (int64_t unit = units.first; unit < end; unit += kLanes<T>) {
        const Rows rows{weights.from(0, gate * hidden + unit, 0),
                        std::min<int64_t>(kLanes<T>, end - unit)};
        gemm->pack_panel(rows, scales.from(0, 0, gate * hidden + unit), k, stage,
                         from(gate, unit).data);
      }
    }
  }
};

// See InstructionSet.
PrepackedWeights prepack(const Stack& stack, const std::vector<Storage>& storages);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
