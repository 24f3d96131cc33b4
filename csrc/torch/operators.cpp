// The operators of fused_gru/_operators.py and _frozen_calls.py, for inference on the CPU in a
// process that has libtorch and no Python.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "core/instruction_sets.h"
#include "fused_gru_torch.h"
#include "torch/dispatcher.h"

namespace fused_gru {

// The rest of core/host.h is in abi.cpp.
host::Buffer host::allocate(int64_t bytes, Device, bool) { return allocate_on_heap(bytes); }
void* host::current_stream(Device) { return nullptr; }

namespace {

using torch_abi::Arguments;
using torch_abi::OwnedTensor;
using torch_abi::Schema;
using torch_abi::StackValue;
using torch_abi::TensorHandle;

#if defined(__APPLE__)
constexpr char kLibtorch[] = "libtorch_cpu.dylib";
#else
constexpr char kLibtorch[] = "libtorch_cpu.so";
#endif

// The fields of Call in fused_gru/_call.py. tests/test_libtorch.py compares the two.
constexpr char kCall[] =
    "Tensor input, Tensor? hx, Tensor[] weights, Tensor? lengths=None, Tensor? resets=None, "
    "Tensor? update_scale=None, Tensor? state_scale=None, bool bias=True, "
    "bool bidirectional=False, bool batch_first=False, float dropout=0.0, bool training=False, "
    "bool cell=False, bool reset_after=True, float recurrent_dropout=0.0, str? norm=None, "
    "bool coupled_gates=False, bool residual=False, float zoneout=0.0, str nonlinearity='tanh', "
    "Tensor? batch_sizes=None, Tensor? masks=None, Tensor? zoneout_seeds=None, "
    "bool mixed_dtypes=False, bool bfloat16_autocast=False";

// It is made before the operators are defined, and outlives static objects, as they do.
struct Registration {
  Schema gru{std::string("gru(") + kCall + ", *, bool save=False) -> Tensor[]"};
  // The scales are optional because AOTInductor passes None for an empty list.
  Schema frozen_gru{std::string("frozen_gru(Tensor[]? scales, ") + kCall + ") -> Tensor[]"};
  const InstructionSet& kernels = best_instruction_set(highest_allowed());

  // torch's own limit on instruction sets applies here too.
  static std::string_view highest_allowed() {
    const char* capability = std::getenv("ATEN_CPU_CAPABILITY");
    if (!capability) return "";
    return std::string_view(capability) == "default" ? "baseline" : capability;
  }
};

const Registration& registration() {
  static const Registration* const only = new Registration;
  return *only;
}

// Fills in each field of a Call from the argument with its name. The dispatcher has resolved lazily
// negated tensors.
struct Reader {
  const Arguments& arguments;

  void operator()(const char* name, bool& flag) const { flag = arguments.flag(name); }
  void operator()(const char* name, double& number) const { number = arguments.number(name); }

  void operator()(const char* name, Argument& argument) const {
    if (const TensorHandle tensor = arguments.tensor(name)) argument = read(tensor, name);
  }

  void operator()(const char* name, std::vector<Argument>& list) const {
    for (const TensorHandle tensor : arguments.tensors(name)) list.push_back(read(tensor, name));
  }

  void operator()(const char* name, Norm& norm) const {
    const auto text = arguments.text(name);
    if (!text) return;
    if (text != "layer" && text != "batch") throw Refusal("norm must be layer, batch or None");
    norm = text == "layer" ? Norm::layer : Norm::batch;
  }

  void operator()(const char* name, Nonlinearity& nonlinearity) const {
    const auto text = arguments.text(name);
    if (text != "tanh" && text != "relu") throw Refusal("nonlinearity must be tanh or relu");
    nonlinearity = text == "tanh" ? Nonlinearity::tanh : Nonlinearity::relu;
  }

  static Argument read(TensorHandle tensor, const char* name) {
    Argument argument;
    if (const char* problem = torch_abi::read(tensor, name, argument)) {
      throw Refusal(std::string(name) + " " + problem);
    }
    return argument;
  }
};

// Runs a validated pass. Returns the fields of Results, with an empty tensor for an absent one.
StackValue run(Forward& pass, const Dimensions& dimensions) {
  const torch_abi::ProfilerRange range("fused_gru::forward");
  Results results = dense_results(pass, dimensions, false);
  std::vector<OwnedTensor> tensors;
  results.visit([&](const char*, Argument& result) {
    Argument empty = dense(Shape{}.with(0), dimensions.dtype, pass.device);
    OwnedTensor tensor(torch_abi::allocate(result ? result : empty));
    if (!tensor) throw std::bad_alloc();
    tensors.push_back(std::move(tensor));
  });
  attach(results, dimensions, pass);
  registration().kernels.forward(pass);
  return torch_abi::list_of(std::move(tensors));
}

StackValue gru(const Arguments& arguments) {
  if (arguments.flag("save")) throw Refusal("without Python there is no backward pass to save for");
  Call call;
  call.visit(Reader{arguments});
  Forward pass;
  const Dimensions dimensions = validate(call, DeviceType::cpu, pass);
  return run(pass, dimensions);
}

// Whether a live pass computes what a frozen one does. It takes no int8 matrix and no residual
// link. It also may round the state to bfloat16, and it accepts batch norm.
bool can_run_live(const Call& call, const Forward& pass) {
  const auto is_int8 = [](const Argument& weight) { return weight.tensor.dtype == Dtype::int8; };
  return !(std::ranges::any_of(call.weights, is_int8) || call.residual ||
           pass.bfloat16_products() || pass.norm == Norm::batch);
}

// Nothing tells an operator when a constant changes or is freed, so no packed copy can outlive the
// call. A live pass is then the faster one, because it packs only where that pays.
StackValue frozen_gru(const Arguments& arguments) {
  Call call;
  call.visit(Reader{arguments});
  call.frozen = call.mixed_dtypes = true;
  Forward pass;
  const Dimensions dimensions = validate(call, DeviceType::cpu, pass);
  if (can_run_live(call, pass)) return run(pass, dimensions);

  std::vector<Argument> scales;
  Reader{arguments}("scales", scales);
  const InstructionSet& kernels = registration().kernels;
  const PrepackedWeights weights = prepack(kernels, call, storages_as_given(call, scales));
  attach(weights, kernels, call.residual, pass);
  return run(pass, dimensions);
}

template <Schema Registration::* kSchema, StackValue (*kBody)(const Arguments&)>
void kernel(StackValue* stack, uint64_t, uint64_t) {
  try {
    stack[0] = kBody(Arguments(registration().*kSchema, stack));
  } catch (const Refusal& refusal) {
    throw std::runtime_error(std::string("fused_gru's kernels cannot take this call: ") +
                             refusal.what());
  }
}

void register_operators() {
  if (!dlopen(kLibtorch, RTLD_LAZY | RTLD_NOLOAD)) {
    throw std::runtime_error(std::string(kLibtorch) + " is not loaded");
  }
  try {
    torch_abi::load(kLibtorch);
    torch_abi::load_dispatcher();
  } catch (const std::runtime_error& missing) {
    throw std::runtime_error(std::string("libtorch 2.11 or later is needed: ") + missing.what());
  }
  const torch_abi::Operator operators[] = {
      {registration().gru, kernel<&Registration::gru, gru>},
      {registration().frozen_gru, kernel<&Registration::frozen_gru, frozen_gru>}};
  torch_abi::define_operators("fused_gru", operators);
}

}  // namespace
}  // namespace fused_gru

const char* fused_gru_register_torch_operators() {
  static std::mutex mutex;
  static bool registered = false;
  thread_local char message[256];
  try {
    const std::lock_guard lock(mutex);
    if (!registered) fused_gru::register_operators();
    registered = true;
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    return message;
  }
}
