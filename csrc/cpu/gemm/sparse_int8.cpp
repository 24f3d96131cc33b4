// Products in int8 that skip the weights' blocks of zeros. Their sums are those of int8.cpp.
//
// A block is one operand of up to 8 adjacent columns of B: in torch's layout, 8 rows by 4 inputs.
// Each such group of columns has a list of its other blocks, with their places along K. A register
// of 16 lanes holds two blocks of one list, and a panel then has two lists.
#include "cpu/gemm/int8.h"
#include "cpu/gemm/prepacked.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

using namespace int8;

constexpr int kBlockLanes = std::min(kSize, 8), kBlocks = kSize / kBlockLanes;
using Place = uint16_t;

// What a row of Prepacked::panels holds.
struct Panel {
  const float* operands;  // the registers of each list, and then the trailer
  const Place* places;    // kBlocks for each register
  int32_t registers[kBlocks];
};

// The operand of A that each lane of a register of blocks multiplies.
FUSED_GRU_INLINE Integers gather(const float* row, const Place* places) {
  const Integers first = Pairs::broadcast(row + places[0]);
  if constexpr (kBlocks == 1) return first;
#if defined(FUSED_GRU_AVX512)
  return (Integers)_mm512_mask_mov_ps((Register)first, 0xff00, _mm512_set1_ps(row[places[1]]));
#else
  return S::first_lanes(kBlockLanes) ? first : Pairs::broadcast(row + places[kBlocks - 1]);
#endif
}

template <class Format, int kRows>
FUSED_GRU_INLINE void multiply_rows(const Product<float>& product, const Panel& panel, int64_t row,
                                    int64_t column) {
  const Matrix<const float> a{product.a.data + row * product.a.row_stride, product.a.row_stride};
  const float* b = panel.operands;
  const Place* places = panel.places;
  Integers sums[kBlocks][kRows] = {};
  unrolled<kBlocks>([&](int list) FUSED_GRU_LAMBDA {
  // With one row, the loop's own instructions would take a sixth of the time.
#pragma GCC unroll 2
    for (int32_t left = panel.registers[list]; left > 0; --left, b += kSize, places += kBlocks) {
      const Integers weights = Format::load(b);
      unrolled<kRows>([&](int i) FUSED_GRU_LAMBDA {
        sums[list][i] = Format::multiply_add(gather(a[i], places), weights, sums[list][i]);
      });
    }
  });
  unrolled<kRows>([&](int i) FUSED_GRU_LAMBDA {
    Integers total = sums[0][i];
    if constexpr (kBlocks == 2) {
      const auto first = (Register)total, second = (Register)sums[kBlocks - 1][i];
      total = (Integers)S::halves<0>(first, second) + (Integers)S::halves<1>(first, second);
    }
    Register values = Format::values(total, a[i] + product.k, b);
    if (product.start) values += S::load(product.start.at(row + i, column));
    S::store(product.result.at(row + i, column), values);
  });
}

// Takes rows from `first` on past all panels, in as many whole bands as there are. Returns the
// next.
template <class Format, int kRows>
__attribute__((noinline)) int64_t multiply_bands(const Product<float> product, int64_t first) {
  for (; first + kRows <= product.rows; first += kRows) {
    for (int64_t vector = 0; vector < product.vectors; ++vector) {
      const auto panel = read_bytes<Panel>(product.b.from(0, vector).data);
      multiply_rows<Format, kRows>(product, panel, first, vector * kSize);
    }
  }
  return first;
}

template <class Format>
void multiply(const Product<float>& product) {
  int64_t row = 0;
  if (product.rows > 1) {
    row = multiply_bands<Format, 2>(product, multiply_bands<Format, kRegisters / 4>(product, 0));
  }
  multiply_bands<Format, 1>(product, row);
}

template <class Format>
constexpr Gemm<float> kGemm{.group = kGroup,
                            .multiply = multiply<Format>,
                            .pack_panel = nullptr,
                            .convert_along = quantize_rows<Format::kOffset>,
                            .keep_remainders = keep_remainders<Format::kOffset>};

// The places of the blocks of a panel's list that are not zero.
std::vector<Place> places_of(const Rows& weights, int list, int64_t k) {
  std::vector<Place> places;
  for (int64_t place = 0; place < ceil_div(k, kGroup); ++place) {
    int32_t bits = 0;
    for (int lane = 0; lane < kBlockLanes && !bits; ++lane) {
      bits = operand_of(weights, list * kBlockLanes + lane, place, k);
    }
    if (bits) places.push_back(place);
  }
  return places;
}

int64_t registers_of(const Prepacked<float>& matrix, const Tensor& weights) {
  int64_t count = 0;
  matrix.for_each_panel(weights, [&](const Rows& rows, int64_t, float*) {
    for (int list = 0; list < kBlocks; ++list) {
      count += ceil_div(places_of(rows, list, matrix.k).size(), kBlocks);
    }
  });
  return count;
}

}  // namespace

constinit const Gemm<float> kSparseInt8Gemms[2] = {kGemm<Pairs>, kGemm<Dot>};

bool is_sparse(const Prepacked<float>& matrix, const Tensor& weights) {
  const int64_t dense = matrix.gates * matrix.units.vectors() * ceil_div(matrix.k, kGroup);
  // Where the two take equally long for many rows. For one row, skipping pays sooner.
  constexpr double kMostKept = kBlocks == 2 ? 0.4 : 0.55;
  return registers_of(matrix, weights) <= kMostKept * dense;
}

void pack_sparse(Prepacked<float>& matrix, const Tensor& weights, const Tensor& scales,
                 Scratch& scratch) {
  const int64_t registers = registers_of(matrix, weights);
  const int64_t panels = matrix.gates * matrix.units.vectors();
  constexpr int64_t kPitch = sizeof(Panel) / sizeof(float);
  matrix.panels = {scratch.take<float>(panels * kPitch), kPitch};
  Place* places = scratch.take<Place>(registers * kBlocks);
  float* operands = scratch.take<float>((registers + panels * kTrailer) * kSize);
  if (!matrix.panels) return;
  matrix.for_each_panel(weights, [&](const Rows& rows, int64_t first_row, float* panel) {
    Panel own{operands, places, {}};
    for (int list = 0; list < kBlocks; ++list) {
      const std::vector<Place> kept = places_of(rows, list, matrix.k);
      own.registers[list] = ceil_div(kept.size(), kBlocks);
      // A block of zeros fills up the last register.
      for (int i = 0; i < own.registers[list] * kBlocks; ++i) {
        const bool exists = i < std::ssize(kept);
        const Place place = *places++ = exists ? kept[i] : 0;
        for (int row = list * kBlockLanes; row < (list + 1) * kBlockLanes; ++row) {
          write_bytes(operands++, exists ? operand_of(rows, row, place, matrix.k) : 0);
        }
      }
    }
    write_bytes(panel, own);
    pack_trailer(rows, scales.from(0, 0, first_row), matrix.k, operands);
    operands += kTrailer * kSize;
  });
}

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
