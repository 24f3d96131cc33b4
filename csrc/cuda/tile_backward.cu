// The backward loop of the tile, cluster and grid families.
#include "tile.h"

namespace fused_gru::cuda {
namespace {

template <class Layout>
__global__ void __launch_bounds__(kTileThreads, 1)
    tile_backward(const __grid_constant__ TilePass<BackwardLayer<float>> pass) {
  using Element = typename Layout::Element;
  constexpr int kPlaces = Layout::kPlaces;
  const BackwardLayer<float>& layer = pass.layer;
  const Sequences& sequences = layer.sequences;
  const int direction = blockIdx.y, hidden = layer.hidden;
  TileSweep<Layout> sweep(pass, direction == 0);
  TileProduct<Layout, true> product(pass.tiling);
  TeamOf<Layout> team(pass.tiling, sweep.slice, sweep.mail);
  const Inputs<Layout, kSlots> saved(sweep.strand(layer, layer.saved, layer.saved_width), hidden,
                                     pass.tiling.inputs);
  const Inputs<Layout, 1> incoming(sweep.strand(layer, layer.grad_output), hidden,
                                   pass.tiling.inputs + saved.kBytes);
  const auto factors = sweep.strand(layer, layer.factors.data, layer.factors.pitch);
  const int own_operand =
      opaque(Layout::column() * product.pitch() + Layout::unit() * sizeof(Element));

  float masks[kPlaces] = {}, carries[kPlaces] = {};
  Gradients<float> totals[kPlaces] = {};
  uint32_t starts[kPlaces] = {};

  const auto fetch = [&](int ahead) {
    saved.fetch(sweep.position + ahead, sweep.origin(ahead), sweep.alive_at(ahead));
    if (layer.grad_output.data)
      incoming.fetch(sweep.position + ahead, sweep.origin(ahead), sweep.alive_at(ahead));
    group_copies();
  };
  Activations<float> gates[kPlaces];
  float from_output[kPlaces];
  const auto read_inputs = [&] {
    wait_copies<Layout::kStepsAhead - 1>();
#pragma unroll
    for (int place = 0; place < kPlaces; ++place) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot)
        gates[place].slots[slot] = saved.value(sweep.position, place, slot);
      from_output[place] = incoming.value(sweep.position, place, 0);
    }
  };

  team.open([&] {
    sweep.each([&](int place, const Track& track) {
      masks[place] = track.mask(layer, sweep.unit);
      carries[place] = load<float>(layer.grad_h_n, direction, track.sequence, sweep.unit);
    });
#pragma unroll
    for (int ahead = 0; ahead < Layout::kStepsAhead; ++ahead) fetch(ahead);
    product.load_weights(layer.recurrent[direction], hidden, sweep.slice * Layout::kUnits);
  });

  read_inputs();

  while (true) {
    const int position = sweep.position, step = sweep.step(0);
    const auto alive = sweep.alive_at(0);
    char* const operand = team.operand(position);
    Gradients<float> grads[kPlaces] = {};
    float operands[kPlaces] = {};
    if (team.has_places()) {
#pragma unroll
      for (int place = 0; place < kPlaces; ++place) {
        float carry = carries[place] + from_output[place];
        grads[place] = gradients_of(gates[place], carry);
        operands[place] = gates[place].slots[kSavedPrevious] * masks[place];
        if (alive(place)) carries[place] = carry;
        // A unit that does not exist has zeros throughout. Nothing uses a dead sequence's product.
        auto* own = reinterpret_cast<Element*>(operand + own_operand + place * product.pitch());
        put(own[0], grads[place].reset);
        put(own[Layout::kUnits], grads[place].update);
        put(own[2 * Layout::kUnits], grads[place].recurrent);
      }
    }
    sync_block();  // the gradients are complete

    // Memory traffic goes where it delays least: while the results travel, if they do.
    const bool last = sweep.is_last();
    const auto load_and_store = [&] {
      if (team.has_places()) {
        fetch(Layout::kStepsAhead);
        factors.template store<kPlaces, kOperandFactor + 1>(
            sweep.origin(0), hidden, alive, [&](int place, int part) {
              return factors_of(grads[place], operands[place]).at[part];
            });
#pragma unroll
        for (int place = 0; place < kPlaces; ++place) {
          if (alive(place)) totals[place] = totals[place] + grads[place];
        }
      }
      if (sequences.resets.data) {
        sweep.each([&](int place, const Track& track) {
          starts[place] = track.start_flag(sequences, step);
        });
      }
      sweep.advance();
    };
    constexpr bool kEarly = Layout::kAlone || kPlaces > 2;
    if (kEarly) load_and_store();
    product.multiply(operand, [&](int round, int octet, const Sums& sums) {
      team.scatter(position, round, octet, sums);
    });
    team.end_scatter();
    if (!kEarly) load_and_store();

    // Gathering in a grid needs the registers of several places' inputs.
    constexpr bool kReadsLate = Layout::kFamily == Family::grid && kPlaces > 1;
    if (!kReadsLate) read_inputs();
    float products[kPlaces] = {};
    team.gather_products(position, products);
    if (kReadsLate) read_inputs();
#pragma unroll
    for (int place = 0; place < kPlaces; ++place) {
      const float carry =
          carried_back(starts[place], carries[place], masks[place], products[place]);
      if (alive(place)) carries[place] = carry;
    }
    if (last) break;
  }
  sweep.template clear_padding<kOperandFactor + 1>(factors, hidden);
  sweep.each([&](int place, const Track& track) {
    store_totals(layer, track, sweep.unit, totals[place]);
    store(layer.grad_h0, direction, track.sequence, sweep.unit, carries[place]);
  });
}

template <class Layout>
struct Kernel {
  static auto kernel() { return &tile_backward<Layout>; }
};

}  // namespace

bool run_tiles(Workspace& workspace, const BackwardLayer<float>& layer, const Tiling& tiling) {
  return launch_tiles<Kernel>(workspace, layer, tiling);
}

}  // namespace fused_gru::cuda
