// What the two kernels of the tile, cluster and grid families share: a thread's way through the
// steps of its sequences, and the launch. See tiling.h.
#pragma once

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "strand.h"
#include "teams.h"
#include "tile_product.h"
#include "unit.h"

namespace fused_gru::cuda {

template <class Pass>
struct TilePass {
  Pass layer;
  Tiling tiling;
  char* mail;      // see Grid
  int first_team;  // of this launch
};

// A position counts the steps in the order that they are taken.
template <class Layout>
class TileSweep {
  using Stored = typename Layout::Stored;

 public:
  template <class Pass>
  FUSED_GRU_DEVICE TileSweep(const TilePass<Pass>& pass, bool descending)
      : sequences_(pass.layer.sequences), stride_(descending ? -1 : 1) {
    const Tiling& tiling = pass.tiling;
    const int team = Layout::kAlone ? blockIdx.x : blockIdx.x / tiling.slices;
    const int first = (pass.first_team + team) * tiling.sequences;
    slice = Layout::kAlone ? 0 : blockIdx.x % tiling.slices;
    mail = pass.mail + (team * gridDim.y + blockIdx.y) * tiling.mail_bytes;
    unit = slice * Layout::kUnits + Layout::unit();
    sequence_ = first + Layout::column();
    const bool exists = Layout::column() < tiling.sequences && unit < pass.layer.hidden;
    places_ = exists ? sequences_.batch - sequence_ : 0;
    // Packed sequences are sorted, the longest first. A grid's teams all meet at every step.
    const bool all = is_padded(sequences_) || Layout::kFamily == Family::grid;
    steps_ = all ? sequences_.steps : track_of(sequences_, first, 0).length;
    first_step_ = descending ? steps_ - 1 : 0;
#pragma unroll
    for (int place = 0; place < Layout::kPlaces; ++place) {
      lengths_[place] = place < places_ ? track_of(sequences_, sequence_ + place, 0).length : 0;
    }
#pragma unroll
    for (int i = 0; i < kOrigins; ++i) origins_[i] = look_up(i);
  }

  int slice, unit;
  char* mail;  // of this team
  int position = 0;

  FUSED_GRU_DEVICE bool is_last() const { return position + 1 == steps_; }
  FUSED_GRU_DEVICE void advance() {
#pragma unroll
    for (int i = 0; i + 1 < kOrigins; ++i) origins_[i] = origins_[i + 1];
    origins_[kOrigins - 1] = look_up(position++ + kOrigins);
  }

  FUSED_GRU_DEVICE int step(int ahead) const { return first_step_ + (position + ahead) * stride_; }
  // Past the end, that of the last step.
  FUSED_GRU_DEVICE int origin(int ahead) const { return origins_[ahead]; }

  // Calls body(place, track) for each place that exists.
  template <class Body>
  FUSED_GRU_DEVICE void each(const Body& body) const {
#pragma unroll
    for (int place = 0; place < Layout::kPlaces; ++place) {
      if (place < places_)
        body(place, Track{sequence_ + place, int(blockIdx.y), int(lengths_[place])});
    }
  }

  // A function of a place: whether it has the step at a position, which may lie past the last.
  FUSED_GRU_DEVICE auto alive_at(int ahead) const {
    return [this, own = unsigned(step(ahead))](int place) { return own < lengths_[place]; };
  }

  // Stores zeros in the rows past each length.
  template <int kParts>
  FUSED_GRU_DEVICE void clear_padding(const Strand<Stored>& strand, int hidden) const {
    if (!is_padded(sequences_)) return;
#pragma unroll 1
    for (unsigned step = steps_; step-- > 0;) {
      bool any = false;
      const auto padded = [&](int place) { return place < places_ && step >= lengths_[place]; };
      each([&](int place, const Track&) { any |= padded(place); });
      if (!any) return;
      strand.template store<Layout::kPlaces, kParts>(step, hidden, padded,
                                                     [](int, int) { return 0.f; });
    }
  }

  // In the rows of a layer's saved gates or factors.
  FUSED_GRU_DEVICE Strand<Stored> strand(const Layer<float>& layer, void* rows,
                                         int64_t pitch) const {
    const int64_t row = Track{sequence_, int(blockIdx.y), 0}.row(layer, 0);
    return strand(static_cast<Stored*>(rows) + row * pitch + unit,
                  sequences_.rows_per_origin * pitch, pitch);
  }

  // In the output, or its gradient.
  FUSED_GRU_DEVICE Strand<Stored> strand(const Layer<float>& layer, const Tensor& tensor) const {
    const Track track{sequence_, int(blockIdx.y), 0};
    return strand(track.in<Stored>(tensor, layer.hidden, unit), tensor.stride[0], tensor.stride[1]);
  }

 private:
  static constexpr int kOrigins = Layout::kStepsAhead + 2;  // the last is still on its way

  static FUSED_GRU_DEVICE Strand<Stored> strand(Stored* first, int per_origin, int per_place) {
    return {fresh(first), per_origin * int{sizeof(Stored)}, per_place * int{sizeof(Stored)}};
  }

  FUSED_GRU_DEVICE int look_up(int at) const {
    const int step = first_step_ + (at < steps_ ? at : steps_ - 1) * stride_;
    uint32_t origin = step;
    load_if(!is_padded(sequences_), origin, moved(sequences_.first_rows, step, sizeof(int)));
    return origin;
  }

  const Sequences& sequences_;
  const int stride_;
  int sequence_, steps_, first_step_;
  int places_;  // those from this one on do not exist, and have a length of zero
  unsigned lengths_[Layout::kPlaces];
  int origins_[kOrigins];
};

// Kernel<Layout>::kernel() is the kernel for a layout.
template <template <class> class Kernel, class Element, int... kIndices>
auto kernel_for(int shape, std::integer_sequence<int, kIndices...>) {
  return std::array{Kernel<TileLayout<Element, kIndices>>::kernel()...}[shape];
}

template <template <class> class Kernel>
auto kernel_for(Precision precision, int shape) {
  constexpr auto kAll = std::make_integer_sequence<int, kShapes>();
  if (precision == Precision::bfloat16) return kernel_for<Kernel, Bfloat16>(shape, kAll);
  if (precision == Precision::float32) return kernel_for<Kernel, float>(shape, kAll);
  if (precision == Precision::float16) return kernel_for<Kernel, Float16>(shape, kAll);
  return kernel_for<Kernel, Tf32>(shape, kAll);
}

template <template <class> class Kernel, class Pass>
bool launch_tiles(Workspace& workspace, const Pass& layer, const Tiling& tiling) {
  const auto kernel = kernel_for<Kernel>(workspace.precision, tiling.shape);
  const Family family = kTileShapes[tiling.shape].family;
  TilePass<Pass> pass{layer, tiling, nullptr, 0};
  Launch shape{{0, layer.directions, 1}, kTileThreads, tiling.shared_bytes};
  shape.cooperative = family == Family::grid;
  shape.cluster = family == Family::cluster ? tiling.slices : 1;
  if (shape.cooperative) {
    pass.mail = workspace.allocate<char>(tiling.teams * layer.directions * tiling.mail_bytes);
  }
  // All blocks of a grid must run at once, so a large batch takes several launches.
  const int teams = divide_up(layer.sequences.batch, tiling.sequences);
  for (; pass.first_team < teams; pass.first_team += tiling.teams) {
    shape.blocks[0] = std::min(tiling.teams, teams - pass.first_team) * tiling.slices;
    if (launch(workspace.queue, kernel, shape, pass)) continue;
    if (pass.first_team == 0) return false;
    throw std::runtime_error("the device refused a launch like one that it had just taken");
  }
  return true;
}

}  // namespace fused_gru::cuda
