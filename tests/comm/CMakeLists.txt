add_mpi_test(test_mpi_comm 1 2 3)
