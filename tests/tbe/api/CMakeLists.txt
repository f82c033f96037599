add_c_test(test_random_calls scenario.c reference.c)
add_c_test(test_refusals)
add_c_test(test_rows)
add_c_test(test_process)
