# What the wheel carries beside the Python files. pyproject.toml names this target and component.

# A wheel cannot hold symbolic links, so the library has its plain name.
set_property(TARGET ebbkv PROPERTY VERSION)
set_property(TARGET ebbkv PROPERTY SOVERSION)

set(carried ebbkv ebbkv_cli)
if(TARGET ebbkv_cuda)
  list(APPEND carried ebbkv_cuda)
endif()
# Until auditwheel has copied them in, RocksDB and libyaml stay where the build found them.
set_target_properties(${carried} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
add_custom_target(python_wheel DEPENDS ${carried})
install(TARGETS ${carried} LIBRARY DESTINATION ebbkv COMPONENT python
                           RUNTIME DESTINATION ebbkv COMPONENT python)
