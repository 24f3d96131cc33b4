// Runs an AOTInductor package in a process without Python. tests/test_libtorch.py builds it.
//
//   runner register|skip PACKAGE CASE...
//
// Each CASE is a list of inputs that torch.save wrote, and the outputs go to CASE.out. A case that
// fails prints why, and the next one still runs. At the end it prints the loaded libraries.
#include <fused_gru_torch.h>
#include <link.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace {

void run_case(torch::inductor::AOTIModelPackageLoader& model, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  const std::vector<char> inputs(std::istreambuf_iterator<char>(file), {});
  std::vector<at::Tensor> tensors;
  const c10::IValue list = torch::jit::pickle_load(inputs);
  for (const c10::IValue& input : list.toListRef()) tensors.push_back(input.toTensor());
  const std::vector<char> outputs = torch::jit::pickle_save(model.run(tensors));
  std::ofstream(path + ".out", std::ios::binary).write(outputs.data(), outputs.size());
}

int print_library(dl_phdr_info* library, size_t, void*) {
  std::cout << "loaded " << library->dlpi_name << "\n";
  return 0;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3) throw std::invalid_argument("usage: runner register|skip PACKAGE CASE...");
  if (std::string_view(arguments[1]) == "register") {
    if (const char* problem = fused_gru_register_torch_operators()) {
      throw std::runtime_error(problem);
    }
  }
  torch::inductor::AOTIModelPackageLoader model(arguments[2]);
  for (int i = 3; i < count; ++i) {
    try {
      run_case(model, arguments[i]);
    } catch (const std::exception& error) {
      std::cerr << arguments[i] << " failed: " << error.what() << "\n";
    }
  }
  dl_iterate_phdr(print_library, nullptr);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
