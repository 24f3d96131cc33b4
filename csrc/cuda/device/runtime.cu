// The CUDA runtime is linked statically. It shares the driver's contexts and streams with torch's.
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <set>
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
  if (!function) throw std::runtime_error(std::string("torch has not loaded ") + name);
}

// Lets a kernel ask for all that the device has. That is always the same, so it is done once.
void raise_limits(const void* kernel, Device device, const Limits& limits) {
  thread_local std::set<std::pair<const void*, int>> raised;
  if (raised.count({kernel, device.index})) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limits.shared_bytes));
  if (limits.architecture >= 90) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  raised.insert({kernel, device.index});
}

// The result points to `attribute`.
cudaLaunchConfig_t configuration(const Launch& shape, void* stream,
                                 cudaLaunchAttribute& attribute) {
  if (shape.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  }
  return {dim3(shape.blocks[0], shape.blocks[1], shape.blocks[2]),
          dim3(shape.threads),
          static_cast<size_t>(shape.shared_bytes),
          static_cast<cudaStream_t>(stream),
          &attribute,
          shape.cooperative || shape.cluster > 1};
}

// Zero for a size that the device lacks.
int resident_clusters(int size, Device device, const Limits& limits) {
  const auto* kernel = reinterpret_cast<const void*>(empty_kernel);
  raise_limits(kernel, device, limits);
  cudaLaunchAttribute attribute{};
  const auto shape =
      configuration({{size, 1, 1}, 32, limits.shared_bytes, false, size}, nullptr, attribute);
  int count = 0;
  return cudaOccupancyMaxActiveClusters(&count, kernel, &shape) == cudaSuccess ? count : 0;
}

}  // namespace

void runtime::attach(int device_index) {
  // cudaSetDevice would also replace a context that the program has made current.
  static const auto current_context = [] {
    int (*function)(void** context);
    resolve(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuCtxGetCurrent", function);
    return function;
  }();
  void* context = nullptr;
  if (current_context(&context) != 0 || !context) check(cudaSetDevice(device_index));
}

Limits runtime::limits(Device device) {
  static std::mutex mutex;
  static std::map<int, Limits> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device.index); found != known.end()) return found->second;
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, empty_kernel));
  Limits limits{code.ptxVersion,
                attribute(cudaDevAttrMultiProcessorCount, device),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                attribute(cudaDevAttrCooperativeLaunch, device) != 0,
                {}};
  for (int size = 2; size <= kLargestCluster && limits.architecture >= 90; ++size) {
    limits.clusters[size] = resident_clusters(size, device, limits);
  }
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
  resolve(library, "cublasSetWorkspace_v2", blas.set_workspace);
  resolve(library, "cublasSetStream_v2", blas.set_stream);
  resolve(library, "cublasGemmEx", blas.gemm);
  return blas;
}

bool launch_kernel(const Queue& queue, const void* kernel, const Launch& shape, void* arguments) {
  if (shape.shared_bytes > 48 << 10 || shape.cluster > 1) {
    raise_limits(kernel, queue.device, queue.limits);
  }
  if (shape.cooperative) {
    // Ask first: a failed launch would spoil a graph capture.
    int resident;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, shape.threads,
                                                        shape.shared_bytes));
    const int count = shape.blocks[0] * shape.blocks[1] * shape.blocks[2];
    if (count > resident * queue.limits.processors) return false;
  }
  cudaLaunchAttribute attribute{};
  const cudaLaunchConfig_t config = configuration(shape, queue.stream, attribute);
  const cudaError_t status = cudaLaunchKernelExC(&config, kernel, &arguments);
  if (status == cudaErrorCooperativeLaunchTooLarge) return false;  // a share of a GPU, as in MPS
  check(status);
  return true;
}

}  // namespace cuda
}  // namespace fused_gru
