# Checks of the C library, from C. This is also a project of its own, which takes an installed one.
cmake_minimum_required(VERSION 3.24)
project(fused_gru_checks LANGUAGES C)
if(NOT TARGET fused_gru::fused_gru)
  find_package(fused_gru REQUIRED)
endif()

add_library(c_checks_objects OBJECT checks.c)
set_target_properties(c_checks_objects PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_compile_options(c_checks_objects PRIVATE -Wall -Wextra -pedantic)
target_include_directories(c_checks_objects PRIVATE
                           $<TARGET_PROPERTY:fused_gru::fused_gru,INTERFACE_INCLUDE_DIRECTORIES>)

add_executable(c_checks $<TARGET_OBJECTS:c_checks_objects>)
target_link_libraries(c_checks PRIVATE fused_gru::fused_gru $<$<NOT:$<PLATFORM_ID:Windows>>:m>)
