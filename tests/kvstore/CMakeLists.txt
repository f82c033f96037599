add_c_test(test_hash)
add_c_test(test_row_set)
add_c_test(test_base)
add_c_test(test_level0)
