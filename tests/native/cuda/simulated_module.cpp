// The CUDA backend on the host executor, and the controls of the simulated GPU.
#include "primitives.h"
#include "probe/probe.cu"
#include "python/bindings.h"

namespace fused_gru::cuda {
namespace {

// Kernels that no GPU would run as intended, by number.
void faulty_kernel(int fault) {
  if (fault == 0 && threadIdx.x < 32) sync_block();
  if (fault == 1 && threadIdx.x % 2) shuffle_xor(0, 2);
  if (fault == 2 && blockIdx.x == 0) wait_grid(arrive_grid());
  if (fault == 3) to_tf32(0);
}

}  // namespace
}  // namespace fused_gru::cuda

using namespace fused_gru;
using namespace fused_gru::cuda;

PYBIND11_MODULE(_cuda_simulated, module) {
  python::bind_cuda(module);
  module.def("simulate", [](int architecture, int processors, int shared_bytes, int largest_cluster,
                            int resident_blocks, int schedule) {
    Limits limits{architecture, processors, shared_bytes, true, {}};
    // As on an H100, where a cluster lies within one of 7 or 8 groups of multiprocessors.
    for (int size = 2; size <= largest_cluster; ++size) limits.clusters[size] = 7 * (18 / size);
    executor::machine = {limits, resident_blocks, static_cast<executor::Schedule>(schedule), 0};
  });
  module.def("probe", [](int blocks, uintptr_t input, uintptr_t output) {
    return probe({DeviceType::cpu, 0}, blocks, input, output);
  });
  module.def("run_faulty", [](int fault, int threads, int shared_bytes) {
    return launch({}, faulty_kernel, {{2, 1, 1}, threads, shared_bytes, true}, fault);
  });
}
