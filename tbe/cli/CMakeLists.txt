file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(ebbkv_cli ${sources})
target_link_libraries(ebbkv_cli PRIVATE ebbkv_allocator ebbkv_core)
set_target_properties(ebbkv_cli PROPERTIES OUTPUT_NAME ebbkv)
