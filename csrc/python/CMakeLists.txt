# The Python host. It reaches torch at run time, so building it needs only Python and pybind11.
add_library(python_host OBJECT bindings.cpp dlpack.cpp pool.cpp tensors.cpp ../torch/abi.cpp)
target_link_libraries(python_host PUBLIC core pybind11::headers Python::Module ${CMAKE_DL_LIBS})

add_library(python_cpu_bindings OBJECT cpu_bindings.cpp frozen_bindings.cpp stream.cpp)
target_link_libraries(python_cpu_bindings PRIVATE python_host)

# An extension module from some sources and the host.
function(add_extension name)
  Python_add_library(${name} MODULE WITH_SOABI ${ARGN})
  target_link_libraries(${name} PRIVATE python_host)
endfunction()

add_extension(_cpu cpu_module.cpp)
target_link_libraries(_cpu PRIVATE python_cpu_bindings cpu)
install(TARGETS _cpu DESTINATION fused_gru)
