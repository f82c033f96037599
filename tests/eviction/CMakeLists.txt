add_c_test(test_memory overfill.c)
add_c_test(test_policies)
add_c_test(test_rounds)
add_c_test(test_decide)
