// The result of a product whose K is split over a team's slices.
//
// In backward, each slice multiplies the gradients of its own gates by its own rows of the weights,
// and then collects its columns from all slices. So one value for each unit passes between cores,
// and the gradients of its three gates stay where they are.
#pragma once

#include "cpu/scratch.h"
#include "cpu/simd/elementwise.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

template <class T>
class PartialSums {
 public:
  PartialSums() = default;
  PartialSums(Scratch& scratch, int slices, int64_t rows, int64_t columns)
      : slices_(slices), rows_(rows), all_(scratch.matrix<T>(slices * rows, columns)) {}

  // Where a slice puts its share.
  Matrix<T> of(int slice) const { return all_.from(slice * rows_, 0); }

  // The sum of the shares, in their order, for some columns. It goes into `room` unless there is
  // only one share.
  Matrix<T> collect(int64_t rows, Columns<T> columns, Matrix<T> room) const {
    Matrix<T> sum = of(0).from(0, columns.first);
    for (int slice = 1; slice < slices_; ++slice, sum = room) {
      const Matrix<T> share = of(slice).from(0, columns.first);
      elementwise<T>(rows, columns.count, [=](auto at) FUSED_GRU_LAMBDA {
        at.store(room, at.load(sum) + at.load(share));
      });
    }
    return sum;
  }

 private:
  int slices_ = 0;
  int64_t rows_ = 0;
  Matrix<T> all_;
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
