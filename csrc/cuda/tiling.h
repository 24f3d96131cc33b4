// How the tile, cluster and grid families share out a layer. All three run the same kernels.
//
// A "team" of blocks takes some sequences in one direction through all their steps. Each block owns
// a slice of the units and keeps their rows of weight_hh on the chip. The families differ in how a
// team exchanges values at each step:
//
//   tile      the team is one block
//   cluster   through each other's shared memory, from sm_90 on
//   grid      through L2, in a cooperative launch
//
// Forward, a block sends its slice of the state to every block, and multiplies the whole state by
// its rows. Backward, it multiplies its own gradients by the same rows, and sends each block the
// part of the product that belongs to that block's units.
#pragma once

#include "problem.h"

namespace fused_gru::cuda {

constexpr int kTileWarps = 8, kTileThreads = 32 * kTileWarps;
// One mma multiplies a fragment of the weights, 16 rows that are 32 bytes deep, by an octet of
// sequences. An item is one fragment for each gate.
constexpr int kFragmentRows = 16, kFragmentBytes = 32, kOctet = 8;
constexpr int kItemBytes = 3 * kFragmentRows * kFragmentBytes;
// A warp holds this many in its registers, and any more in shared memory. Strict float32 needs some
// registers to split its operands.
constexpr int held_items(bool strict) { return strict ? 4 : 8; }
// A cluster has at most this many units.
constexpr int kClusterUnits = 512;

// The kernels keep strides in 32 bits. This many values of any dtype fit.
constexpr int kLongestStride = 1 << 28;

// What a kernel is compiled for. A step has so little work that every branch and index shows in its
// time, so as much as possible is constant.
struct TileShape {
  Family family;
  int units, sequences;  // of a block, at most

  // Between products, a thread works on one unit of this many sequences: its places.
  constexpr int places() const { return divide_up(units * sequences, kTileThreads); }
  // Inputs are fetched this many steps early. With more places, steps take longer.
  constexpr int steps_ahead() const { return 4 / places(); }
  constexpr int row_tiles() const { return units / kFragmentRows; }
  constexpr int multiplying_warps() const {
    return family == Family::tile ? row_tiles() : kTileWarps;
  }
  // Forward, warps that share a tile of rows. Each sums over a part of the state.
  constexpr int splits() const { return family == Family::tile ? 1 : kTileWarps / row_tiles(); }
  // Items whose depth is the block's units.
  constexpr int own_items(int value_bytes) const { return units * value_bytes / kFragmentBytes; }
  // A warp takes its items in bundles, with no branch inside one.
  constexpr int bundle_items(int value_bytes, bool backward) const {
    const int own = own_items(value_bytes);
    return family == Family::tile || (backward && own > 4) ? own : 4;
  }
  // One float32 for each unit and sequence.
  constexpr int result_bytes() const { return units * sequences * 4; }
};

constexpr TileShape kTileShapes[] = {{Family::tile, 32, 8},     {Family::tile, 64, 8},
                                     {Family::tile, 128, 8},    {Family::tile, 64, 16},
                                     {Family::cluster, 32, 8},  {Family::cluster, 32, 16},
                                     {Family::cluster, 64, 16}, {Family::grid, 16, 8},
                                     {Family::grid, 16, 16},    {Family::grid, 32, 16}};
constexpr int kShapes = sizeof kTileShapes / sizeof(TileShape);

// The bytes from one sequence of an operand to the next. An odd count of fragments keeps an octet
// in different banks.
constexpr int operand_pitch(int bytes) { return bytes | kFragmentBytes; }

struct Tiling {
  int shape;      // in kTileShapes
  int sequences;  // of a team: a multiple of the shape's places
  int slices;     // blocks in a team
  int teams;      // in each direction of one launch
  // Of each warp. The stored items are those in shared memory.
  int bundles, items, stored_items;

  // Shared memory, in bytes. All that lies before the inputs starts as zeros.
  int pitch;                   // of the operand
  int operand, operand_bytes;  // a cluster has two, which steps use in turn
  int results, results_bytes;  // the same backward
  int outbox;                  // of a cluster, forward
  int inputs, weights;
  int shared_bytes;
  int64_t mail_bytes;  // of global memory, for each team of a grid
};

// Works out all but `teams`. The result may need more shared memory than a device has.
Tiling tiling_for(const Problem& problem, int shape, int sequences);

}  // namespace fused_gru::cuda
