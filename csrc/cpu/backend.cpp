// The CPU backend of one instruction set: runs a stack one layer after another.
#include "cpu/scales.h"

namespace fused_gru::cpu::FUSED_GRU_ISA {
namespace {

void prefer_huge_pages(const Tensor& result, int64_t values) {
  platform::prefer_huge_pages(result.data, values * size_of(result.dtype));
}

// What the layers of a pass share.
template <class T>
class Layers {
 public:
  Layers(const Stack& stack, const Tensor& saved)
      : stack_(stack),
        sequences_(stack),
        layout_(stack.saved_layout()),
        saved_(static_cast<T*>(saved.data)) {}

  Layer<T> at(int64_t index, const Tensor& input) const {
    Layer<T> layer{stack_, sequences_, index, input};
    if (saved_) layer.saved = {saved_ + layout_.rows_offset(index), layout_.row_width()};
    if (saved_ && layout_.step_width() > 0) {
      layer.saved_steps = {saved_ + layout_.steps_offset(index), layout_.step_width()};
    }
    layer.striped = layout_.has_stripes();
    return layer;
  }

  const Sequences& sequences() const { return sequences_; }

  Tensor saved_output(int64_t index) const {
    if (!saved_) return {};
    return sequences_.tensor_on(saved_ + layout_.output_offset(index), width());
  }

  // Allocates those of two tensors that are absent. Layers write them in turn, for the next one to
  // read. With one direction they can be the same, because a block reads its rows before it writes.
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

 private:
  int64_t width() const { return stack_.directions * stack_.hidden; }

  const Stack& stack_;
  const Sequences sequences_;
  const SavedLayout layout_;
  T* saved_;
};

template <class T>
void forward_as(const Forward& pass) {
  if (!pass.saved) {
    if (const auto plan = single_step_plan<T>(pass)) return single_step<T>(pass, *plan);
  }
  const Layers<T> layers(pass, pass.saved);
  prefer_huge_pages(pass.saved, pass.saved_layout().size());
  prefer_huge_pages(pass.output, layers.output_values());
  Scratch scratch;
  // The output serves as one of the two, unless it has a narrower dtype than the computation.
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
void backward_as(const Backward& pass) {
  const Layers<T> layers(pass, pass.saved);
  prefer_huge_pages(pass.grad_input, pass.rows * pass.inputs);
  for (size_t i = 0; i < pass.grad_weights.size(); ++i) {
    const int64_t gates = pass.gates() * pass.hidden;
    prefer_huge_pages(pass.grad_weights[i].weight_ih, gates * pass.inputs_of(i / pass.directions));
    prefer_huge_pages(pass.grad_weights[i].weight_hh, gates * pass.hidden);
  }
  const int64_t lowest = pass.lowest_layer();
  Scratch scratch;
  Tensor between[2];
  layers.allocate_between(scratch, pass.layers - lowest, between);
  ScaleGradients<T> grad_scales{{pass, layers.sequences(), pass.grad_update_scale},
                                {pass, layers.sequences(), pass.grad_state_scale}};
  Tensor grad_output = pass.grad_output;
  for (int64_t i = pass.layers - 1; i >= lowest; --i) {
    const Tensor grad_input = i == lowest ? pass.grad_input : between[(pass.layers - 1 - i) % 2];
    const Tensor input = i == 0 ? pass.input : layers.saved_output(i - 1);
    backward_layer(pass, layers.at(i, input), grad_output, grad_input, grad_scales);
    grad_output = grad_input;
  }
  grad_scales.each([](auto& scale) { scale.finish(); });
}

template <class T>
std::string explain_as(const Forward& stack, bool training) {
  const Layers<T> layers(stack, {});
  const Layer<T> first = layers.at(0, stack.input);
  std::string text = std::string(kInstructionSet) + (sizeof(T) == 4 ? " float32" : " float64") +
                     " kernels; forward: ";
  const auto single = training ? std::nullopt : single_step_plan<T>(stack);
  text += single ? "a single step, " + single->describe()
                 : first.plan(false, stack.prepacked).describe();
  if (training) text += "; backward: " + first.plan(true).describe();
  return text;
}

bool is_double(const Stack& stack) { return stack.compute_dtype() == Dtype::float64; }

void forward(const Forward& pass) {
  is_double(pass) ? forward_as<double>(pass) : forward_as<float>(pass);
}

void backward(const Backward& pass) {
  is_double(pass) ? backward_as<double>(pass) : backward_as<float>(pass);
}

std::string explain(const Forward& stack, bool training) {
  return (is_double(stack) ? explain_as<double> : explain_as<float>)(stack, training);
}

}  // namespace

extern constinit const InstructionSet kKernels{
    {.device_type = DeviceType::cpu, .forward = forward, .backward = backward, .explain = explain},
    FUSED_GRU_ISA_ID,
    kInstructionSet,
    kVectorBytes,
    NativeTile::kRows,
    prepack,
    open_stream};

}  // namespace fused_gru::cpu::FUSED_GRU_ISA
