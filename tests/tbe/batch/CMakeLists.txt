add_mpi_test(test_routing 2 3 SOURCES $<TARGET_OBJECTS:scenario>)
add_mpi_test(test_shards 3 5 7)

mark_slow(3 test_routing_on_3)
