if(MPI_C_FOUND)
  set(mpi_exports ${CMAKE_CURRENT_LIST_DIR}/mpi.map)
  add_library(ebbkv_mpi SHARED ${CMAKE_CURRENT_LIST_DIR}/mpi.c)
  target_link_libraries(ebbkv_mpi PUBLIC MPI::MPI_C)
  target_link_options(ebbkv_mpi PRIVATE LINKER:--version-script=${mpi_exports})
  set_target_properties(ebbkv_mpi PROPERTIES LINK_DEPENDS ${mpi_exports}
                        VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
endif()
