// fused_gru._cuda.
#include "python/bindings.h"

PYBIND11_MODULE(_cuda, module) { fused_gru::python::bind_cuda(module); }
