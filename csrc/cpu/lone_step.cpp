#include "cpu/lone_step.h"

#include <array>

#include "cpu/simd/conversions.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

// A unit of core/step.h that computes its recurrent terms when the equations ask for them.
template <class T, class Weights, int N>
struct MultiplyingUnit : ForwardUnit<T, Elements<T, N, false>, true> {
  using Value = Vec<T, N>;
  const LoneSteps<T>& step;
  mutable Value candidate;

  FUSED_GRU_INLINE Value recurrent(Gate gate) const {
    if (gate == kReset) return products<1>(kReset)[0];
    if (gate == kCandidate) return candidate + this->at.load({step.rows.candidate_bias, 0});
    const auto both = products<2>(kUpdate);
    candidate = both[1];
    return both[0];
  }

  template <int kCount>
  FUSED_GRU_INLINE std::array<Value, kCount> products(Gate first) const {
    constexpr int kWidth = kLanes<T> * sizeof(typename Weights::Stored) / sizeof(T);
    constexpr int kSets = std::min<int>(ceil_div(NativeTile::kSumsInFlight, kCount * N), 4);
    const Matrix<T> panels =
        step.panels.from(first * step.gate_panels + uint64_t(this->at.column) / kLanes<T>, 0);
    const int64_t gate_pitch = step.gate_panels * panels.pitch;
    const T *a = step.operand, *b = panels.data;
    Value sums[kSets][kCount];
    unrolled<kSets * kCount>([&](int i) FUSED_GRU_LAMBDA { sums[i / kCount][i % kCount] = 0; });
    const auto accumulate = [&](int set) FUSED_GRU_LAMBDA {
      const Value value = *a;
      unrolled<kCount>([&](int gate) FUSED_GRU_LAMBDA {
        const Value weights = Value::from([&](int i) FUSED_GRU_LAMBDA {
          return Weights::load(b + gate * gate_pitch + i * panels.pitch);
        });
        sums[set][gate] = fma(value, weights, sums[set][gate]);
      });
      ++a, b += kWidth;
    };
    for (uint64_t k = uint64_t(step.k) / kSets; k > 0; --k) unrolled<kSets>(accumulate);
    for (uint64_t k = uint64_t(step.k) % kSets; k > 0; --k) accumulate(0);
    std::array<Value, kCount> totals;
    unrolled<kCount>([&](int gate) FUSED_GRU_LAMBDA {
      unrolled<kSets / 2>([&](int i) FUSED_GRU_LAMBDA {
        sums[i][gate] = sums[i][gate] + sums[kSets - 1 - i][gate];
      });
      totals[gate] = kSets > 2 ? sums[0][gate] + sums[kSets > 2][gate] : sums[0][gate];
    });
    return totals;
  }
};

template <class T, class Weights, int N>
FUSED_GRU_INLINE void take_group(const LoneSteps<T>& step, int64_t column) {
  MultiplyingUnit<T, Weights, N> unit{{step.rows, {0, column, step.rows.units}}, step, 0};
  unit.at.store(step.states, step::forward(unit));
}

// The units go in groups of kInterleave vectors, and a last one of kLast.
template <class T, class Weights, int kLast>
void take_steps_in_groups(const LoneSteps<T>& steps) {
  constexpr int64_t kGroup = kInterleave * kLanes<T>;
  LoneSteps<T> step = steps;
  const int64_t last = (step.rows.units - 1) / kGroup * kGroup;
  for (int64_t done = 0; done < step.count; ++done) {
    for (int64_t i = 0; i <= last; i += kGroup) {
      const int64_t column = step.backwards ? last - i : i;
      kLast < kInterleave&& column == last ? take_group<T, Weights, kLast>(step, column)
                                           : take_group<T, Weights, kInterleave>(step, column);
    }
    step.operand = step.rows.previous.data = step.states.data;
    step.states.data += step.states.pitch;
    step.rows.input_terms.data += step.rows.input_terms.pitch;
    step.backwards = !step.backwards;
  }
}

template <class T, class Weights>
void take_steps(const LoneSteps<T>& steps) {
  constexpr void (*kByLast[kInterleave])(const LoneSteps<T>&) = {
      take_steps_in_groups<T, Weights, 1>, take_steps_in_groups<T, Weights, 2>,
      take_steps_in_groups<T, Weights, 3>, take_steps_in_groups<T, Weights, 4>};
  kByLast[uint64_t(steps.rows.units - 1) / kLanes<T> % kInterleave](steps);
}

}  // namespace

template <class T>
auto lone_steps_for(GemmFormat format) -> void (*)(const LoneSteps<T>&) {
  if constexpr (std::is_same_v<T, float>) {
    if (format == GemmFormat::float16_weights) return take_steps<T, Float16>;
    if (format == GemmFormat::bfloat16_weights) return take_steps<T, Bfloat16>;
  }
  return format == GemmFormat::native ? take_steps<T, Plain<T>> : nullptr;
}

template auto lone_steps_for<float>(GemmFormat) -> void (*)(const LoneSteps<float>&);
template auto lone_steps_for<double>(GemmFormat) -> void (*)(const LoneSteps<double>&);

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
