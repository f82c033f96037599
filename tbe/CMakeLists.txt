file(GLOB sources CONFIGURE_DEPENDS kernels/*.c config/*.c comm/collective.c comm/first_message.c
                                   comm/route_buffer.c comm/shared_file.c store/*.c batch/*.c
                                    cpu/*.c cuda/host/*.c checkpoint/*.c api/*.c)
target_sources(ebbkv_core PRIVATE ${sources})
include(kernels/flags.cmake)
include(comm/mpi.cmake)
include(cmake/libraries.cmake)
add_subdirectory(cli)
