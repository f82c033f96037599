add_library(scenario OBJECT scenario.c reference.c)

add_c_test(test_random_calls $<TARGET_OBJECTS:scenario>)
add_c_test(test_refusals)
add_c_test(test_lookup)
add_c_test(test_rows)
add_c_test(test_overflow)
add_c_test(test_process)
