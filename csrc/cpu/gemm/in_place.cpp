#include "cpu/gemm/in_place.h"

#include <algorithm>

#include "cpu/simd/conversions.h"
#include "cpu/simd/elementwise.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

// Weights are read as many short rows side by side, which the processor does not foresee. Given
// where the next group of rows starts, this fetches as much of it as column k is of this group.
template <class T, class Stored>
FUSED_GRU_INLINE void fetch_ahead(const Stored* next_group, int64_t k, int rows = kLanes<T>) {
  const char* first = reinterpret_cast<const char*>(next_group + k * rows);
  const int bytes = rows * kLanes<T> * sizeof(Stored);
  for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(first + i);
}

// For each of kRows rows of `a`, its dot products with kCount rows of weights, partly folded.
template <class T, class Format, int kRows, int kCount, bool kFetch>
FUSED_GRU_INLINE Vec<T, kRows> dots(Matrix<T> a, int64_t k_size,
                                    const typename Format::Stored* const* weights, int64_t ahead) {
  using S = Simd<T>;
  if constexpr (kCount > NativeTile::kSumsInFlight || kRows * kCount > NativeTile::kAccumulators) {
    const auto low = dots<T, Format, kRows, kCount / 2, kFetch>(a, k_size, weights, ahead);
    const auto high =
        dots<T, Format, kRows, kCount / 2, kFetch>(a, k_size, weights + kCount / 2, ahead);
    return Vec<T, kRows>::from([&](int i) FUSED_GRU_LAMBDA {
      return S::template fold<kCount / 2>(low.at[i], high.at[i]);
    });
  } else {
    using V = Vec<T, kRows>;
    V sums[kCount];
    unrolled<kCount>([&](int j) FUSED_GRU_LAMBDA { sums[j] = 0; });
    int64_t k = 0;
    const auto step = [&](const auto& load) FUSED_GRU_LAMBDA {
      const V values = V::from([&](int i) FUSED_GRU_LAMBDA { return load(Plain<T>{}, a[i] + k); });
      unrolled<kCount>([&](int j) FUSED_GRU_LAMBDA {
        auto weight = load(Format{}, weights[j] + k);
        if constexpr (kRows > 1) S::keep_in_register(weight);
        sums[j] = fma(values, V::from([&](int) FUSED_GRU_LAMBDA { return weight; }), sums[j]);
      });
    };
    for (; k + kLanes<T> <= k_size; k += kLanes<T>) {
      if constexpr (kFetch) fetch_ahead<T>(weights[0] + ahead, k, kCount);
      step([&](auto format, const void* from) FUSED_GRU_LAMBDA { return format.load(from); });
    }
    if (const int rest = k_size - k) {
      step([&]([[maybe_unused]] auto format, const auto* from) FUSED_GRU_LAMBDA {
        if constexpr (std::is_same_v<Format, Plain<T>>) {
          return S::load(from, rest);
        } else {
          // The last whole vector, less what has been counted.
          const int counted = kLanes<T> - rest;
          return S::first_lanes(counted) ? S::broadcast(0) : format.load(from - counted);
        }
      });
    }
    unrolled<__builtin_ctz(kCount)>([&](auto stage) FUSED_GRU_LAMBDA {
      constexpr int kDistance = 1 << stage;
      unrolled<kCount / kDistance / 2>([&](int j) FUSED_GRU_LAMBDA {
        sums[j] = V::from([&](int i) FUSED_GRU_LAMBDA {
          return S::template fold<kDistance>(sums[2 * j].at[i], sums[2 * j + 1].at[i]);
        });
      });
    });
    return sums[0];
  }
}

template <class T, class Format>
void multiply_by_dots(Matrix<T> a, int64_t rows, int64_t k_size,
                      Matrix<typename Format::Stored> weights, int64_t columns, Matrix<T> start,
                      Matrix<T> result) {
  for (int64_t column = 0; column < columns; column += kLanes<T>) {
    const typename Format::Stored* group[kLanes<T>];
    unrolled<kLanes<T>>(
        [&](int j) FUSED_GRU_LAMBDA { group[j] = weights[std::min(column + j, columns - 1)]; });
    int64_t row = 0;
    const auto take = [&](auto height) FUSED_GRU_LAMBDA {
      for (; row + height <= rows; row += height) {
        const Elements<T, height, true> at{row, column, columns};
        const auto sums =
            row == 0 ? dots<T, Format, height, kLanes<T>, true>(a, k_size, group,
                                                                kLanes<T> * weights.pitch)
                     : dots<T, Format, height, kLanes<T>, false>(a.from(row, 0), k_size, group, 0);
        at.store(result, start ? sums + at.load(start) : sums);
      }
    };
    take(std::integral_constant<int, NativeTile::kAccumulators / 4>{});
    take(std::integral_constant<int, 2>{});
    take(std::integral_constant<int, 1>{});
  }
}

}  // namespace

template <class T>
void transpose_to_panel(Matrix<T> weights, int count, int64_t k_size, T* panel) {
  using S = Simd<T>;
  constexpr int kSize = kLanes<T>;
  typename S::Register block[kSize];
  int64_t k = 0;
  for (; count == kSize && k + kSize <= k_size; k += kSize) {
    unrolled<kSize>([&](int i) FUSED_GRU_LAMBDA { block[i] = S::load(weights[i] + k); });
    fetch_ahead<T>(weights[kSize], k);
    S::transpose(block);
    unrolled<kSize>([&](int i) FUSED_GRU_LAMBDA { S::store(panel + (k + i) * kSize, block[i]); });
  }
  for (; k < k_size; k += kSize) {
    const int width = std::min<int64_t>(kSize, k_size - k);
    unrolled<kSize>([&](int i) FUSED_GRU_LAMBDA {
      block[i] = i < count ? S::load(weights[i] + k, width) : S::broadcast(0);
    });
    S::transpose(block);
    unrolled<kSize>([&](int i) FUSED_GRU_LAMBDA {
      if (i < width) S::store(panel + (k + i) * kSize, block[i]);
    });
  }
}

template <class T>
void copy_to_panels(Striped<T> from, int64_t rows, int64_t columns, Matrix<T> mask,
                    Matrix<T> panels) {
  elementwise<T>(rows, columns, [=](auto at) FUSED_GRU_LAMBDA {
    at.store_in_panels(panels, at.masked(at.load_exact(from), mask));
  });
}

template <class T>
void multiply_in_place(Matrix<T> a, int64_t rows, int64_t k_size, const Tensor& weights,
                       int64_t columns, Matrix<T> start, Matrix<T> result) {
  with_format<T>(weights.dtype, [&](auto format) {
    using Format = decltype(format);
    multiply_by_dots<T, Format>(a, rows, k_size, in_place<typename Format::Stored>(weights),
                                columns, start, result);
  });
}

template <class T>
void multiply_across_rows(Matrix<T> a_panels, int64_t vectors, int64_t k_size, Matrix<T> weights,
                          int64_t columns, Matrix<T> start, Matrix<T> result) {
  using S = Simd<T>;
  constexpr int64_t kSize = kLanes<T>, kColumns = 48, kVectors = 6;
  alignas(kCacheLine) T buffer[kColumns * kVectors * kSize];
  const Matrix<T> transposed_result{buffer, kVectors * kSize};
  for (int64_t first = 0; first < columns; first += kColumns) {
    const int64_t count = std::min(kColumns, columns - first);
    for (int64_t vector = 0; vector < vectors; vector += kVectors) {
      const int64_t width = std::min(kVectors, vectors - vector);
      gemm_for<T>(GemmFormat::native)
          .multiply({.rows = count,
                     .k = k_size,
                     .vectors = width,
                     .a = as_is(weights.from(first, 0)),
                     .b = by_panels(a_panels.from(vector, 0)),
                     .result = transposed_result});
      for (int64_t j = 0; j < count; j += kSize) {
        for (int64_t v = 0; v < width; ++v) {
          Vec<T, kSize> block = Vec<T, kSize>::from([&](int i) FUSED_GRU_LAMBDA {
            return S::load(transposed_result[std::min(j + i, count - 1)] + v * kSize);
          });
          S::transpose(block.at);
          const Elements<T, kSize, true> at{(vector + v) * kSize, first + j, columns};
          at.store(result, start ? block + at.load(start) : block);
        }
      }
    }
  }
}

template void copy_to_panels(Striped<float>, int64_t, int64_t, Matrix<float>, Matrix<float>);
template void copy_to_panels(Striped<double>, int64_t, int64_t, Matrix<double>, Matrix<double>);
template void transpose_to_panel(Matrix<float>, int, int64_t, float*);
template void transpose_to_panel(Matrix<double>, int, int64_t, double*);
template void multiply_in_place(Matrix<float>, int64_t, int64_t, const Tensor&, int64_t,
                                Matrix<float>, Matrix<float>);
template void multiply_in_place(Matrix<double>, int64_t, int64_t, const Tensor&, int64_t,
                                Matrix<double>, Matrix<double>);
template void multiply_across_rows(Matrix<float>, int64_t, int64_t, Matrix<float>, int64_t,
                                   Matrix<float>, Matrix<float>);
template void multiply_across_rows(Matrix<double>, int64_t, int64_t, Matrix<double>, int64_t,
                                   Matrix<double>, Matrix<double>);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
