// How a thread of the tiled families reads and writes its unit's values at each step.
#pragma once

#include "tile_layout.h"

namespace fused_gru::cuda {

// One unit's values in a sequence tensor, for a thread's places. A row may have several parts, such
// as gates, that lie `hidden` apart.
template <class Stored>
struct Strand {
  Stored* first;
  int per_origin, per_place;  // in bytes

  // Calls body(place, part, address) for one origin.
  template <int kPlaces, int kParts, class Body>
  FUSED_GRU_DEVICE void each(int origin, int hidden, const Body& body) const {
    Stored* row = moved(first, origin, per_origin);
#pragma unroll
    for (int place = 0; place < kPlaces; ++place, row = fresh(moved(row, 1, per_place))) {
      Stored* address = row;
#pragma unroll
      for (int part = 0; part < kParts; ++part, address = fresh(address + hidden))
        body(place, part, address);
    }
  }

  // Stores value(place, part) for each place that wanted(place).
  template <int kPlaces, int kParts, class Wanted, class Value>
  FUSED_GRU_DEVICE void store(int origin, int hidden, const Wanted& wanted,
                              const Value& value) const {
    each<kPlaces, kParts>(origin, hidden, [&](int place, int part, Stored* address) {
      Stored narrow;
      put(narrow, value(place, part));
      store_if(wanted(place), address, bits_of(narrow));
    });
  }
};

// A step takes less time than a read from memory, so its inputs are copied to shared memory some
// steps ahead. A thread has words of its own there: (steps ahead, parts, places, threads).
template <class Layout, int kParts>
class Inputs {
  using Stored = typename Layout::Stored;
  static constexpr int kPlaces = Layout::kPlaces, kStepWords = kParts * kPlaces * kTileThreads;

 public:
  // In 16 bits the strand's strides must be whole words. Values that are never fetched are zero.
  FUSED_GRU_DEVICE Inputs(const Strand<Stored>& strand, int hidden, int offset)
      : strand_(strand), hidden_(hidden), words_(offset + threadIdx.x * 4) {
    values_[0] = words_ + place_in_word(strand.first);
    values_[1] = words_ + place_in_word(strand.first + hidden);
#pragma unroll
    for (int i = 0; i < Layout::kStepsAhead * kParts * kPlaces; ++i) {
      at<uint32_t>(words_, 0, i)[0] = 0;
    }
  }

  static constexpr int kBytes = Layout::kStepsAhead * kStepWords * 4;

  // Takes the words of the position kStepsAhead earlier.
  template <class Wanted>
  FUSED_GRU_DEVICE void fetch(int position, int origin, const Wanted& wanted) const {
    strand_.template each<kPlaces, kParts>(
        origin, hidden_, [&](int place, int part, Stored* address) {
          start_copy_if(wanted(place), at<uint32_t>(words_, position, part * kPlaces + place),
                        address);
        });
  }

  FUSED_GRU_DEVICE float value(int position, int place, int part) const {
    return widen(*at<Stored>(values_[part % 2], position, part * kPlaces + place));
  }

 private:
  template <class T>
  static FUSED_GRU_DEVICE T* at(int first, int position, int index) {
    const int words = (position & (Layout::kStepsAhead - 1)) * kStepWords + index * kTileThreads;
    return reinterpret_cast<T*>(shared_memory<char>() + first + words * 4);
  }

  const Strand<Stored> strand_;
  const int hidden_;
  const int words_;  // the offset of this thread's first
  int values_[2];    // of the value in it, for even and odd parts
};

}  // namespace fused_gru::cuda
