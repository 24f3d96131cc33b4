#include "matrix.h"

#include <algorithm>
#include <array>

#include "pairs.h"

namespace fused_gru::cpu {
namespace {

constexpr int kMaxRows = std::max(kTileRows, 6), kMaxVectors = 12;

// Computes `tiles` tiles of kRows by kVectors, one below the other, from the product's corner.
template <class T, bool kPaired, int kRows, int kVectors>
void tile(const Product<T>& product, int64_t row, int64_t vector, int64_t tiles) {
  using S = Simd<T>;
  using Register = typename S::Register;
  // A small tile keeps several sets of sums, which take turns along the depth.
  constexpr int kSize = kRows * kVectors, kWanted = kPaired ? Pairs::kSumsInFlight : kSumsInFlight;
  constexpr int kSets = std::min<int>({int{ceil_div(kWanted, kSize)}, kAccumulators / kSize, 4});
  const Left<T> left = product.left;
  const Right<T> right = product.right.from(0, vector);
  const int64_t depth = product.depth;

  for (; tiles > 0; --tiles, row += kRows) {
    Register sums[kSets][kRows][kVectors];
    unrolled<kSets * kRows * kVectors>([&](int i) FUSED_GRU_LAMBDA {
      sums[i / (kRows * kVectors)][i / kVectors % kRows][i % kVectors] = Register{};
    });
    const T* a = left.data + row * left.row_stride;
    const T* b = right.data;
    const Matrix<T> result = product.result.from(row, vector * kLanes<T>);
    if constexpr (kRows >= kTileRows) {
      if (Hints* hints = product.hints) {
        const int share = kRows * kVectors * kVectorBytes / hints->columns_per_unit;
        hints->saved.fetch(5 * share);
        hints->output.fetch(share);
      }
      unrolled<kRows>([&](int i) FUSED_GRU_LAMBDA {
        __builtin_prefetch(result[i]);
        __builtin_prefetch(result[i] + kVectors * kLanes<T> - 1);
      });
    }
    const auto step = [&](int set) FUSED_GRU_LAMBDA {
      const auto value = [&](int i) FUSED_GRU_LAMBDA {
        if constexpr (kPaired) return Pairs::broadcast(a + i * left.row_stride);
        if constexpr (!kPaired) return S::broadcast(a[i * left.row_stride]);
      };
      const auto column = [&](int j)
                              FUSED_GRU_LAMBDA { return S::load(b + j * right.vector_stride); };
      // Hold the shorter side in registers and stream the other past it.
      constexpr bool kTall = kRows >= kVectors;
      constexpr int kHeld = kTall ? kVectors : kRows;
      Register held[kHeld];
      unrolled<kHeld>([&](int h) FUSED_GRU_LAMBDA { held[h] = kTall ? column(h) : value(h); });
      unrolled<kRows * kVectors / kHeld>([&](int s) FUSED_GRU_LAMBDA {
        const Register streamed = kTall ? value(s) : column(s);
        unrolled<kHeld>([&](int h) FUSED_GRU_LAMBDA {
          Register& sum = kTall ? sums[set][s][h] : sums[set][h][s];
          if constexpr (kPaired) sum = Pairs::dot(streamed, held[h], sum);
          if constexpr (!kPaired) sum = S::fma(streamed, held[h], sum);
        });
      });
      a += left.depth_stride;
      b += right.depth_stride;
    };
    for (int64_t k = depth / kSets; k > 0; --k) unrolled<kSets>(step);
    for (int64_t k = depth % kSets; k > 0; --k) step(0);

    const Matrix<T> start = product.start.from(row, vector * kLanes<T>);
    const auto finish = [&](auto add_start) FUSED_GRU_LAMBDA {
      unrolled<kRows * kVectors>([&](int n) FUSED_GRU_LAMBDA {
        const int i = n / kVectors, j = n % kVectors;
        Register sum = sums[0][i][j];
        unrolled<kSets - 1>([&](int set) FUSED_GRU_LAMBDA { sum += sums[set + 1][i][j]; });
        if constexpr (add_start) sum += S::load(start[i] + j * kLanes<T>);
        S::store(result[i] + j * kLanes<T>, sum);
      });
    };
    start ? finish(std::true_type{}) : finish(std::false_type{});
  }
}

template <class T>
using Tile = void (*)(const Product<T>&, int64_t, int64_t, int64_t);

constexpr int widest_tile(int rows) { return std::min(kAccumulators / rows, kMaxVectors); }

template <class T, bool kPaired, int kRows, int kVectors>
constexpr Tile<T> tile_if_it_fits() {
  if constexpr (kVectors <= widest_tile(kRows)) return tile<T, kPaired, kRows, kVectors>;
  return nullptr;
}

template <class T, bool kPaired, int... I>
constexpr std::array<Tile<T>, sizeof...(I)> all_tiles(std::integer_sequence<int, I...>) {
  return {tile_if_it_fits<T, kPaired, I / kMaxVectors + 1, I % kMaxVectors + 1>()...};
}

template <class T>
Tile<T> tile_of(bool paired, int rows, int vectors) {
  constexpr std::make_integer_sequence<int, kMaxRows * kMaxVectors> kAll;
  static constexpr std::array kTiles{all_tiles<T, false>(kAll), all_tiles<T, kCanPair<T>>(kAll)};
  return kTiles[kCanPair<T> && paired][(rows - 1) * kMaxVectors + vectors - 1];
}

// Runs all rows past one panel of the right factor.
template <class T>
FUSED_GRU_INLINE void multiply_panel(const Product<T>& product, int first, int width) {
  const int64_t rows = product.rows;
  const auto run = [&](int height, int64_t row, int64_t tiles) {
    tile_of<T>(product.paired, height, width)(product, row, first, tiles);
  };
  if (rows <= kMaxRows) return run(rows, 0, 1);
  const bool tall = width <= widest_tile(kMaxRows);
  const int height = tall ? kMaxRows : kTileRows;
  int64_t tiles = tall ? rows / kMaxRows : rows / kTileRows;
  int rest = rows - tiles * height;
  // Two middling tiles are faster than a full one and a sliver.
  const bool sliver = rest > 0 && 2 * rest < height;
  if (sliver) --tiles, rest += height;
  if (tiles > 0) run(height, 0, tiles);
  if (sliver) run(rest / 2, rows - rest, 1), rest -= rest / 2;
  if (rest > 0) run(rest, rows - rest, 1);
}

// Takes the right factor in panels of about equal width.
template <class T>
void multiply_block(const Product<T>& product) {
  const int vectors = product.vectors;
  const int widest = product.rows <= kMaxRows ? widest_tile(product.rows) : 3;
  if (vectors <= widest) return multiply_panel(product, 0, vectors);
  const bool backwards = product.hints && product.hints->backwards;
  const int panels = (vectors + widest - 1) / widest;
  const int narrow = vectors / panels, wide_panels = vectors % panels;
  for (int i = 0; i < panels; ++i) {
    const int panel = backwards ? panels - 1 - i : i;
    multiply_panel(product, panel * narrow + std::min(panel, wide_panels),
                   narrow + (panel < wide_panels));
  }
}

}  // namespace

template <class T>
void multiply(const Product<T>& product) {
  if (product.rows == 0 || product.vectors == 0) return;
  // A panel and a band of rows should stay in L2 together. Cutting the depth further, to keep the
  // panel in L1, is slower: the prefetcher does better on long strips.
  constexpr int64_t kBandValues = (256 << 10) / sizeof(T), kMaxDepth = 1024;
  // It follows only so many long rows at once: of weights as they lie, or of a shallow result.
  constexpr int64_t kOpenRows = 48, kLongRow = 512 / sizeof(T);
  const int64_t max_depth = product.right.depth_stride >= kLongRow ? kOpenRows : kMaxDepth;
  if (product.depth <= max_depth && product.rows <= kOpenRows) return multiply_block(product);

  const int64_t depth = even_pieces(std::max<int64_t>(product.depth, 1), max_depth);
  const bool shallow = depth <= 2 * kOpenRows && product.result.pitch >= 2 * kLongRow;
  const int64_t band = even_pieces(product.rows, shallow ? kOpenRows : kBandValues / depth);
  const int64_t rows = ceil_div(band, kAccumulators) * kAccumulators;
  Product<T> block = product;
  for (int64_t row = 0; row < product.rows; row += rows) {
    block.rows = std::min(rows, product.rows - row);
    block.result = product.result.from(row, 0);
    for (int64_t k = 0; k == 0 || k < product.depth; k += depth) {
      block.depth = std::min(depth, product.depth - k);
      block.left.data =
          product.left.data + row * product.left.row_stride + k * product.left.depth_stride;
      block.right = product.right.from(k, 0);
      block.start = k == 0 ? product.start.from(row, 0) : block.result;
      multiply_block(block);
    }
  }
}

template void multiply(const Product<float>&);
template void multiply(const Product<double>&);

}  // namespace fused_gru::cpu
