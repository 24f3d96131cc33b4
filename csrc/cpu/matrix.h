// Matrix products on register tiles.
#pragma once

#include "memory.h"

namespace fused_gru::cpu {

// The rows of a full tile, which is 3 vectors wide: with its operands it fills the registers.
constexpr int kTileRows = kRegisters / 4, kAccumulators = 3 * kTileRows;

// Two FMA units with a latency of four cycles need this many independent sums.
constexpr int kSumsInFlight = 8;

// The left factor, read one value at a time, so that it may be transposed at no cost.
template <class T>
struct Left {
  const T* data;
  int64_t row_stride, depth_stride;
};

template <class T>
Left<T> as_is(Matrix<T> matrix) {
  return {matrix.data, matrix.pitch, 1};
}

template <class T>
Left<T> transposed(Matrix<T> matrix) {
  return {matrix.data, 1, matrix.pitch};
}

// The right factor, read one vector at a time.
template <class T>
struct Right {
  const T* data;
  int64_t depth_stride, vector_stride;

  Right from(int64_t depth, int64_t vector) const {
    return {data + depth * depth_stride + vector * vector_stride, depth_stride, vector_stride};
  }
};

template <class T>
Right<T> by_rows(Matrix<T> matrix) {
  return {matrix.data, matrix.pitch, kLanes<T>};
}

// Packed weights: each row of `strips` is one vector's width of the factor, at every depth.
template <class T>
Right<T> by_strips(Matrix<T> strips) {
  return {strips.data, kLanes<T>, strips.pitch};
}

// What a time loop knows that makes its products faster.
struct Hints {
  // Walk the right factor from its far end, which the step before left in the cache.
  bool backwards = false;
  // The rows that the gates go on to read or write, a value for each unit: 5 saved, and 1 of the
  // output or its gradient. Each tile fetches its share, which costs nothing beside its arithmetic.
  Upcoming saved, output;
  int columns_per_unit = 1;  // of the result
};

// result = start + left * right.
template <class T>
struct Product {
  int64_t rows, depth, vectors;
  Left<T> left;         // (rows, depth)
  Right<T> right;       // (depth, vectors * lanes)
  Matrix<T> start;      // absent, one row, or `result` itself
  Matrix<T> result;     // (rows, vectors * lanes)
  bool paired = false;  // whether the factors hold pairs, which `depth` counts: see pairs.h
  Hints* hints = nullptr;
};

template <class T>
void multiply(const Product<T>& product);

}  // namespace fused_gru::cpu
