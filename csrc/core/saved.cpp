#include "core/saved.h"

#include <atomic>

#include "core/platform.h"

namespace fused_gru {
namespace {

std::atomic<int64_t> forced_bytes{-1};

}  // namespace

int64_t most_saved_bytes() {
  // Rounded, because compiled graphs keep it, and the system's figure moves a little between boots.
  constexpr int64_t kUnit = 256 << 20;
  static const int64_t half = platform::memory_bytes() / 2 / kUnit * kUnit;
  const int64_t forced = forced_bytes;
  return forced >= 0 ? forced : half;
}

void force_most_saved_bytes(int64_t bytes) { forced_bytes = bytes; }

}  // namespace fused_gru
