# Asks the compiler, which may be one for another processor than this machine's.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FUSED_GRU_X86_64)
check_cxx_symbol_exists(__aarch64__ "" FUSED_GRU_ARM64)

# The kernels for one instruction set, in a namespace of that name, as the target cpu_<name>.
function(add_instruction_set name)
  set(sources backend.cpp backward.cpp forward.cpp lone_step.cpp single_step.cpp stream.cpp
              gemm/bfloat16.cpp gemm/in_place.cpp gemm/int8.cpp gemm/narrow_weights.cpp
              gemm/native.cpp gemm/prepacked.cpp gemm/sparse_int8.cpp simd/rows.cpp)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/)
  add_library(cpu_${name} OBJECT ${sources})
  target_link_libraries(cpu_${name} PRIVATE core)
  target_compile_definitions(cpu_${name} PRIVATE FUSED_GRU_ISA=${name} FUSED_GRU_ISA_ID="${name}")
  target_compile_options(cpu_${name} PRIVATE
                         -falign-loops=32 -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})

  # A product's tile fills the registers. If the compiler reorders it before assigning them, it
  # spills and runs at half its speed.
  list(FILTER sources INCLUDE REGEX "/gemm/[^/]*$")
  if(FUSED_GRU_ARM64 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # Renaming lets the later pass start loads early, which cores that run in order need.
    set_property(SOURCE ${sources} PROPERTY COMPILE_OPTIONS -fno-schedule-insns -frename-registers)
  elseif(FUSED_GRU_X86_64 AND CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    set_property(SOURCE ${sources} PROPERTY COMPILE_OPTIONS -mllvm -enable-misched=false)
  endif()
endfunction()

add_library(cpu_planner OBJECT planner.cpp)
target_link_libraries(cpu_planner PRIVATE core)

add_instruction_set(baseline)
set(objects $<TARGET_OBJECTS:cpu_baseline>)
add_library(cpu_choice OBJECT ../core/instruction_sets.cpp)
target_link_libraries(cpu_choice PRIVATE core)
if(FUSED_GRU_X86_64 AND FUSED_GRU_AVX)
  target_compile_definitions(cpu_choice PRIVATE FUSED_GRU_HAS_AVX)
  add_instruction_set(avx2 -mavx2 -mf16c -mfma -mprfchw)
  # The bfloat16 instructions come only from the intrinsics of gemm/bfloat16.cpp, behind a check at
  # run time.
  add_instruction_set(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512bf16 -mfma -mprfchw)
  list(APPEND objects $<TARGET_OBJECTS:cpu_avx2> $<TARGET_OBJECTS:cpu_avx512>)
endif()

# The core with all CPU kernels, for a host to link. A host defines the functions of core/host.h.
#
# The order matters. Each instruction set has copies of inline functions from outside its namespace,
# such as std::vector's, and a linker keeps the first one that it meets. So the oldest instruction
# set that uses such a function must come first. tests/test_build.py checks the result.
add_library(cpu INTERFACE)
target_link_libraries(cpu INTERFACE core $<TARGET_OBJECTS:core> $<TARGET_OBJECTS:cpu_choice>
                                    $<TARGET_OBJECTS:cpu_planner> ${objects})
