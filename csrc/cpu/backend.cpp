// The CPU backend: runs a stack one layer after another.
#include "layer.h"

namespace fused_gru {
namespace cpu {
namespace {

void prefer_huge_pages(const Tensor& result, int64_t values) {
  cpu::prefer_huge_pages(result.data, values * size_of(result.dtype));
}

// The saved tensor holds, for each layer, its cells' rows and then, but for the last, its output.
template <class T>
class Layers {
 public:
  Layers(const Stack& stack, const Tensor& saved)
      : stack_(stack), sequences_(stack), saved_(static_cast<T*>(saved.data)) {}

  Layer<T> at(int64_t index, const Tensor& input) const {
    return {stack_, sequences_, index, input, saved_ ? saved_ + index * per_layer() : nullptr};
  }

  Tensor saved_output(int64_t index) const {
    if (!saved_) return {};
    return sequences_.tensor_on(saved_ + (index + 1) * per_layer() - output_values(), width());
  }

  // Room for what passes between layers, which take the two tensors in turn, where they are absent.
  // One direction needs only one: a block reads its rows before it writes them.
  void allocate_between(Scratch& scratch, int64_t layers, Tensor (&tensors)[2]) const {
    const int first = bool(tensors[0]), last = std::min(layers - 1 + first, stack_.directions);
    scratch.allocate([&] {
      for (int i = first; i < last; ++i) {
        tensors[i] = sequences_.tensor_on(scratch.take<T>(output_values()), width());
      }
    });
    if (stack_.directions == 1) tensors[1] = tensors[0];
  }

  int64_t output_values() const { return stack_.rows * width(); }
  int64_t saved_values() const { return stack_.layers * per_layer() - output_values(); }

 private:
  int64_t width() const { return stack_.directions * stack_.hidden; }
  int64_t per_layer() const {
    return output_values() +
           stack_.rows * stack_.directions * saved_per_cell(stack_.hidden, stack_.layer_norm);
  }

  const Stack& stack_;
  const Sequences sequences_;
  T* saved_;
};

template <class T>
void forward(const Forward& pass) {
  if (const auto plan = pass.saved ? std::nullopt : streaming_plan<T>(pass))
    return stream<T>(pass, *plan);
  const Layers<T> layers(pass, pass.saved);
  prefer_huge_pages(pass.saved, layers.saved_values());
  prefer_huge_pages(pass.output, layers.output_values());
  Scratch scratch;
  // The output is one of the two, unless it would round what it holds.
  Tensor between[2] = {pass.output.dtype == kDtype<T> ? pass.output : Tensor{}, {}};
  const int64_t shift = between[0] ? pass.layers - 1 : 0;
  if (!pass.saved) layers.allocate_between(scratch, pass.layers, between);
  Tensor input = pass.input;
  for (int64_t i = 0; i < pass.layers; ++i) {
    const Tensor inner = pass.saved ? layers.saved_output(i) : between[(i + shift) % 2];
    forward_layer(pass, layers.at(i, input), i == pass.layers - 1 ? pass.output : inner);
    input = inner;
  }
}

template <class T>
void backward(const Backward& pass) {
  const Layers<T> layers(pass, pass.saved);
  prefer_huge_pages(pass.grad_input, pass.rows * pass.inputs);
  for (size_t i = 0; i < pass.grad_weights.size(); ++i) {
    const int64_t gates = kGates * pass.hidden,
                  inputs = layers.at(i / pass.directions, {}).inputs();
    prefer_huge_pages(pass.grad_weights[i].weight_ih, gates * inputs);
    prefer_huge_pages(pass.grad_weights[i].weight_hh, gates * pass.hidden);
  }
  const int64_t lowest = pass.lowest_layer();
  Scratch scratch;
  Tensor between[2];
  layers.allocate_between(scratch, pass.layers - lowest, between);
  Tensor grad_output = pass.grad_output;
  for (int64_t i = pass.layers - 1; i >= lowest; --i) {
    const Tensor grad_input = i == lowest ? pass.grad_input : between[(pass.layers - 1 - i) % 2];
    const Tensor input = i == 0 ? pass.input : layers.saved_output(i - 1);
    backward_layer(pass, layers.at(i, input), grad_output, grad_input);
    grad_output = grad_input;
  }
}

template <class T>
std::string explain(const Stack& stack, bool training) {
  const Layers<T> layers(stack, {});
  const Layer<T> first = layers.at(0, stack.input);
  std::string text = std::string(kInstructionSet) + (sizeof(T) == 4 ? " float32" : " float64") +
                     " kernels; forward: ";
  const auto streaming = training ? std::nullopt : streaming_plan<T>(stack);
  text += streaming ? "a stream's step, " + streaming->describe() : first.plan(false).describe();
  if (training) text += "; backward: " + first.plan(true).describe();
  return text;
}

bool is_double(const Stack& stack) { return stack.compute_dtype() == Dtype::float64; }

}  // namespace
}  // namespace cpu

DeviceType backend::device_type() { return DeviceType::cpu; }

void backend::forward(const Forward& pass) {
  cpu::is_double(pass) ? cpu::forward<double>(pass) : cpu::forward<float>(pass);
}

void backend::backward(const Backward& pass) {
  cpu::is_double(pass) ? cpu::backward<double>(pass) : cpu::backward<float>(pass);
}

std::string backend::explain(const Stack& stack, bool training) {
  return (cpu::is_double(stack) ? cpu::explain<double> : cpu::explain<float>)(stack, training);
}

}  // namespace fused_gru
