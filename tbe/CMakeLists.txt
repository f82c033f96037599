file(GLOB sources CONFIGURE_DEPENDS *.c config/*.c cpu/*.c)
target_sources(ebbkv_core PRIVATE ${sources})
include(cpu/flags.cmake)
include(comm/mpi.cmake)
