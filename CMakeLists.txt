cmake_minimum_required(VERSION 3.24)
project(fused_gru LANGUAGES CXX)

option(FUSED_GRU_PYTHON "Build the extension modules; OFF builds and installs the C library" ON)
option(FUSED_GRU_WERROR "Treat compiler warnings as errors" OFF)
option(FUSED_GRU_TESTS "Also build what only the tests run" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSED_GRU_WERROR})
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

include(GNUInstallDirs)

add_subdirectory(csrc/core)
add_subdirectory(csrc/cpu)
add_subdirectory(csrc/c)
add_subdirectory(csrc/torch)

if(FUSED_GRU_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                  OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(pybind11 CONFIG REQUIRED)
  add_subdirectory(csrc/python)
  include(csrc/cuda/backend.cmake)
endif()

if(FUSED_GRU_TESTS)
  add_subdirectory(tests/native)
endif()
