add_c_test(test_row_set)
