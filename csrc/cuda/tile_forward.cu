// The forward loop of the tile, cluster and grid families. While the state travels, a thread stores
// its results and asks for its next inputs, so neither delays a step.
#include "tile.h"

namespace fused_gru::cuda {
namespace {

template <class Layout>
__global__ void __launch_bounds__(kTileThreads, 1)
    tile_forward(const __grid_constant__ TilePass<ForwardLayer<float>> pass) {
  constexpr int kPlaces = Layout::kPlaces, kResultBytes = Layout::kResultBytes;
  const ForwardLayer<float>& layer = pass.layer;
  const Sequences& sequences = layer.sequences;
  const int direction = blockIdx.y, hidden = layer.hidden;
  TileSweep<Layout> sweep(pass, direction == 1);
  TileProduct<Layout, false> product(pass.tiling);
  TeamOf<Layout> team(pass.tiling, sweep.slice, sweep.mail);
  const auto saved = sweep.strand(layer, layer.saved, layer.saved_width);
  const auto output = sweep.strand(layer, layer.output);
  const Inputs<Layout, kGates> terms(saved, hidden, pass.tiling.inputs);
  const int own_results = opaque(Layout::place_offset());
  // (splits, gates) of partial results.
  char* const results = shared_memory<char>() + pass.tiling.results;
  const int own_sums =
      opaque(product.split() * kGates * kResultBytes + Layout::lane_offset(product.row_tile()));

  Biases<float> biases{};
  float masks[kPlaces] = {}, states[kPlaces] = {};
  uint32_t next_starts[kPlaces] = {};

  const auto fetch = [&](int ahead) {
    terms.fetch(sweep.position + ahead, sweep.origin(ahead), sweep.alive_at(ahead));
    group_copies();
  };
  const auto fetch_starts = [&](int ahead) {
    if (!sequences.resets.data) return;
    sweep.each([&](int place, const Track& track) {
      next_starts[place] = track.start_flag(sequences, sweep.step(ahead));
    });
  };
  const auto share = [&](int position) {
    float operands[kPlaces];
#pragma unroll
    for (int place = 0; place < kPlaces; ++place) operands[place] = states[place] * masks[place];
    team.share_state(position, operands);
  };

  team.open([&] {
    sweep.each([&](int place, const Track& track) {
      if (place == 0) biases = biases_of(layer, direction, sweep.unit);
      masks[place] = track.mask(layer, sweep.unit);
      states[place] = load<float>(layer.h0, direction, track.sequence, sweep.unit);
      if (track.starts(sequences, sweep.step(0))) states[place] = 0;
    });
#pragma unroll
    for (int ahead = 0; ahead < Layout::kStepsAhead; ++ahead) fetch(ahead);
    fetch_starts(1);
    product.load_weights(layer.recurrent[direction], hidden, sweep.slice * Layout::kUnits);
  });
  share(0);

  while (true) {
    product.multiply(team.gather_state(sweep.position), [&](int gate, int octet, const Sums& sums) {
      *reinterpret_cast<Sums*>(results + own_sums + gate * kResultBytes +
                               octet * Layout::kOctetBytes) = sums;
    });
    float inputs[kPlaces][kGates];
    wait_copies<Layout::kStepsAhead - 1>();
#pragma unroll
    for (int i = 0; i < kPlaces * kGates; ++i) {
      inputs[i / kGates][i % kGates] = terms.value(sweep.position, i / kGates, i % kGates);
    }
    sync_block();  // the partial results are complete

    const auto alive = sweep.alive_at(0);
    Activations<float> gates[kPlaces] = {};
    if (team.has_places()) {
      float products[kGates][kPlaces];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        Layout::template collect<Layout::kSplits, kGates * kResultBytes>(
            results + gate * kResultBytes, own_results, products[gate]);
      }
#pragma unroll
      for (int place = 0; place < kPlaces; ++place) {
        const float own[] = {products[0][place], products[1][place], products[2][place]};
        gates[place] = activations_of(inputs[place], own, biases, states[place]);
        const float next = next_starts[place] ? 0 : gates[place].next_state();
        states[place] = alive(place) ? next : states[place];
      }
    }
    const bool last = sweep.is_last();
    if (!last) share(sweep.position + 1);

    if (team.has_places()) {
      fetch(Layout::kStepsAhead);
      fetch_starts(2);
      output.template store<kPlaces, 1>(sweep.origin(0), hidden, alive,
                                        [&](int place, int) { return gates[place].next_state(); });
      if (layer.training) {
        saved.template store<kPlaces, kSlots>(
            sweep.origin(0), hidden, alive,
            [&](int place, int slot) { return gates[place].slots[slot]; });
      }
    }
    if (last) break;
    sweep.advance();
  }
  sweep.template clear_padding<1>(output, hidden);
  sweep.each([&](int place, const Track& track) {
    store(layer.h_n, direction, track.sequence, sweep.unit, states[place]);
  });
}

template <class Layout>
struct Kernel {
  static auto kernel() { return &tile_forward<Layout>; }
};

}  // namespace

bool run_tiles(Workspace& workspace, const ForwardLayer<float>& layer, const Tiling& tiling) {
  return launch_tiles<Kernel>(workspace, layer, tiling);
}

}  // namespace fused_gru::cuda
