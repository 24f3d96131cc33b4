// How the blocks of a team pass values to each other at each step: see tiling.h. Each family has a
// class with these functions, which all threads call:
//
//   open(meanwhile)                     prepares, and runs meanwhile() while the others do
//   forward:   share_state(position, values)          a thread's m*h
//              gather_state(position)                 waits for all of it, and returns the operand
//   backward:  operand(position)                      room for the block's gradients
//              scatter(position, round, octet, sums)  see TileProduct::multiply
//              end_scatter()
//              gather_products(position, values)      waits, and gives those of a thread's places
//
// No block waits for what it sends to be read. Steps use two inboxes in turn, and a block cannot
// send for step t + 2 before it has all of step t + 1, whose senders are done with step t.
#pragma once

#include "tile_layout.h"

namespace fused_gru::cuda {

using Packet = Vector<uint32_t, 4>;

template <class Layout>
class Team {
 public:
  using Element = typename Layout::Element;
  using Values = float[Layout::kPlaces];

  FUSED_GRU_DEVICE Team(const Tiling& tiling, int slice)
      : tiling_(tiling),
        slice_(slice),
        place_offset_(opaque(Layout::place_offset())),
        lane_offset_(opaque(Layout::lane_offset(threadIdx.x / 32 % Layout::kRowTiles))) {}

  FUSED_GRU_DEVICE void end_scatter() const {}

  // Whether this thread's places are among the team's sequences.
  FUSED_GRU_DEVICE bool has_places() const { return Layout::column() < tiling_.sequences; }

 protected:
  static FUSED_GRU_DEVICE char* shared(int offset) { return shared_memory<char>() + offset; }

  FUSED_GRU_DEVICE void clear_shared_memory() const {
    for (int i = tiling_.operand / 16 + threadIdx.x; i < tiling_.inputs / 16; i += kTileThreads) {
      shared_memory<Packet>()[i] = {};
    }
  }

  FUSED_GRU_DEVICE void put_state(char* rows, int pitch, const Values& values) const {
    if (!has_places()) return;
#pragma unroll
    for (int place = 0; place < Layout::kPlaces; ++place) {
      auto* row = reinterpret_cast<Element*>(rows + (Layout::column() + place) * pitch);
      put(row[Layout::unit()], values[place]);
    }
  }

  // Backward, the block that a warp's tile of rows in some round belongs to.
  static FUSED_GRU_DEVICE int owner(int round) {
    return round * (kTileWarps / Layout::kRowTiles) + threadIdx.x / 32 / Layout::kRowTiles;
  }
  FUSED_GRU_DEVICE bool lane_sends(int round, int octet) const {
    return owner(round) < tiling_.slices &&
           octet * kOctet + int(threadIdx.x % 4 * 2) < tiling_.sequences;
  }

  const Tiling& tiling_;
  const int slice_;
  const int place_offset_, lane_offset_;  // in a result: see TileLayout
};

template <class Layout>
class LoneBlock : public Team<Layout> {
  using Base = Team<Layout>;
  using Base::shared, Base::tiling_;
  using typename Base::Values;

 public:
  FUSED_GRU_DEVICE LoneBlock(const Tiling& tiling, int slice, char*) : Base(tiling, slice) {}

  template <class Body>
  FUSED_GRU_DEVICE void open(const Body& meanwhile) const {
    this->clear_shared_memory();
    meanwhile();
    sync_block();
  }

  FUSED_GRU_DEVICE void share_state(int, const Values& values) const {
    this->put_state(operand(0), Layout::kOwnStatePitch, values);
    sync_block();  // the state is complete
  }
  FUSED_GRU_DEVICE const char* gather_state(int) const { return operand(0); }

  FUSED_GRU_DEVICE char* operand(int) const { return shared(tiling_.operand); }
  FUSED_GRU_DEVICE void scatter(int, int, int octet, const Sums& sums) const {
    char* target = shared(tiling_.results + octet * Layout::kOctetBytes + this->lane_offset_);
    *reinterpret_cast<Sums*>(target) = sums;
  }
  FUSED_GRU_DEVICE void gather_products(int, Values& values) const {
    sync_block();
    Layout::template collect<1, 0>(shared(tiling_.results), this->place_offset_, values);
  }
};

// Blocks write to each other's shared memory, and the hardware counts the bytes that arrive.
template <class Layout>
class Cluster : public Team<Layout> {
  using Base = Team<Layout>;
  using Base::shared, Base::slice_, Base::tiling_;
  using typename Base::Values;

 public:
  FUSED_GRU_DEVICE Cluster(const Tiling& tiling, int slice, char*) : Base(tiling, slice) {}

  template <class Body>
  FUSED_GRU_DEVICE void open(const Body& meanwhile) const {
    this->clear_shared_memory();
    if (threadIdx.x == 0) open_counter(counter(0)), open_counter(counter(1));
    arrive_cluster();
    meanwhile();
    wait_cluster();
  }

  // A thread reads one packet of the outbox, and sends it to every kStride-th block.
  FUSED_GRU_DEVICE void share_state(int position, const Values& values) const {
    constexpr int kRowPackets = Layout::kRowBytes / 16, kPackets = Layout::kSequences * kRowPackets;
    constexpr int kStride = kTileThreads / kPackets;
    const int own = threadIdx.x % kPackets, row = own / kRowPackets;
    char* target = operand(position) + row * tiling_.pitch + slice_ * Layout::kRowBytes +
                   own % kRowPackets * 16;
    const int blocks = row < tiling_.sequences ? tiling_.slices - threadIdx.x / kPackets : 0;
    this->put_state(shared(tiling_.outbox), Layout::kRowBytes, values);
    sync_block();  // the outbox is complete
    const Packet packet = reinterpret_cast<const Packet*>(shared(tiling_.outbox))[own];
#pragma unroll
    for (int block = 0; block < kMostBlocks; block += kStride) {
      if (block >= blocks) continue;
      send_to_block(block + threadIdx.x / kPackets, target, packet.at, counter(position));
    }
  }

  FUSED_GRU_DEVICE const char* gather_state(int position) const {
    wait(position, tiling_.sequences * Layout::kRowBytes);
    return operand(position);
  }

  FUSED_GRU_DEVICE char* operand(int position) const {
    return shared(tiling_.operand + (position & 1) * tiling_.operand_bytes);
  }

  FUSED_GRU_DEVICE void scatter(int position, int round, int octet, const Sums& sums) const {
    char* target = inbox(position) + slice_ * Layout::kResultBytes + this->lane_offset_;
    const uint32_t words[] = {bits_of(sums.at[0]), bits_of(sums.at[1]), bits_of(sums.at[2]),
                              bits_of(sums.at[3])};
    if (!this->lane_sends(round, octet)) return;
    send_to_block(Base::owner(round), target + octet * Layout::kOctetBytes, words,
                  counter(position));
  }

  // The inbox has room for half of the most blocks, or for all. What no block fills stays zero.
  FUSED_GRU_DEVICE void gather_products(int position, Values& values) const {
    constexpr int kHalf = kMostBlocks / 2, kBytes = Layout::kResultBytes;
    const char* first = inbox(position);
    wait(position, (tiling_.sequences + 1) / 2 * 2 * Layout::kUnits * sizeof(float));
    if (tiling_.slices > kHalf)
      return Layout::template collect<kMostBlocks, kBytes>(first, this->place_offset_, values);
    Layout::template collect<kHalf, kBytes>(first, this->place_offset_, values);
  }

 private:
  static constexpr int kMostBlocks = kClusterUnits / Layout::kUnits;

  static FUSED_GRU_DEVICE uint64_t* counter(int position) {
    return shared_memory<uint64_t>() + (position & 1);
  }
  FUSED_GRU_DEVICE char* inbox(int position) const {
    return shared(tiling_.results + (position & 1) * tiling_.results_bytes);
  }
  FUSED_GRU_DEVICE void wait(int position, int bytes_from_each) const {
    if (threadIdx.x == kTileThreads - 1) {
      expect_bytes(counter(position), tiling_.slices * bytes_from_each);
    }
    wait_counter(counter(position), position >> 1 & 1);
  }
};

// Blocks write to mail in global memory, meet at the cooperative launch's barrier, and read it.
// The mail is (2, receivers if they differ, senders, a value for each sequence and unit).
template <class Layout>
class Grid : public Team<Layout> {
  using Base = Team<Layout>;
  using Base::shared, Base::slice_, Base::tiling_;
  using typename Base::Values;

 public:
  FUSED_GRU_DEVICE Grid(const Tiling& tiling, int slice, char* mail)
      : Base(tiling, slice), mail_(mail), half_bytes_(tiling.mail_bytes / 2) {}

  template <class Body>
  FUSED_GRU_DEVICE void open(const Body& meanwhile) const {
    this->clear_shared_memory();
    meanwhile();
    sync_block();
  }

  FUSED_GRU_DEVICE void share_state(int position, const Values& values) {
    this->put_state(half(position) + slice_ * kStateBytes, Layout::kRowBytes, values);
    arrival_ = arrive_grid();
  }

  FUSED_GRU_DEVICE const char* gather_state(int position) const {
    constexpr int kRowPackets = Layout::kRowBytes / 16, kPackets = kStateBytes / 16;
    const int row = threadIdx.x % kPackets / kRowPackets;
    char* target = operand(0) + row * tiling_.pitch + threadIdx.x / kPackets * Layout::kRowBytes +
                   threadIdx.x % kRowPackets * 16;
    receive<Packet, kStateBytes>(
        row < tiling_.sequences, half(position), [&](int sender, const Packet& packet) {
          *reinterpret_cast<Packet*>(target + sender * Layout::kRowBytes) = packet;
        });
    sync_block();  // the state is complete
    return operand(0);
  }

  FUSED_GRU_DEVICE char* operand(int) const { return shared(tiling_.operand); }

  FUSED_GRU_DEVICE void scatter(int position, int round, int octet, const Sums& sums) const {
    const int first =
        (Base::owner(0) * tiling_.slices + slice_) * kResultBytes + this->lane_offset_;
    const int per_round = kTileWarps / Layout::kRowTiles * tiling_.slices * kResultBytes;
    char* target = moved(half(position) + first, round, per_round) + octet * Layout::kOctetBytes;
    if (this->lane_sends(round, octet)) *reinterpret_cast<Sums*>(target) = sums;
  }

  FUSED_GRU_DEVICE void end_scatter() { arrival_ = arrive_grid(); }

  // Each thread adds up its packet from some of the senders, and the places then add up those sums.
  FUSED_GRU_DEVICE void gather_products(int position, Values& values) const {
    constexpr int kPackets = kResultBytes / 16;
    const int own = threadIdx.x % kPackets;
    const int column = own * 16 / Layout::kOctetBytes * kOctet + own / 8 % 4 * 2;
    const char* messages = half(position) + slice_ * tiling_.slices * kResultBytes;
    Sums total{};
    receive<Sums, kResultBytes>(column < tiling_.sequences, messages, [&](int, const Sums& sums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += sums.at[i];
    });
    reinterpret_cast<Sums*>(shared(tiling_.results))[threadIdx.x] = total;
    sync_block();  // the sums are complete
    if (!this->has_places()) return;
    Layout::template collect<kTileThreads / kPackets, kResultBytes>(shared(tiling_.results),
                                                                    this->place_offset_, values);
  }

 private:
  static constexpr int kStateBytes = Layout::kSequences * Layout::kRowBytes;
  static constexpr int kResultBytes = Layout::kResultBytes;

  FUSED_GRU_DEVICE char* half(int position) const { return mail_ + (position & 1) * half_bytes_; }

  // Waits at the barrier. Then a thread reads one packet from every kStride-th message, and calls
  // use(sender, packet) in order, with the senders counted from its first.
  template <class Value, int kMessageBytes, class Use>
  FUSED_GRU_DEVICE void receive(bool wanted, const char* messages, const Use& use) const {
    constexpr int kStride = kTileThreads * 16 / kMessageBytes, kInFlight = 8;
    const int senders = wanted ? tiling_.slices - threadIdx.x / (kMessageBytes / 16) : 0;
    // Ordinary loads: the read-only cache would not see what other blocks wrote.
    const Value* next = reinterpret_cast<const Value*>(messages) + threadIdx.x;
    wait_grid(arrival_);
#pragma unroll 1
    for (int first = 0; first < senders;
         first += kInFlight * kStride, next += kInFlight * kTileThreads) {
      Value packets[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kStride < senders) packets[i] = next[i * kTileThreads];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kStride < senders) use(first + i * kStride, packets[i]);
      }
    }
  }

  char* const mail_;
  const int half_bytes_;
  Arrival arrival_{};
};

template <class Layout>
using TeamOf = std::conditional_t<
    Layout::kAlone, LoneBlock<Layout>,
    std::conditional_t<Layout::kFamily == Family::cluster, Cluster<Layout>, Grid<Layout>>>;

}  // namespace fused_gru::cuda
