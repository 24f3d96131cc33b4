#include "torch/dispatcher.h"

#include <algorithm>
#include <bit>
#include <sstream>

namespace fused_gru::torch_abi {
namespace {

// torch lays out a kernel's stack as the release with this number did: 2.11.
constexpr uint64_t kAbiVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

// Set by load_dispatcher().
struct {
  Status (*open_definitions)(const char*, const char*, uint32_t, void**);
  Status (*open_kernels)(const char*, const char*, const char*, uint32_t, void**);
  Status (*define)(void*, const char*);
  Status (*implement)(void*, const char*, decltype(Operator::kernel), uint64_t);
  Status (*delete_library)(void*);
  Status (*new_list)(size_t, void**);
  Status (*list_size)(void*, size_t*);
  Status (*list_item)(void*, size_t, StackValue*);
  Status (*list_append)(void*, StackValue);
  Status (*delete_list)(void*);  // but not its items
  Status (*string_text)(void*, const char**);
  Status (*delete_string)(void*);
  Status (*delete_box)(StackValue*);  // null before torch 2.13, whose boxes come from `new`
} torch;

void* pointer_in(StackValue value) { return reinterpret_cast<void*>(value); }

// An optional value is null for None, and else points to a box on the heap that holds the value.
StackValue unbox(StackValue optional) {
  auto* box = static_cast<StackValue*>(pointer_in(optional));
  if (!box) return 0;
  const StackValue value = *box;
  if (torch.delete_box) {
    torch.delete_box(box);
  } else {
    delete box;
  }
  return value;
}

template <class Use>
void for_each_tensor(void* list, const Use& use) {
  size_t size = 0;
  if (list) torch.list_size(list, &size);
  for (size_t i = 0; i < size; ++i) {
    StackValue item = 0;
    torch.list_item(list, i, &item);
    use(pointer_in(item));
  }
}

void check(Status status, const std::string& problem) {
  if (status != 0) throw std::runtime_error(problem);
}

}  // namespace

Schema::Schema(std::string whole) : text(std::move(whole)), name(text.substr(0, text.find('('))) {
  const size_t first = name.size() + 1;
  std::istringstream list(text.substr(first, text.find(')') - first));
  for (std::string entry; std::getline(list >> std::ws, entry, ',');) {
    if (entry == "*") continue;
    entry = entry.substr(0, entry.find('='));
    const size_t space = entry.find(' ');
    const bool optional = entry[space - 1] == '?';
    parameters.push_back({entry.substr(0, space - optional), entry.substr(space + 1), optional});
  }
}

Arguments::Arguments(const Schema& schema, const StackValue* stack)
    : schema_(schema), values_(stack, stack + schema.parameters.size()) {
  for (size_t i = 0; i < values_.size(); ++i) {
    if (schema.parameters[i].optional) values_[i] = unbox(values_[i]);
  }
}

Arguments::~Arguments() {
  for (size_t i = 0; i < values_.size(); ++i) {
    const std::string_view type = schema_.parameters[i].type;
    void* owned = pointer_in(values_[i]);
    if (!owned) continue;
    if (type == "Tensor") {
      release(owned);
    } else if (type == "Tensor[]") {
      for_each_tensor(owned, release);
      torch.delete_list(owned);
    } else if (type == "str") {
      torch.delete_string(owned);
    }
  }
}

StackValue Arguments::value(std::string_view name, std::string_view type) const {
  const auto& parameters = schema_.parameters;
  const auto found = std::ranges::find(parameters, name, &Schema::Parameter::name);
  if (found == parameters.end() || found->type != type) {
    throw std::logic_error(schema_.name + " has no " + std::string(type) + " " + std::string(name));
  }
  return values_[found - parameters.begin()];
}

bool Arguments::flag(std::string_view name) const {
  return static_cast<uint8_t>(value(name, "bool"));
}

double Arguments::number(std::string_view name) const {
  return std::bit_cast<double>(value(name, "float"));
}

std::optional<std::string_view> Arguments::text(std::string_view name) const {
  void* string = pointer_in(value(name, "str"));
  if (!string) return std::nullopt;
  const char* characters = "";
  torch.string_text(string, &characters);
  return characters;
}

TensorHandle Arguments::tensor(std::string_view name) const {
  return pointer_in(value(name, "Tensor"));
}

std::vector<TensorHandle> Arguments::tensors(std::string_view name) const {
  std::vector<TensorHandle> handles;
  for_each_tensor(pointer_in(value(name, "Tensor[]")),
                  [&](TensorHandle tensor) { handles.push_back(tensor); });
  return handles;
}

StackValue list_of(std::vector<OwnedTensor> tensors) {
  void* list;
  if (torch.new_list(tensors.size(), &list) != 0) throw std::bad_alloc();
  // The list has reserved room for them, so appending cannot fail.
  for (OwnedTensor& tensor : tensors) {
    torch.list_append(list, reinterpret_cast<StackValue>(tensor.release()));
  }
  return reinterpret_cast<StackValue>(list);
}

void load_dispatcher() {
  resolve("aoti_torch_library_init_def", torch.open_definitions);
  resolve("aoti_torch_library_init_impl", torch.open_kernels);
  resolve("aoti_torch_library_def", torch.define);
  resolve("torch_library_impl", torch.implement);
  resolve("aoti_torch_delete_library_object", torch.delete_library);
  resolve("torch_new_list_reserve_size", torch.new_list);
  resolve("torch_list_size", torch.list_size);
  resolve("torch_list_get_item", torch.list_item);
  resolve("torch_list_push_back", torch.list_append);
  resolve("torch_delete_list", torch.delete_list);
  resolve("torch_string_c_str", torch.string_text);
  resolve("torch_delete_string", torch.delete_string);
  torch.delete_box = reinterpret_cast<Status (*)(StackValue*)>(find("torch_delete_stable_ivalue"));
}

void define_operators(const char* name_space, std::span<const Operator> operators) {
  // Deleting a library takes back what it has registered.
  using Library = std::unique_ptr<void, Status (*)(void*)>;
  const std::string space = name_space;
  void* opened;
  check(torch.open_definitions(name_space, __FILE__, __LINE__, &opened),
        "the operators of " + space + " are defined already, as by importing the Python package");
  Library definitions(opened, torch.delete_library);
  // This key covers every device, so that a kernel can say why it refuses one.
  check(torch.open_kernels(name_space, "CompositeExplicitAutograd", __FILE__, __LINE__, &opened),
        "torch takes no kernels for " + space);
  Library kernels(opened, torch.delete_library);
  for (const auto& [schema, kernel] : operators) {
    const std::string problem = "torch refuses the operator " + space + "::" + schema.name;
    check(torch.define(definitions.get(), schema.text.c_str()), problem);
    check(torch.implement(kernels.get(), schema.name.c_str(), kernel, kAbiVersion), problem);
  }
  definitions.release();
  kernels.release();
}

}  // namespace fused_gru::torch_abi
