// Plain steps of a lone sequence, with the gates inside the recurrent product.
//
// One sequence has no other work to fill the time in which a gate waits for its sums. So a few
// vectors of units at a time take the product of r first, and form r while those of z and n run.
#pragma once

#include "cpu/forward_unit.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

template <class T>
struct LoneSteps {
  // The first step's matrices. Each later step takes the next row of the input terms. Several steps
  // at once must have all the units, and save nothing.
  ForwardRows<T> rows;
  int64_t count;
  Matrix<T> panels;     // of weight_hh, from the first of these units on
  int64_t gate_panels;  // from one gate to the next
  int64_t k;
  T* operand;        // (k): the state of all units before the first step
  Matrix<T> states;  // (count, units): the results; they may overwrite the input terms
  bool backwards;    // for the first step: see Hints
};

// The function for weights in this format, or null.
template <class T>
auto lone_steps_for(GemmFormat format) -> void (*)(const LoneSteps<T>&);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
