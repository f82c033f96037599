add_c_test(test_level0)
add_c_test(test_staging)
