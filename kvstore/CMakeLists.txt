file(GLOB sources CONFIGURE_DEPENDS *.c base/*.c)
target_sources(ebbkv_core PRIVATE ${sources})
