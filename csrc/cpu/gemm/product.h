// Matrix products, result = start + A * B, and the number formats that they run in.
#pragma once

#include "core/instruction_sets.h"
#include "cpu/simd/rows.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// The tile of float32 and float64 products. At 3 vectors wide, its sums and operands fill the
// registers.
struct NativeTile {
  static constexpr int kRows = kRegisters / 4, kAccumulators = 3 * kRows;
  // Two FMA units with a latency of four cycles need this many independent sums.
  static constexpr int kSumsInFlight = 8;
};

// A is read one operand at a time, so it may be transposed at no cost.
template <class T>
struct MatrixA {
  const T* data;
  int64_t row_stride, k_stride;
};

template <class T>
MatrixA<T> as_is(Matrix<T> matrix) {
  return {matrix.data, matrix.pitch, 1};
}

template <class T>
MatrixA<T> transposed(Matrix<T> matrix) {
  return {matrix.data, 1, matrix.pitch};
}

// B is read one vector of operands at a time.
template <class T>
struct MatrixB {
  const T* data;
  int64_t k_stride, vector_stride;

  MatrixB from(int64_t k, int64_t vector) const {
    return {data + k * k_stride + vector * vector_stride, k_stride, vector_stride};
  }
};

template <class T>
MatrixB<T> by_rows(Matrix<T> matrix) {
  return {matrix.data, matrix.pitch, kLanes<T>};
}

// A panel holds one vector's width of B's columns at every k, contiguously, so a tile of any shape
// can read it. Each row of `panels` is one.
template <class T>
MatrixB<T> by_panels(Matrix<T> panels, int width = kLanes<T>) {
  return {panels.data, width, panels.pitch};
}

// Tiles of fewer rows have no time to spare for Hints::memory.
constexpr int kPrefetchingRows = 4;

// What a time loop knows that makes its products faster.
struct Hints {
  // Walk B from its far end, which the step before left in the cache.
  bool backwards = false;
  // Add along K in order, so that a row's result does not depend on how many rows there are.
  bool in_order = false;
  // Memory that the loop touches next. Each tile prefetches a share, which is free beside its
  // arithmetic: `rates` says how many bytes, for 16 bytes of the tile's result.
  Prefetch memory[2] = {};
  int rates[2] = {0, 0};
};

// An operand takes the room of one T, whatever its format: see Gemm::group.
template <class T>
struct Product {
  int64_t rows, k, vectors;
  MatrixA<T> a;          // (rows, k) operands
  MatrixB<T> b;          // (k, vectors * lanes) operands
  Matrix<T> start = {};  // absent, one row, or `result` itself
  Matrix<T> result;      // (rows, vectors * lanes)
  Hints* hints = nullptr;
};

// What the time loops need of a number format. Each format fills one in, in a file of its own.
template <class T>
struct Gemm {
  // How many consecutive values along K make one operand.
  int group = 1;
  int width = kLanes<T>;  // the room that a vector of B's operands takes
  int trailer = 0;        // the room, in operands, that follows those of a row of A or a panel of B
  void (*multiply)(const Product<T>& product);
  // Fills a panel with the transpose of up to a vector's count of rows of weights, `k` values long.
  // `stage` has room for those rows. `scales` are theirs, if they are int8.
  void (*pack_panel)(const Rows& weights, const Tensor& scales, int64_t k, Matrix<T> stage,
                     T* panel);
  // These turn values into operands, with K along the rows or down the columns. Going down,
  // they read rows that are padded to whole vectors, and may work in place. Null if a value is an
  // operand as it is, or if the format is not for backward.
  void (*convert_along)(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to) = nullptr;
  void (*convert_down)(Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> to) = nullptr;
  // After convert_along, if rounding has lost the small values of some rows: replaces those rows by
  // what it left out, and the others by zeros, and returns true. Null if it never loses them.
  bool (*keep_remainders)(Matrix<T> values, int64_t rows, int64_t columns,
                          Matrix<T> operands) = nullptr;

  bool converts() const { return convert_along != nullptr; }
  int64_t operands(int64_t values) const { return group == 1 ? values : ceil_div(values, group); }
};

extern const Gemm<float> kFloat32Gemm, kBfloat16Gemm, kFloat16WeightsGemm, kBfloat16WeightsGemm;
// Without and with an instruction for dot products.
extern const Gemm<float> kInt8Gemms[2], kSparseInt8Gemms[2];
extern const Gemm<double> kFloat64Gemm;

// Whether this processor can run kBfloat16Gemm, and whether that is faster than float32.
bool has_bfloat16_gemm();
bool has_fast_bfloat16_gemm();
// Whether it has that instruction for this instruction set.
bool has_int8_dot();

template <class T>
const Gemm<T>& gemm_for([[maybe_unused]] GemmFormat format,
                        [[maybe_unused]] bool int8_dot = false) {
  if constexpr (std::is_same_v<T, double>) {
    return kFloat64Gemm;
  } else {
    switch (format) {
      case GemmFormat::bfloat16:
        return kBfloat16Gemm;
      case GemmFormat::float16_weights:
        return kFloat16WeightsGemm;
      case GemmFormat::bfloat16_weights:
        return kBfloat16WeightsGemm;
      case GemmFormat::int8:
        return kInt8Gemms[int8_dot];
      case GemmFormat::sparse_int8:
        return kSparseInt8Gemms[int8_dot];
      default:
        return kFloat32Gemm;
    }
  }
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
