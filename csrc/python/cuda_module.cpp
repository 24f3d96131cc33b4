// fused_gru._cuda.
#include "python/bindings.h"

PYBIND11_MODULE(_cuda, module, pybind11::mod_gil_not_used()) {
  fused_gru::python::bind_cuda(module);
}
