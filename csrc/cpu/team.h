// Running on the host's threads, and keeping a team of them in step.
#pragma once

#include <atomic>
#include <thread>

#include "core/host.h"
#include "core/platform.h"
#include "cpu/simd/vector.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {

// Calls body(0) ... body(count - 1), perhaps all on one thread. The body must not throw.
template <class Body>
void parallel(int64_t count, Body body) {
  const auto range = [](int64_t begin, int64_t end, void* context) noexcept {
    const platform::FlushDenormals flush;
    for (int64_t i = begin; i < end; ++i) (*static_cast<Body*>(context))(i);
  };
  count == 1 ? range(0, 1, &body) : host::parallel_for(count, range, &body);
}

// One member's view of a team that works through phases, each made of one slice for each member.
//
// Every member runs the same sequence of phases. It takes its own slice, then any that is still
// unclaimed after a moment. So it only ever waits for work that is under way: a member that starts
// late, or never, holds nobody up, and later skips through the phases that it missed.
class Team {
 public:
  // The last phase in which a slice was claimed, and the last in which it was finished. Each has
  // its own cache line, because a waiting member reads only `done`.
  struct Progress {
    alignas(64) std::atomic<int64_t> claimed{0};
    alignas(64) std::atomic<int64_t> done{0};
  };

  // Without `slices`, it is the only member, and takes them all in turn.
  Team(Progress* slices, int size, int member) : slices_(slices), size_(size), member_(member) {}

  // Returns once some member has run work(slice) for each slice, so it ends with a barrier.
  template <class Work>
  FUSED_GRU_INLINE void phase(const Work& work) {
    if (size_ == 1) return work(0);
    share([](const void* context, int slice) { (*static_cast<const Work*>(context))(slice); },
          &work);
  }

 private:
  static constexpr int kSpinsBeforeHelping = 64, kSpinsBeforeYielding = 512;

  void share(void (*work)(const void*, int), const void* context) {
    if (!slices_) {
      for (int slice = 0; slice < size_; ++slice) work(context, slice);
      return;
    }
    ++phase_;
    const auto attempt = [&](int slice) {
      Progress& progress = slices_[slice];
      int64_t unclaimed = phase_ - 1;
      if (progress.claimed.load(std::memory_order_relaxed) != unclaimed ||
          !progress.claimed.compare_exchange_strong(unclaimed, phase_, std::memory_order_relaxed)) {
        return false;
      }
      work(context, slice);
      progress.done.store(phase_, std::memory_order_release);
      return true;
    };
    attempt(member_);
    // A member whose slice was unclaimed in the last phase has probably still not started.
    const int patience = helped_ ? 0 : kSpinsBeforeHelping;
    helped_ = false;
    for (int spins = 0, waiting = 0; waiting < size_;) {
      if (slices_[waiting].done.load(std::memory_order_acquire) >= phase_) {
        ++waiting;
        continue;
      }
      if (spins == patience) {
        for (int i = 1; i < size_; ++i) helped_ |= attempt((member_ + i) % size_);
      }
      spins < kSpinsBeforeYielding ? (++spins, platform::pause()) : std::this_thread::yield();
    }
  }

  Progress* slices_;
  int size_, member_;
  int64_t phase_ = 0;
  bool helped_ = false;
};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
