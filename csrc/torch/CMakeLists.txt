# The library of fused_gru_torch.h. It finds libtorch with dlopen, so building it needs no torch.
if(NOT UNIX)
  return()
endif()

add_shipped_library(fused_gru_torch abi.cpp dispatcher.cpp operators.cpp)
target_include_directories(fused_gru_torch PUBLIC
                           $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fused_gru_torch PRIVATE ${CMAKE_DL_LIBS})
if(NOT APPLE)
  # torch keeps pointers to the operators' code, so dlclose must not unload it.
  target_link_options(fused_gru_torch PRIVATE LINKER:-z,nodelete)
endif()

if(NOT FUSED_GRU_PYTHON)
  install(TARGETS fused_gru_torch EXPORT fused_gru)
  install(FILES ../include/fused_gru_torch.h TYPE INCLUDE)
endif()
