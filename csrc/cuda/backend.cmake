# The CUDA backend, if there is a toolkit that can build it. The root includes this file, because a
# language must be enabled above every directory that uses it.
set(cuda_dir ${CMAKE_CURRENT_LIST_DIR})
set(cuda_sources tile_backward.cu tile_forward.cu block.cu step_forward.cu step_backward.cu
                 step_batch_norm.cu support.cu backend.cpp ../python/cuda_bindings.cpp planner.cpp
                 estimates.cpp tiling.cpp workspace.cpp)
list(TRANSFORM cuda_sources PREPEND ${cuda_dir}/)

include(${cuda_dir}/toolkit.cmake)
set(cuda_wanted "$ENV{FUSED_GRU_CUDA}")
if(NOT cuda_wanted MATCHES "^[01]?$")
  message(FATAL_ERROR "FUSED_GRU_CUDA must be 0, 1 or unset, not '${cuda_wanted}'")
elseif(cuda_wanted STREQUAL "0")
  message(NOTICE "fused_gru: building the CPU kernels alone: FUSED_GRU_CUDA is 0")
  return()
endif()
if(WIN32)
  set(cuda_problem "the CUDA kernels do not build on Windows")
else()
  find_cuda_toolkit()
endif()
if(cuda_problem AND cuda_wanted STREQUAL "1")
  message(FATAL_ERROR "FUSED_GRU_CUDA is 1, but ${cuda_problem}")
elseif(cuda_problem)
  message(NOTICE "fused_gru: building the CPU kernels alone: ${cuda_problem}")
  return()
endif()
message(NOTICE "fused_gru: building the CUDA kernels for ${cuda_description}")

set(CMAKE_CUDA_COMPILER ${cuda_compiler})
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

add_library(cuda_runtime OBJECT ${cuda_dir}/device/runtime.cu)
target_include_directories(cuda_runtime PUBLIC ${PROJECT_SOURCE_DIR}/csrc ${cuda_dir}
                                               ${cuda_dir}/device)
target_compile_options(cuda_runtime PUBLIC "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
# Keeps this copy of the runtime and torch's from resolving to one another.
target_link_options(cuda_runtime INTERFACE LINKER:--exclude-libs,ALL)

add_extension(_cuda ${cuda_sources} ${cuda_dir}/../python/cuda_module.cpp)
target_link_libraries(_cuda PRIVATE core cuda_runtime)
install(TARGETS _cuda DESTINATION fused_gru)
