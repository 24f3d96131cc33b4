#pragma once

#include <pybind11/pybind11.h>

#include <atomic>

#include "core/instruction_sets.h"

namespace fused_gru::python {

// A stream whose arguments are tensors or numpy arrays, which it checks before it changes anything.
class BoundStream {
 public:
  BoundStream(const InstructionSet& kernels, const Call& call,
              std::shared_ptr<const PrepackedWeights> weights, int64_t batch, int threads);

  // Returns `out`, or if that is None a new object of the input's kind.
  pybind11::object process(pybind11::handle input, pybind11::object out);
  pybind11::object state();
  void set_state(pybind11::handle state);
  void reset(const pybind11::list& flags);

 private:
  class Turn;

  void check_dtype(const Argument& argument, const char* name) const;

  const std::shared_ptr<const PrepackedWeights> weights_;
  const PrepackedWeights::Purpose sizes_;
  const int64_t batch_;
  const bool batch_first_;
  const std::unique_ptr<Stream> stream_;
  std::atomic<bool> busy_{false};
};

}  // namespace fused_gru::python
