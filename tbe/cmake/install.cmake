# Installs the libraries, the header and the commands, with CMake and pkg-config files. The prefix
# can be moved afterwards.

include(CMakePackageConfigHelpers)

set(libraries ebbkv ebbkv_static)
set(pc_files ebbkv.pc)
if(TARGET ebbkv_mpi)
  list(APPEND libraries ebbkv_mpi)
  list(APPEND pc_files ebbkv-mpi.pc)
  target_link_libraries(ebbkv_mpi INTERFACE $<INSTALL_INTERFACE:ebbkv::ebbkv>)
endif()
install(TARGETS ${libraries} EXPORT ebbkv)
install(FILES ${PROJECT_SOURCE_DIR}/tbe/include/ebbkv.h TYPE INCLUDE)

# Everything that is installed, and so no test.
add_custom_target(products DEPENDS ebbkv_static)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
foreach(target ebbkv ebbkv_mpi ebbkv_cuda ebbkv_cli ebbkv-bench)
  if(TARGET ${target})
    add_dependencies(products ${target})
    set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/${bin_to_lib}"
                                               INSTALL_RPATH_USE_LINK_PATH ON)
    if(NOT target IN_LIST libraries)
      install(TARGETS ${target})
    endif()
  endif()
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ebbkv)
install(EXPORT ebbkv NAMESPACE ebbkv:: FILE ebbkv-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(ebbkv-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/ebbkv-config.cmake
              ${PROJECT_BINARY_DIR}/ebbkv-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
                                 ${CMAKE_INSTALL_FULL_INCLUDEDIR})
foreach(pc_file ${pc_files})
  configure_file(${CMAKE_CURRENT_LIST_DIR}/${pc_file}.in ${pc_file} @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${pc_file} DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endforeach()
