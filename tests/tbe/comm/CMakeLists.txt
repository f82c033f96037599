add_mpi_test(test_mpi_comm 1 2 3)
add_c_test(test_lost_ranks)
add_mpi_test(test_rank_errors 3)
