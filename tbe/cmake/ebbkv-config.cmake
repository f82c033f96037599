# find_package(ebbkv) gives the targets ebbkv::ebbkv and ebbkv::ebbkv_static.
# find_package(ebbkv COMPONENTS mpi) also makes ebbkv::ebbkv_mpi ready for use.

include(${CMAKE_CURRENT_LIST_DIR}/ebbkv-targets.cmake)

foreach(ebbkv_component ${ebbkv_FIND_COMPONENTS})
  if(ebbkv_component STREQUAL "mpi" AND TARGET ebbkv::ebbkv_mpi)
    find_package(MPI QUIET COMPONENTS C)
    set(ebbkv_mpi_FOUND ${MPI_C_FOUND})
  endif()
  if(ebbkv_FIND_REQUIRED_${ebbkv_component} AND NOT ebbkv_${ebbkv_component}_FOUND)
    set(ebbkv_FOUND FALSE)
    set(ebbkv_NOT_FOUND_MESSAGE "ebbkv's component ${ebbkv_component} is not available. The only "
                                "component is mpi, which needs MPI both here and in ebbkv's build.")
  endif()
endforeach()
