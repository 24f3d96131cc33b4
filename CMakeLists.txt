cmake_minimum_required(VERSION 3.24)
project(fused_gru LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "fused_gru's kernels use vector extensions that MSVC lacks. Install a wheel, "
          "which `make wheels` builds on Linux. Or install Clang and Ninja, and build with CXX=clang++ "
          "and CMAKE_GENERATOR=Ninja in the environment.")
endif()

option(FUSED_GRU_PYTHON "Build the extension modules; OFF builds and installs the C library" ON)
option(FUSED_GRU_AVX "On x86-64, also build the AVX2 and AVX-512 kernels" ON)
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

if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN)
endif()

if(FUSED_GRU_PYTHON)
  # The C library goes inside the package.
  foreach(kind BIN INCLUDE LIB)
    string(TOLOWER ${kind} folder)
    set(CMAKE_INSTALL_${kind}DIR fused_gru/c/${folder})
  endforeach()
endif()
include(GNUInstallDirs)

add_subdirectory(csrc/core)
add_subdirectory(csrc/cpu)
add_subdirectory(csrc/c)
add_subdirectory(csrc/torch)

if(FUSED_GRU_PYTHON)
  # A cross build has no interpreter, and is given Python_INCLUDE_DIR and pybind11_ROOT.
  if(CMAKE_CROSSCOMPILING)
    find_package(Python REQUIRED COMPONENTS Development.Module)
  else()
    find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
    execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                    OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  endif()
  set(PYBIND11_NOPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  add_subdirectory(csrc/python)
  include(csrc/cuda/backend.cmake)
endif()

if(FUSED_GRU_TESTS)
  add_subdirectory(tests/native)
endif()
