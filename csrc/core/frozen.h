// Weights that never change: packed once, and run by any call or as a stream.
#pragma once

#include <vector>

#include "core/host.h"
#include "core/validation.h"

namespace fused_gru {

// The number format of a product's operands. Sums are never narrower than float32.
enum class GemmFormat {
  native,    // the compute dtype
  bfloat16,  // both factors
  // The rest are for frozen weights. These two multiply float32 values by narrow weights.
  float16_weights,
  bfloat16_weights,
  int8,         // both factors, with exact integer sums
  sparse_int8,  // the same sums, without the weights' blocks of zeros
};

// How to keep one matrix. Floating values are rounded to `dtype`. For int8 the matrix must be int8
// already, from -127 to 127, and a weight is its value times the scale of its row.
struct Storage {
  Dtype dtype;
  Argument scales = {};  // (3H) float32, for int8
};

// A stack's matrices, ready for the forward products. They serve any input, plan and thread count,
// on the instruction set that made them.
struct PrepackedWeights {
  struct Matrix {
    GemmFormat format;
    void* panels;
    int64_t pitch;  // from one panel to the next, in values of the compute dtype
  };
  struct Cell {
    Matrix weight_ih, weight_hh;
  };

  // What a pass must share with the stack that was packed.
  struct Purpose {
    const Backend* kernels;
    Dtype dtype;  // of the computation
    int64_t inputs, hidden, cells, directions, gates;

    static Purpose of(const Backend& kernels, const Stack& stack) {
      return {&kernels,     stack.compute_dtype(),     stack.inputs,
              stack.hidden, std::ssize(stack.weights), stack.directions,
              stack.gates()};
    }
    bool operator==(const Purpose&) const = default;
  };

  std::vector<Cell> cells;
  host::Buffer memory;
  Purpose made_for = {};
};

// Some sequences on their way through a stack with one direction. It owns their state and all its
// scratch memory, so nothing here allocates or locks. One thread at a time may use it.
class Stream {
 public:
  virtual ~Stream() = default;

  // From (steps, B, I) to (steps, B, H), which must not overlap. How a signal is cut into calls
  // changes no bit.
  virtual void process(const Tensor& input, const Tensor& output, int64_t steps) = 0;

  // Both take (L, B, H). An absent tensor sets zeros.
  virtual void get_state(const Tensor& to) const = 0;
  virtual void set_state(const Tensor& from) = 0;

  // Zeroes one sequence's state in every layer.
  virtual void reset(int64_t sequence) = 0;
};

struct InstructionSet;

// These take the weights and options of a call, whose other tensors they ignore, and throw Refusal.

// `storages` has those of weight_ih and weight_hh for each cell.
PrepackedWeights prepack(const InstructionSet& kernels, const Call& call,
                         const std::vector<Storage>& storages);

// Each matrix in its own dtype, given the scales of those that are int8.
std::vector<Storage> storages_as_given(const Call& call, const std::vector<Argument>& scales);

// The weights must outlive the stream. Its state starts at zero, and it may use this many of the
// host's threads.
std::unique_ptr<Stream> open_stream(const InstructionSet& kernels, const Call& call,
                                    const PrepackedWeights& weights, int64_t batch, int threads);

// Makes a validated pass of a frozen call multiply by these weights.
void attach(const PrepackedWeights& weights, const Backend& kernels, bool residual, Forward& pass);

}  // namespace fused_gru
