// The CUDA runtime is linked statically. It shares the driver's contexts and streams with torch's.
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

#include "primitives.h"

namespace fused_gru {

const DeviceType cuda::runtime::kDeviceType = DeviceType::cuda;

namespace cuda {
namespace {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error in fused_gru: ") + cudaGetErrorString(status));
}

// Its attributes tell which of the compiled architectures a device runs.
__global__ void empty_kernel() {}

int attribute(cudaDeviceAttr name, Device device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device.index));
  return value;
}

template <class Function>
void resolve(void* library, const char* name, Function& function) {
  function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
  if (!function) throw std::runtime_error(std::string("torch has not loaded cuBLAS's ") + name);
}

}  // namespace

void runtime::attach(int device_index) { check(cudaSetDevice(device_index)); }

Limits runtime::limits(Device device) {
  static std::mutex mutex;
  static std::map<int, Limits> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device.index); found != known.end()) return found->second;
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, empty_kernel));
  const Limits limits{code.ptxVersion, attribute(cudaDevAttrMultiProcessorCount, device),
                      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                      attribute(cudaDevAttrCooperativeLaunch, device) != 0};
  return known[device.index] = limits;
}

host::Buffer runtime::allocate(int64_t bytes, Device device) {
  return host::allocate(bytes, device);
}

BlasLibrary runtime::find_blas() {
  // A lookup in a library goes on through those that it depends on.
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  BlasLibrary blas;
  resolve(library, "cublasGetMathMode", blas.get_math_mode);
  resolve(library, "cublasSetMathMode", blas.set_math_mode);
  resolve(library, "cublasGemmEx", blas.gemm);
  return blas;
}

bool launch_kernel(const Queue& queue, const void* kernel, const Launch& shape, void* arguments) {
  const dim3 blocks(shape.blocks[0], shape.blocks[1], shape.blocks[2]), threads(shape.threads);
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  if (shape.shared_bytes > 48 << 10) {
    // Always the device's limit, so that one thread cannot lower it under another's launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               queue.limits.shared_bytes));
  }
  if (!shape.cooperative) {
    check(cudaLaunchKernel(kernel, blocks, threads, &arguments, shape.shared_bytes, stream));
    return true;
  }
  // Ask first: a failed launch would spoil a graph capture.
  int resident;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, shape.threads,
                                                      shape.shared_bytes));
  const int count = shape.blocks[0] * shape.blocks[1] * shape.blocks[2];
  if (count > resident * queue.limits.processors) return false;
  const cudaError_t status =
      cudaLaunchCooperativeKernel(kernel, blocks, threads, &arguments, shape.shared_bytes, stream);
  if (status == cudaErrorCooperativeLaunchTooLarge) return false;  // a share of a GPU, as in MPS
  check(status);
  return true;
}

}  // namespace cuda
}  // namespace fused_gru
