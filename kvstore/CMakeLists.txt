file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
target_sources(ebbkv_core PRIVATE ${sources})
