# The library of fused_gru.h.
add_library(c_interface OBJECT host.cpp interface.cpp model.cpp)
target_include_directories(c_interface PUBLIC ../include)
target_compile_definitions(c_interface PRIVATE FUSED_GRU_BUILDING)
target_link_libraries(c_interface PRIVATE core)

# A shared library that exports nothing but fused_gru_*. In a static one, the program's own code
# could be linked to a copy of a C++ library function that needs a newer processor.
function(add_shipped_library name)
  add_library(${name} SHARED ${ARGN})
  add_library(fused_gru::${name} ALIAS ${name})
  target_link_libraries(${name} PRIVATE cpu)
  if(NOT FUSED_GRU_PYTHON)  # a wheel cannot hold the link that a version needs
    set_target_properties(${name} PROPERTIES SOVERSION 0)
  endif()
  if(WIN32)  # the names that MSVC looks for
    set_target_properties(${name} PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
  elseif(NOT APPLE)
    # Binding at load time keeps the dynamic linker out of a stream's first call.
    target_link_options(${name} PRIVATE LINKER:-z,now
                        LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map)
  endif()
endfunction()

add_shipped_library(fused_gru $<TARGET_OBJECTS:c_interface>)
target_include_directories(fused_gru INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
                                               $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

install(TARGETS fused_gru EXPORT fused_gru)
install(FILES ../include/fused_gru.h TYPE INCLUDE)
install(EXPORT fused_gru NAMESPACE fused_gru:: FILE fused_gruConfig.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/fused_gru)
