# The CUDA backend's own sources on the host executor, whose fibers are written for x86-64.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  add_extension(_cuda_simulated ${cuda_sources} executor.cpp runtime.cpp simulated_module.cpp)
  target_link_libraries(_cuda_simulated PRIVATE core)
  target_include_directories(_cuda_simulated PRIVATE . ${cuda_dir})
  target_compile_options(_cuda_simulated PRIVATE -O1 -mf16c -fopenmp-simd -fno-strict-aliasing
                                                 -Wno-unknown-pragmas
                         $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
  option(FUSED_GRU_SANITIZE_EXECUTOR "Build the executor with AddressSanitizer" OFF)
  if(FUSED_GRU_SANITIZE_EXECUTOR)
    # Without the checks of the stack, it need not be told of each switch between fibers.
    set(sanitize -fsanitize=address,alignment -fno-sanitize-recover=all --param=asan-stack=0)
    target_compile_options(_cuda_simulated PRIVATE ${sanitize})
    target_link_options(_cuda_simulated PRIVATE ${sanitize})
  endif()
endif()

if(TARGET _cuda)
  add_extension(_cuda_probe probe/probe.cu probe/module.cpp)
  target_link_libraries(_cuda_probe PRIVATE core cuda_runtime)
  set_target_properties(_cuda_probe PROPERTIES EXCLUDE_FROM_ALL ON)  # only a GPU can run it
endif()
