add_c_test(test_base)
