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

  // Calls body(rows, first row, panel) for the rows of weights that each panel takes.
  template <class Body>
  void for_each_panel(const Tensor& weights, const Body& body) const {
    const int64_t end = units.first + units.count;
    for (int gate = 0; gate < gates; ++gate) {
      for (int64_t unit = units.first; unit < end; unit += kLanes<T>) {
        const int64_t row = gate * hidden + unit, count = std::min<int64_t>(kLanes<T>, end - unit);
        body(Rows{weights.from(0, row, 0), count}, row, from(gate, unit).data);
      }
    }
  }

  // `stage` is (lanes, k).
  void pack(const Tensor& weights, Matrix<T> stage, const Tensor& scales = {}) const {
    for_each_panel(weights, [&](const Rows& rows, int64_t first_row, T* panel) {
      gemm->pack_panel(rows, scales.from(0, 0, first_row), k, stage, panel);
    });
  }
};

// sparse_int8.cpp: whether int8 weights have enough blocks of zeros that skipping them is faster.
// Their panels then differ in size, and pack_sparse takes the place of `allocate` and `pack`.
bool is_sparse(const Prepacked<float>& matrix, const Tensor& weights);
void pack_sparse(Prepacked<float>& matrix, const Tensor& weights, const Tensor& scales,
                 Scratch& scratch);

// See InstructionSet.
PrepackedWeights prepack(const Stack& stack, const std::vector<Storage>& storages);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
