# The core under a host of its own, with neither Python nor torch. It is static, for emulators.
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE cpu -static -pthread)

add_subdirectory(c)

if(NOT FUSED_GRU_PYTHON)
  return()
endif()

# Extension modules that only the tests load. They stay in the build tree.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test_modules)

# AVX-512's vector width and tile shapes, on any machine.
add_instruction_set(wide -DFUSED_GRU_EMULATE_WIDE -O1)
add_extension(_cpu_wide wide_module.cpp)
target_link_libraries(_cpu_wide PRIVATE python_cpu_bindings core cpu_planner cpu_wide)

# The C library's checks on the same kernels, for the sanitizers.
add_executable(c_checks_wide EXCLUDE_FROM_ALL wide_choice.cpp $<TARGET_OBJECTS:c_checks_objects>)
target_link_libraries(c_checks_wide PRIVATE c_interface core cpu_planner cpu_wide)

add_subdirectory(cuda)
