// The kernels' building blocks on their own, and the processor's limit beside them.
#include <algorithm>
#include <random>

#include "cpu/gemm/product.h"
#include "cpu/simd/activations.h"
#include "cpu/simd/elementwise.h"

using namespace fused_gru;
using namespace fused_gru::cpu::FUSED_GRU_ISA;

namespace {

Matrix<float> random_matrix(int64_t rows, int64_t columns) {
  alignas(64) static float pool[1 << 23];
  static int64_t used = 0;
  const int64_t pitch = (ceil_div(columns, 16) | 1) * 16;
  if (used + rows * pitch > static_cast<int64_t>(std::size(pool))) used = 0;
  const Matrix<float> matrix{pool + used, pitch};
  used += rows * pitch;
  std::minstd_rand generator;
  std::uniform_real_distribution<float> uniform(-2, 2);
  std::generate_n(matrix.data, rows * pitch, [&] { return uniform(generator); });
  return matrix;
}

Product<float> product;
const Gemm<float>* gemm;

}  // namespace

// Independent FMAs on registers. Returns the FLOPs done.
extern "C" double peak(int calls) {
  constexpr int kChains = 12, kRounds = 10000;
  using V = Vec<float, kChains>;
  const volatile float unknown = 0.5f;
  const V factor = float{unknown};
  V sums = V::from([&](int) { return Simd<float>::broadcast(unknown); });
  for (int64_t i = 0; i < int64_t{calls} * kRounds; ++i) sums = fma(factor, factor, sums);
  [[maybe_unused]] volatile float sink;
  unrolled<kChains>([&](int i) { sink = Simd<float>::sum(sums.at[i]); });
  return 2.0 * calls * kRounds * kChains * kLanes<float>;
}

// Reads as many floats in order, `calls` times.
extern "C" void run_reads(int calls, int count) {
  using V = Vec<float, 8>;
  static const Matrix<float> from = random_matrix(1, 1 << 20);
  V sums = 0;
  for (; calls > 0; --calls) {
    for (const float* at = from.data; at < from.data + count; at += 8 * kLanes<float>) {
      sums = sums + V::from([&](int i) { return Simd<float>::load(at + i * kLanes<float>); });
    }
  }
  [[maybe_unused]] volatile float sink;
  unrolled<8>([&](int i) { sink = Simd<float>::sum(sums.at[i]); });
}

// Either rows times prepacked weights, or the transposed product that gives a weight's gradient.
extern "C" void prepare_product(int rows, int depth, int columns, int gradient, int int8) {
  gemm = int8 ? &kInt8Gemms[has_int8_dot()] : &kFloat32Gemm;
  const int64_t vectors = vectors_for<float>(columns), k = gemm->operands(depth);
  const int64_t room = k + gemm->trailer;
  const Matrix<float> result = random_matrix(rows, columns);
  product = {rows, k, vectors, {}, {}, {}, result};
  product.a = gradient ? transposed(random_matrix(k, rows)) : as_is(random_matrix(rows, room));
  product.b = by_panels(random_matrix(vectors, room * kLanes<float>));
  if (gradient) product.start = result;
}

extern "C" void run_product(int calls) {
  static Hints hints;
  product.hints = &hints;
  for (; calls > 0; --calls, hints.backwards ^= true) gemm->multiply(product);
}

// Each call takes 2048 values.
extern "C" void run_activation(int calls, int tanh) {
  static const Matrix<float> from = random_matrix(16, 128), to = random_matrix(16, 128);
  for (; calls > 0; --calls) {
    elementwise<float>(16, 128, [=](auto at) FUSED_GRU_LAMBDA {
      using Math = step::Math<typename decltype(at)::V>;
      at.store(to, tanh ? Math::tanh(at.load(from)) : Math::sigmoid(at.load(from)));
    });
    asm volatile("" ::: "memory");
  }
}
