// The grid family: one cooperative launch runs all steps. A block owns some units of some sequences
// in one direction, keeps their weights in shared memory and their state in registers, and meets
// the others at one barrier a step. Between arriving there and leaving, it writes its results and
// asks for its next inputs, so neither is on the critical path.
#include <stdexcept>

#include "tiles.h"
#include "unit.h"

namespace fused_gru::cuda {
namespace {

template <class Pass>
struct GridPass {
  Pass layer;
  Exchange exchange;
};

// One unit of one sequence. One that does not exist has a length of -1.
struct Place {
  Track track;
  int unit;

  FUSED_GRU_DEVICE bool exists() const { return track.length >= 0; }
  FUSED_GRU_DEVICE bool alive(int step) const { return step < track.length; }
};

template <class AnyTiles>
FUSED_GRU_DEVICE Place place_in(const AnyTiles& tiles, int tile, const Layer<float>& layer) {
  const int sequence = tiles.sequence(tile), unit = tiles.unit(tile), direction = blockIdx.z;
  if (tiles.has_place(tile) && unit < layer.hidden && sequence < layer.sequences.batch) {
    return {track_of(layer.sequences, sequence, direction), unit};
  }
  return {{sequence, direction, -1}, unit};
}

// Unrolled, so that what a thread keeps for each tile stays in registers.
template <class AnyTiles, class Body>
FUSED_GRU_DEVICE void for_each_tile(const AnyTiles& tiles, const Body& body) {
#pragma unroll
  for (int tile = 0; tile < kMaxTiles; ++tile) {
    if (tile < tiles.count()) body(tile);
  }
}

// The origin of the step at a position, or of the last step past the end.
FUSED_GRU_DEVICE int origin_at(const Sequences& sequences, int position, bool descending) {
  const int last = sequences.steps - 1;
  return origin_of(sequences, step_at(position < last ? position : last, last + 1, descending));
}

template <class Element>
__global__ void __launch_bounds__(kGridThreads, 1)
    grid_forward(const __grid_constant__ GridPass<ForwardLayer<float>> pass) {
  const ForwardLayer<float>& layer = pass.layer;
  const Sequences& sequences = layer.sequences;
  const Tiles<Element, false> tiles(pass.exchange);
  const int direction = blockIdx.z, steps = sequences.steps;
  const bool descending = direction == 1;
  tiles.load_weights(layer.weights[direction].weight_hh, layer.hidden);

  struct {
    Place place;
    Biases<float> biases;
    float mask, state, inputs[3];
    bool next_starts;
    Activations<float> gates;
  } all[kMaxTiles] = {};
  for_each_tile(tiles, [&](int tile) {
    auto& own = all[tile];
    own.place = place_in(tiles, tile, layer);
    if (!own.place.exists()) return;
    const auto& [track, unit] = own.place;
    own.biases = biases_of(layer, direction, unit);
    own.mask = track.mask(layer, unit);
    own.state = load<float>(layer.h0, direction, track.sequence, unit);
    if (track.starts(sequences, step_at(0, steps, descending))) own.state = 0;
  });
  const auto store_results = [&](int position, int origin) {
    for_each_tile(tiles, [&](int tile) {
      const Place& place = all[tile].place;
      if (place.alive(step_at(position, steps, descending))) {
        store_step(layer, place.track, origin, place.unit, all[tile].gates);
      } else if (place.exists() && is_padded(sequences)) {
        store_output(layer, place.track, origin, place.unit, 0.f);
      }
    });
  };

  int origin_before = 0, origin = origin_at(sequences, 0, descending);
  for (int position = 0; position < steps; ++position) {
    const int step = step_at(position, steps, descending);
    for_each_tile(tiles, [&](int tile) {
      const float operand[] = {all[tile].place.alive(step) ? all[tile].state * all[tile].mask : 0};
      tiles.publish(position, tile, operand);
    });
    const Arrival arrival = arrive_grid();
    if (position > 0) store_results(position - 1, origin_before);
    for_each_tile(tiles, [&](int tile) {
      auto& own = all[tile];
      if (!own.place.alive(step)) return;
      const float* terms = own.place.track.saved(layer, origin) + own.place.unit;
#pragma unroll
      for (int gate = 0; gate < 3; ++gate) own.inputs[gate] = terms[gate * layer.hidden];
      own.next_starts = own.place.track.starts(sequences, descending ? step - 1 : step + 1);
    });
    origin_before = origin;
    origin = origin_at(sequences, position + 1, descending);
    wait_grid(arrival);

    tiles.multiply(position);
    for_each_tile(tiles, [&](int tile) {
      auto& own = all[tile];
      own.gates = {};  // frees its registers during the product
      if (!own.place.alive(step)) return;
      float products[3];
      tiles.collect(tile, products);
      own.gates = activations_of(own.inputs, products, own.biases, own.state);
      own.state = own.next_starts ? 0 : own.gates.next_state();
    });
  }
  store_results(steps - 1, origin_before);
  for_each_tile(tiles, [&](int tile) {
    const auto& [track, unit] = all[tile].place;
    if (all[tile].place.exists())
      store(layer.h_n, direction, track.sequence, unit, all[tile].state);
  });
}

template <class Element>
__global__ void __launch_bounds__(kGridThreads, 1)
    grid_backward(const __grid_constant__ GridPass<BackwardLayer<float>> pass) {
  const BackwardLayer<float>& layer = pass.layer;
  const Sequences& sequences = layer.sequences;
  const Tiles<Element, true> tiles(pass.exchange);
  const int direction = blockIdx.z, steps = sequences.steps;
  const bool descending = direction == 0;
  tiles.load_weights(layer.weights[direction].weight_hh, layer.hidden);

  struct {
    Place place;
    float mask, carry;
    Activations<float> gates;
    uint32_t incoming;
    bool starts;
    Gradients<float> totals;
  } all[kMaxTiles] = {};
  const auto fetch = [&](int position, int origin) {
    for_each_tile(tiles, [&](int tile) {
      auto& own = all[tile];
      if (!own.place.alive(step_at(position, steps, descending))) return;
      const auto& [track, unit] = own.place;
      own.gates = Activations<float>::read(track.saved(layer, origin) + unit, layer.hidden);
      own.incoming =
          load_bits(layer.grad_output, origin, track.sequence, direction * layer.hidden + unit);
    });
  };
  for_each_tile(tiles, [&](int tile) {
    auto& own = all[tile];
    own.place = place_in(tiles, tile, layer);
    if (!own.place.exists()) return;
    const auto& [track, unit] = own.place;
    own.mask = track.mask(layer, unit);
    own.carry = load<float>(layer.grad_h_n, direction, track.sequence, unit);
  });

  int origin = origin_at(sequences, 0, descending),
      next_origin = origin_at(sequences, 1, descending);
  fetch(0, origin);
  for (int position = 0; position < steps; ++position) {
    const int step = step_at(position, steps, descending);
    Gradients<float> grads[kMaxTiles] = {};
    for_each_tile(tiles, [&](int tile) {
      auto& own = all[tile];
      if (own.place.alive(step)) {
        own.carry += value_of(layer.grad_output, own.incoming);
        grads[tile] = gradients_of(own.gates, own.carry);
      }
      const float planes[] = {grads[tile].reset, grads[tile].update, grads[tile].recurrent};
      tiles.publish(position, tile, planes);
    });
    const Arrival arrival = arrive_grid();
    for_each_tile(tiles, [&](int tile) {
      auto& own = all[tile];
      const bool alive = own.place.alive(step);
      if (!alive && !(own.place.exists() && is_padded(sequences))) return;
      // Factors in TF32 are left for cuBLAS to round.
      using Factor = std::conditional_t<sizeof(Element) == 2, Element, float>;
      put_factors(static_cast<Factor*>(layer.factors.data), layer, own.place.track, origin,
                  own.place.unit, grads[tile],
                  alive ? own.gates.slots[kSavedPrevious] * own.mask : 0);
      own.totals = own.totals + grads[tile];
      own.starts = own.place.track.starts(sequences, step);
    });
    origin = next_origin;
    if (position + 1 < steps) fetch(position + 1, origin);
    next_origin = origin_at(sequences, position + 2, descending);
    wait_grid(arrival);

    tiles.multiply(position);
    for_each_tile(tiles, [&](int tile) {
      auto& own = all[tile];
      if (!own.place.alive(step)) return;
      float product[1];
      tiles.collect(tile, product);
      own.carry = carried_back(own.starts, own.carry, own.mask, product[0]);
    });
  }
  for_each_tile(tiles, [&](int tile) {
    if (!all[tile].place.exists()) return;
    const auto& [track, unit] = all[tile].place;
    store_totals(layer, track, unit, all[tile].totals);
    store(layer.grad_h0, direction, track.sequence, unit, all[tile].carry);
  });
}

// `kernels` go in the order of Precision. A batch too large for one launch takes several.
template <class Pass>
bool run(Workspace& workspace, const Pass& layer, const Tiling& tiling, int planes,
         void (*const (&kernels)[4])(GridPass<Pass>)) {
  const int half_bytes =
      layer.directions * tiling.launch_sequences() * tiling.chunks * planes * kChunkBytes;
  GridPass<Pass> pass{layer, {tiling, workspace.allocate<char>(2 * half_bytes), half_bytes, 0}};
  const Launch shape{
      {tiling.slices, tiling.groups, layer.directions}, kGridThreads, tiling.shared_bytes(), true};
  for (int& first = pass.exchange.first_sequence; first < layer.sequences.batch;
       first += tiling.launch_sequences()) {
    if (launch(workspace.queue, kernels[static_cast<int>(workspace.precision)], shape, pass))
      continue;
    if (first == 0) return false;
    throw std::runtime_error("the device refused a launch like one that it had just taken");
  }
  return true;
}

}  // namespace

bool run_grid(Workspace& workspace, const ForwardLayer<float>& layer, const Tiling& tiling) {
  return run(
      workspace, layer, tiling, 1,
      {grid_forward<Float16>, grid_forward<Bfloat16>, grid_forward<Tf32>, grid_forward<float>});
}

bool run_grid(Workspace& workspace, const BackwardLayer<float>& layer, const Tiling& tiling) {
  return run(
      workspace, layer, tiling, 3,
      {grid_backward<Float16>, grid_backward<Bfloat16>, grid_backward<Tf32>, grid_backward<float>});
}

}  // namespace fused_gru::cuda
