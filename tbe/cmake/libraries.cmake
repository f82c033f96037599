# libebbkv, shared and static, from the objects of ebbkv_core. Both show only the public calls.

set(public_headers $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/tbe/include>
                   $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

add_library(ebbkv SHARED $<TARGET_OBJECTS:ebbkv_core>)
add_dependencies(ebbkv ebbkv_core)
target_include_directories(ebbkv INTERFACE ${public_headers})
target_link_libraries(ebbkv PRIVATE ebbkv_dependencies)
# It registers fork handlers, so dlclose must not unmap it.
target_link_options(ebbkv PRIVATE LINKER:-z,nodelete)
export_public_calls(ebbkv)
set_library_version(ebbkv)

# One relocatable object with its internal names made local, so that they cannot clash with a user's.
set(merged ${CMAKE_CURRENT_BINARY_DIR}/ebbkv.o)
add_custom_command(
  OUTPUT ${merged}
  COMMAND ${CMAKE_C_COMPILER} -r -nostdlib -Wl,--whole-archive $<TARGET_FILE:ebbkv_core> -o ${merged}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=ebb_* ${merged}
  DEPENDS ebbkv_core
  VERBATIM)
add_library(ebbkv_static STATIC ${merged})
target_include_directories(ebbkv_static INTERFACE ${public_headers})
target_link_libraries(ebbkv_static INTERFACE ${ROCKSDB_LIBRARY} ${YAML_LIBRARY}
                                             ${optional_libraries} pthread m ${CMAKE_DL_LIBS})
set_target_properties(ebbkv_static PROPERTIES OUTPUT_NAME ebbkv LINKER_LANGUAGE C)
