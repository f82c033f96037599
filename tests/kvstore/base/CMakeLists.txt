add_c_test(test_base)
add_c_test(test_read_ring)
