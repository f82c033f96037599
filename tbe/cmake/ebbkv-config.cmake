# find_package(ebbkv) gives the targets ebbkv::ebbkv and ebbkv::ebbkv_static.
# find_package(ebbkv COMPONENTS mpi) also makes ebbkv::ebbkv_mpi ready for use.

include(${CMAKE_CURRENT_LIST_DIR}/ebbkv-targets.cmake)

foreach(ebbkv_component ${ebbkv_FIND_COMPONENTS})
  if(ebbkv_component STREQUAL "mpi" AND TARGET ebbkv::ebbkv_mpi)
    # FindMPI serves only the languages that the project has enabled.
    if(CMAKE_C_COMPILER_LOADED)
      set(ebbkv_language C)
    else()
      set(ebbkv_language CXX)
    endif()
    find_package(MPI QUIET COMPONENTS ${ebbkv_language})
    set(ebbkv_mpi_FOUND ${MPI_${ebbkv_language}_FOUND})
    get_target_property(ebbkv_links ebbkv::ebbkv_mpi INTERFACE_LINK_LIBRARIES)
    list(TRANSFORM ebbkv_links REPLACE "^MPI::MPI_C$" MPI::MPI_${ebbkv_language})
    set_property(TARGET ebbkv::ebbkv_mpi PROPERTY INTERFACE_LINK_LIBRARIES ${ebbkv_links})
  endif()
  if(ebbkv_FIND_REQUIRED_${ebbkv_component} AND NOT ebbkv_${ebbkv_component}_FOUND)
    set(ebbkv_FOUND FALSE)
    string(CONCAT ebbkv_NOT_FOUND_MESSAGE
           "ebbkv's component ${ebbkv_component} is not available. The only component is mpi, "
           "which needs MPI both here and in ebbkv's build.")
  endif()
endforeach()
