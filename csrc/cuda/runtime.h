// What the host code needs from the machine. device/runtime.cu gets it from CUDA; the tests have a
// second body, which simulates a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/host.h"
#include "core/stack.h"

namespace fused_gru::cuda {

constexpr int kLargestCluster = 16;

struct Limits {
  int architecture;  // of the PTX behind the code that the device runs: 80 for compute_80
  int processors;
  int shared_bytes;  // the most that one block may ask for
  bool cooperative;
  // For each size of cluster, how many can run at once with one block to a multiprocessor.
  int clusters[kLargestCluster + 1];
};

// Where a pass runs.
struct Queue {
  Device device;
  void* stream;
  Limits limits;
};

struct Launch {
  int blocks[3];
  int threads;
  int shared_bytes = 0;
  bool cooperative = false;
  int cluster = 1;  // blocks, along the first dimension
};

// The cuBLAS functions that are used, with int for its enumerations.
struct BlasLibrary {
  int (*get_math_mode)(void* handle, int* mode);
  int (*set_math_mode)(void* handle, int mode);
  int (*set_workspace)(void* handle, void* memory, size_t bytes);
  int (*set_stream)(void* handle, void* stream);
  int (*gemm)(void* handle, int transpose_a, int transpose_b, int m, int n, int k,
              const void* alpha, const void* a, int a_type, int lda, const void* b, int b_type,
              int ldb, const void* beta, void* c, int c_type, int ldc, int compute_type,
              int algorithm);
};

// The CUDA kernels, for a host to bind.
const Backend& backend();

// Failures throw std::runtime_error.
namespace runtime {

// What a tensor must be on: a simulated GPU takes CPU tensors.
extern const DeviceType kDeviceType;

// Gives this thread the device's context if it has none, as a new thread has until it uses CUDA.
void attach(int device_index);
Limits limits(Device device);
host::Buffer allocate(int64_t bytes, Device device);
// The cuBLAS that torch has loaded.
BlasLibrary find_blas();

}  // namespace runtime
}  // namespace fused_gru::cuda
