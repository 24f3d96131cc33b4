// The inner loop: a matrix product on register tiles, for any number format. A format provides
//
//   Value, Sums                    the type of results, and a register of sums or of operands
//   kRows, kAccumulators           the height of a full tile, and the most registers of sums
//   kSumsInFlight                  the independent sums that hide the latency of multiply_add
//   kMaxK                          the most operands that one pass over a tile should take
//   broadcast(a), load(b)          one operand of A in every lane; a vector of operands of B
//   multiply_add(a, b, sums)
//   values(sums, a, b)             a register of results; a and b point past the last operands
#pragma once

#include <algorithm>

#include "cpu/gemm/product.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

template <class Format>
class Tiles {
  using T = typename Format::Value;

 public:
  // Cuts a large product into blocks that suit the caches.
  static void multiply(const Product<T>& product) {
    if (product.rows == 0 || product.vectors == 0) return;
    // A band of A's rows should stay in L2 beside the columns of B that a tile reads.
    constexpr int64_t kBandValues = (256 << 10) / sizeof(T);
    // The prefetcher follows only so many long rows at once. That limits K where B is not in
    // panels, and the height of a band where K is short and the result wide.
    constexpr int64_t kOpenRows = 48, kLongRow = 512 / sizeof(T);
    const int64_t max_k = product.b.k_stride >= kLongRow ? kOpenRows : Format::kMaxK;
    if (product.k <= max_k && product.rows <= kOpenRows) return multiply_block(product);

    const int64_t k_step = even_pieces(std::max<int64_t>(product.k, 1), max_k);
    const bool shallow = k_step <= 2 * kOpenRows && product.result.pitch >= 2 * kLongRow;
    const int64_t band = even_pieces(product.rows, shallow ? kOpenRows : kBandValues / k_step);
    const int64_t rows = ceil_div(band, Format::kAccumulators) * Format::kAccumulators;
    Product<T> block = product;
    for (int64_t row = 0; row < product.rows; row += rows) {
      block.rows = std::min(rows, product.rows - row);
      block.result = product.result.from(row, 0);
      for (int64_t k = 0; k == 0 || k < product.k; k += k_step) {
        block.k = std::min(k_step, product.k - k);
        block.a.data = product.a.data + row * product.a.row_stride + k * product.a.k_stride;
        block.b = product.b.from(k, 0);
        block.start = k == 0 ? product.start.from(row, 0) : block.result;
        multiply_block(block);
      }
    }
  }

 private:
  static constexpr int kMaxRows = std::max(Format::kRows, 6), kMaxVectors = 8;

  // Computes `count` tiles of kRows by kVectors, one below the other, from (row, vector) on.
  template <int kRows, int kVectors>
  static void tile(const Product<T>& product, int64_t row, int64_t vector, int64_t count) {
    using S = Simd<T>;
    using Sums = typename Format::Sums;
    // A small tile keeps several sets of sums, which take turns along K.
    constexpr int kSize = kRows * kVectors;
    constexpr int kSets = std::min<int>(
        {int{ceil_div(Format::kSumsInFlight, kSize)}, Format::kAccumulators / kSize, 4});
    const MatrixA<T> all_a = product.a;
    const MatrixB<T> all_b = product.b.from(0, vector);
    const int64_t k_size = product.k;
    const int64_t rounds =
        kSets > 1 && product.hints && product.hints->in_order ? 0 : k_size / kSets;

    for (; count > 0; --count, row += kRows) {
      Sums sums[kSets][kRows][kVectors];
      unrolled<kSets * kSize>([&](int i) FUSED_GRU_LAMBDA {
        sums[i / kSize][i / kVectors % kRows][i % kVectors] = Sums{};
      });
      const T* a = all_a.data + row * all_a.row_stride;
      const T* b = all_b.data;
      const Matrix<T> result = product.result.from(row, vector * kLanes<T>);
      if constexpr (kRows >= kPrefetchingRows) {
        if (Hints* hints = product.hints) {
          unrolled<2>([&](int i) FUSED_GRU_LAMBDA {
            hints->memory[i].fetch(hints->rates[i] * (kSize * kVectorBytes / 16));
          });
        }
      }
      if constexpr (kRows >= Format::kRows) {
        unrolled<kRows>([&](int i) FUSED_GRU_LAMBDA {
          __builtin_prefetch(result[i]);
          __builtin_prefetch(result[i] + kVectors * kLanes<T> - 1);
        });
      }
      const auto accumulate = [&](int set) FUSED_GRU_LAMBDA {
        const auto of_a = [&](int i) FUSED_GRU_LAMBDA {
          return Format::broadcast(a + i * all_a.row_stride);
        };
        const auto of_b = [&](int j) FUSED_GRU_LAMBDA {
          return Format::load(b + j * all_b.vector_stride);
        };
        // Hold the shorter side in registers and stream the other past it.
        constexpr bool kTall = kRows >= kVectors;
        constexpr int kHeld = kTall ? kVectors : kRows;
        Sums held[kHeld];
        unrolled<kHeld>([&](int h) FUSED_GRU_LAMBDA { held[h] = kTall ? of_b(h) : of_a(h); });
        unrolled<kSize / kHeld>([&](int s) FUSED_GRU_LAMBDA {
          const Sums streamed = kTall ? of_a(s) : of_b(s);
          unrolled<kHeld>([&](int h) FUSED_GRU_LAMBDA {
            Sums& sum = kTall ? sums[set][s][h] : sums[set][h][s];
            sum = kTall ? Format::multiply_add(streamed, held[h], sum)
                        : Format::multiply_add(held[h], streamed, sum);
          });
        });
        a += all_a.k_stride;
        b += all_b.k_stride;
      };
      for (int64_t k = rounds; k > 0; --k) unrolled<kSets>(accumulate);
      for (int64_t k = k_size - rounds * kSets; k > 0; --k) accumulate(0);

      const Matrix<T> start = product.start.from(row, vector * kLanes<T>);
      const auto finish = [&](auto add_start) FUSED_GRU_LAMBDA {
        unrolled<kSize>([&](int n) FUSED_GRU_LAMBDA {
          const int i = n / kVectors, j = n % kVectors;
          Sums sum = sums[0][i][j];
          unrolled<kSets - 1>([&](int set) FUSED_GRU_LAMBDA { sum += sums[set + 1][i][j]; });
          auto values = Format::values(sum, a + i * all_a.row_stride, b + j * all_b.vector_stride);
          if constexpr (add_start) values += S::load(start[i] + j * kLanes<T>);
          S::store(result[i] + j * kLanes<T>, values);
        });
      };
      start ? finish(std::true_type{}) : finish(std::false_type{});
    }
  }

  using Tile = void (*)(const Product<T>&, int64_t, int64_t, int64_t);

  static constexpr int widest_tile(int rows) {
    return std::min(Format::kAccumulators / rows, kMaxVectors);
  }

  template <int kRows, int kVectors>
  static constexpr Tile tile_if_it_fits() {
    if constexpr (kVectors <= widest_tile(kRows)) return tile<kRows, kVectors>;
    return nullptr;
  }

  template <int... I>
  static FUSED_GRU_INLINE Tile tile_of(int rows, int vectors, std::integer_sequence<int, I...>) {
    static constexpr Tile kAll[] = {tile_if_it_fits<I / kMaxVectors + 1, I % kMaxVectors + 1>()...};
    return kAll[(rows - 1) * kMaxVectors + vectors - 1];
  }

  // Runs all rows of A past `width` vectors of B's columns.
  static FUSED_GRU_INLINE void multiply_columns(const Product<T>& product, int first, int width) {
    const int64_t rows = product.rows;
    const auto run = [&](int height, int64_t row, int64_t count) {
      constexpr std::make_integer_sequence<int, kMaxRows * kMaxVectors> kShapes;
      tile_of(height, width, kShapes)(product, row, first, count);
    };
    if (rows <= kMaxRows) return run(rows, 0, 1);
    const bool tall = width <= widest_tile(kMaxRows);
    const int height = tall ? kMaxRows : Format::kRows;
    int64_t count = tall ? rows / kMaxRows : rows / Format::kRows;
    int rest = rows - count * height;
    // Two tiles of middling height are faster than a full one and a sliver.
    const bool sliver = rest > 0 && 2 * rest < height;
    if (sliver) --count, rest += height;
    if (count > 0) run(height, 0, count);
    if (sliver) run(rest / 2, rows - rest, 1), rest -= rest / 2;
    if (rest > 0) run(rest, rows - rest, 1);
  }

  // Takes B's columns in groups of about equal width.
  static void multiply_block(const Product<T>& product) {
    const int vectors = product.vectors;
    const int widest = product.rows <= kMaxRows ? widest_tile(product.rows)
                                                : Format::kAccumulators / Format::kRows;
    if (vectors <= widest) return multiply_columns(product, 0, vectors);
    const bool backwards = product.hints && product.hints->backwards;
    const int groups = (vectors + widest - 1) / widest;
    const int narrow = vectors / groups, wide_groups = vectors % groups;
    for (int i = 0; i < groups; ++i) {
      const int group = backwards ? groups - 1 - i : i;
      multiply_columns(product, group * narrow + std::min(group, wide_groups),
                       narrow + (group < wide_groups));
    }
  }
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
