# The module `name`, and its kernels as `name`_kernels for programs that have no Python.
function(add_cpu_backend name)
  set(sources backend.cpp backward.cpp forward.cpp matrix.cpp planner.cpp rows.cpp streaming.cpp
              unpacked.cpp)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  add_library(${name}_kernels OBJECT ${sources})
  target_include_directories(${name}_kernels PUBLIC ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_options(${name}_kernels PUBLIC
                         -falign-loops=32 -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})
  add_backend(${name} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/module.cpp)
  target_link_libraries(${name} PRIVATE ${name}_kernels)
endfunction()

add_cpu_backend(_cpu_baseline)
install(TARGETS _cpu_baseline DESTINATION fused_gru)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_backend(_cpu_avx2 -mavx2 -mf16c -mfma -mprfchw)
  # The bfloat16 instructions come only from the intrinsics of pairs.h, behind a check at run time.
  add_cpu_backend(_cpu_avx512
                  -mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512bf16 -mfma -mprfchw)
  install(TARGETS _cpu_avx2 _cpu_avx512 DESTINATION fused_gru)
endif()
