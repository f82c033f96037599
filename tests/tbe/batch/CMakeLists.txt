add_mpi_test(test_routing 2 3 SOURCES ${mpi_world} ../api/scenario.c ../api/reference.c)
add_mpi_test(test_shards 3 5 7 SOURCES ${mpi_world})
