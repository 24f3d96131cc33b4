# The library of fused_gru.h.
add_library(c_interface OBJECT host.cpp interface.cpp model.cpp)
target_include_directories(c_interface PUBLIC ../include)
target_link_libraries(c_interface PRIVATE core)

# A shared library that exports nothing but fused_gru_*. In a static one, the program's own code
# could be linked to a copy of a C++ library function that needs a newer processor.
function(add_shipped_library name)
  add_library(${name} SHARED ${ARGN})
  add_library(fused_gru::${name} ALIAS ${name})
  target_link_libraries(${name} PRIVATE cpu)
  set_target_properties(${name} PROPERTIES SOVERSION 0)
  if(NOT APPLE AND NOT WIN32)
    # Binding at load time keeps the dynamic linker out of a stream's first call.
    target_link_options(${name} PRIVATE LINKER:-z,now
                        LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  endif()
  if(NOT FUSED_GRU_PYTHON)
    install(TARGETS ${name} EXPORT fused_gru)
  endif()
endfunction()

add_shipped_library(fused_gru $<TARGET_OBJECTS:c_interface>)
target_include_directories(fused_gru INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

if(NOT FUSED_GRU_PYTHON)
  install(FILES ../include/fused_gru.h TYPE INCLUDE)
  install(EXPORT fused_gru NAMESPACE fused_gru:: FILE fused_gruConfig.cmake
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/fused_gru)
endif()
