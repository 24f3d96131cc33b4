// Defining operators through torch's stable C ABI. torch calls a kernel with a stack that has 64
// bits for each parameter. The kernel owns what those point to, and leaves its result in the first.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "torch/abi.h"

namespace fused_gru::torch_abi {

using StackValue = uint64_t;

struct ReleaseTensor {
  void operator()(TensorHandle tensor) const { release(tensor); }
};
using OwnedTensor = std::unique_ptr<void, ReleaseTensor>;

// An operator's signature, such as "name(Tensor x, *, bool flag=False) -> Tensor[]". A parameter is
// a bool, a float, a Tensor, a Tensor[] or a str, and the last three may be optional.
struct Schema {
  struct Parameter {
    std::string type, name;  // the type is without its question mark
    bool optional;
  };

  explicit Schema(std::string text);

  std::string text, name;
  std::vector<Parameter> parameters;
};

// The arguments of one call, by name. It owns all of them, whether or not they are read.
class Arguments {
 public:
  Arguments(const Schema& schema, const StackValue* stack);
  ~Arguments();
  Arguments(const Arguments&) = delete;

  // What these return lives as long as this object. None gives no text, null or no tensors.
  bool flag(std::string_view name) const;
  double number(std::string_view name) const;
  std::optional<std::string_view> text(std::string_view name) const;
  TensorHandle tensor(std::string_view name) const;
  std::vector<TensorHandle> tensors(std::string_view name) const;

 private:
  StackValue value(std::string_view name, std::string_view type) const;

  const Schema& schema_;
  std::vector<StackValue> values_;  // a copy, since the result overwrites the stack
};

// Hands the tensors to torch, as a kernel's result of type Tensor[].
StackValue list_of(std::vector<OwnedTensor> tensors);

struct Operator {
  const Schema& schema;
  void (*kernel)(StackValue* stack, uint64_t arguments, uint64_t results);  // may throw
};

// Finds the functions that this file needs, as load() does and after it.
void load_dispatcher();

// Defines all operators of a namespace until the process ends, or none and throws
// std::runtime_error.
void define_operators(const char* name_space, std::span<const Operator> operators);

}  // namespace fused_gru::torch_abi
