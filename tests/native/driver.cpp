// A host of the core with neither Python nor torch. It runs recorded calls, so that kernels for
// another processor can be checked under an emulator. tests/driver_cases.py writes the calls, with
// their float64 results, and documents the format.
//
//   driver CASES INSTRUCTION_SET      fails unless the core chooses that one by itself
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <stdexcept>
#include <thread>

#include "core/validation.h"
#include "cpu/planner.h"

namespace fused_gru {

// Memory that starts as NaN and ends at an inaccessible page, so that reading too early or too far
// shows. An emulator has no sanitizer.
static host::Buffer fenced(int64_t bytes) {
  static const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t open = ceil_div(bytes + sizeof(int64_t), page) * page;
  void* block = mmap(nullptr, open + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED || mprotect(block, open, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
  std::memset(block, 0xff, open);
  *static_cast<int64_t*>(block) = open + page;
  const auto release = [](void* owned) { munmap(owned, *static_cast<int64_t*>(owned)); };
  return {static_cast<char*>(block) + open - bytes, {block, release}};
}

host::Buffer host::allocate(int64_t bytes, Device, bool) {
  return fenced(ceil_div(bytes, 64) * 64);
}

void* host::current_stream(Device) { return nullptr; }

int host::thread_count() { return 2; }

void host::parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  std::thread other(body, count / 2, count, context);
  body(0, count / 2, context);
  other.join();
}

namespace {

// A contiguous tensor and, for a result, what it must hold.
struct Array {
  host::Buffer memory;
  Argument argument;
  int64_t bytes;
  double limit;  // of the relative L2 error; 0 for an argument
  std::vector<double> exact;
};

double value_at(const Tensor& tensor, int64_t i) {
  if (tensor.dtype == Dtype::float64) return static_cast<double*>(tensor.data)[i];
  if (tensor.dtype == Dtype::float32) return static_cast<float*>(tensor.data)[i];
  const int bits = static_cast<uint16_t*>(tensor.data)[i];
  const int digits = tensor.dtype == Dtype::float16 ? 10 : 7, top = (1 << (15 - digits)) - 1;
  const int exponent = bits >> digits & top, fraction = bits & ((1 << digits) - 1);
  if (exponent == top) return NAN;
  const int scale = std::max(exponent, 1) - top / 2 - digits;
  return (bits >> 15 ? -1 : 1) * std::ldexp(fraction + (exponent ? 1 << digits : 0), scale);
}

class Case {
 public:
  explicit Case(std::istream& file) {
    int norm, nonlinearity, count;
    file >> call_.bias >> call_.bidirectional >> call_.reset_after >> call_.coupled_gates >> norm >>
        nonlinearity >> call_.zoneout;
    file >> forced_ >> plan_.split_directions >> plan_.parts >> plan_.slices >> plan_.sequences >>
        plan_.block_rows >> plan_.prepacked >> plan_.pipelined >> count;
    call_.norm = Norm(norm), call_.nonlinearity = Nonlinearity(nonlinearity);
    while (count--) read_array(file);
    call_.visit([&](const char* name, auto& field) { fill(name, field); });
    results_.visit([&](const char* name, auto& field) { fill(name, field); });
    gradients_.visit(
        [&](const char* name, auto& field) { fill("grad_" + std::string(name), field); });
  }

  // Inference, with and without prepacked weights, and then training. Prints each wrong result.
  bool passes(const InstructionSet& kernels) {
    cpu::force_plan(forced_ ? &plan_ : nullptr);
    Forward forward;
    const Dimensions dimensions = validate(call_, DeviceType::cpu, forward);
    attach(results_, dimensions, forward);
    description_ = kernels.explain(forward, true);
    kernels.forward(forward);
    bool right = inferred();
    right &= infers_with_prepacked_weights(kernels, forward);

    const int64_t size = forward.saved_layout().size();
    const host::Buffer saved = fenced(size * size_of(forward.compute_dtype()));
    results_.saved = {1, {size}, forward.device, {saved.data, forward.compute_dtype(), {0, 0, 1}}};
    attach(results_, dimensions, forward);
    kernels.forward(forward);
    Backward backward;
    validate(call_, results_.saved, gradients_, DeviceType::cpu, backward);
    kernels.backward(backward);
    for (const auto& [name, array] : arrays_) right &= array.limit == 0 || accurate(name);
    return right;
  }

  const std::string& description() const { return description_; }

 private:
  // One prepacked value must serve any plan, with the original matrices out of reach.
  bool infers_with_prepacked_weights(const InstructionSet& kernels, Forward forward) {
    if (call_.norm == Norm::batch) return true;
    const auto prepacked = prepack(kernels, call_, storages_as_given(call_, {}));
    attach(prepacked, kernels, false, forward);
    for (Weights& cell : forward.weights) cell.weight_ih.data = cell.weight_hh.data = nullptr;
    bool right = true;
    for (const cpu::Plan* plan : {&plan_, static_cast<cpu::Plan*>(nullptr)}) {
      cpu::force_plan(plan);
      kernels.forward(forward);
      right &= inferred();
    }
    cpu::force_plan(forced_ ? &plan_ : nullptr);
    return right;
  }

  bool inferred() {
    const bool output = accurate("output");
    return accurate("h_n") && output;
  }

  void read_array(std::istream& file) {
    std::string name;
    int dtype, rank;
    file >> name >> dtype >> rank;
    Array& array = arrays_[name];
    Argument& argument = array.argument = {rank, {}, {DeviceType::cpu, 0}, {nullptr, Dtype(dtype)}};
    for (int i = 0; i < rank; ++i) file >> argument.shape[i];
    if (!(file >> array.limit).ignore()) throw std::runtime_error("the file is malformed");
    int64_t count = 1;
    for (int i = rank - 1; i >= 0; count *= argument.shape[i--]) {
      argument.tensor.stride[3 - rank + i] = count;
    }
    array.bytes = count * size_of(Dtype(dtype));
    array.memory = fenced(array.bytes);
    argument.tensor.data = array.memory.data;
    if (array.limit == 0) {
      file.read(static_cast<char*>(array.memory.data), array.bytes);
    } else {
      array.exact.resize(count);
      file.read(reinterpret_cast<char*>(array.exact.data()), count * sizeof(double));
    }
  }

  // Gives a field of a record the array of its name, if there is one. Options are left alone.
  void fill(const std::string& name, Argument& field) const {
    if (arrays_.contains(name)) field = arrays_.at(name).argument;
  }
  void fill(const std::string& name, std::vector<Argument>& list) const {
    // There are as many gradients as weights, but running statistics have an absent one.
    for (size_t i = 0; arrays_.contains("weights" + std::to_string(i)); ++i) {
      fill(name + std::to_string(i), list.emplace_back());
    }
  }
  void fill(const std::string&, auto&) const {}

  // Also turns the result back into NaN, for the next pass.
  bool accurate(const std::string& name) {
    Array& array = arrays_.at(name);
    double difference = 0, norm = 0;
    for (size_t i = 0; i < array.exact.size(); ++i) {
      const double gap = value_at(array.argument.tensor, i) - array.exact[i];
      difference += std::abs(gap) < 1e-30 ? 0 : gap * gap;
      norm += array.exact[i] * array.exact[i];
    }
    std::memset(array.memory.data, 0xff, array.bytes);
    const double error = difference == 0 ? 0 : std::sqrt(difference / norm);
    if (error <= array.limit) return true;
    std::printf("%s: error %.3g over %.3g\n", name.c_str(), error, array.limit);
    return false;
  }

  Call call_;
  Results results_;
  Gradients gradients_;
  std::string description_;
  bool forced_;
  cpu::Plan plan_;
  std::map<std::string, Array> arrays_;
};

}  // namespace
}  // namespace fused_gru

int main(int count, char** arguments) {
  const fused_gru::InstructionSet& kernels = fused_gru::best_instruction_set();
  if (count != 3 || std::strcmp(arguments[2], kernels.name) != 0) {
    std::fprintf(stderr, "usage: driver CASES '%s'\n", kernels.name);
    return 2;
  }
  std::ifstream file(arguments[1], std::ios::binary);
  int total = 0, failed = 0;
  file >> total;
  for (int i = 0; i < total; ++i) {
    fused_gru::Case test(file);
    if (test.passes(kernels)) continue;
    std::printf("FAILED case %d: %s\n", i, test.description().c_str());
    ++failed;
  }
  std::printf("%s: %d passed, %d failed\n", kernels.name, total - failed, failed);
  return failed > 0 || total == 0;
}
