/* The little of cmocka that the kernels' tests use, for a cross build that has no libcmocka. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

#define fail_msg(...)                                                                              \
    (printf("%s:%d: ", __FILE__, __LINE__), printf(__VA_ARGS__), puts(""), exit(1))
#define assert_true(condition) ((condition) ? (void)0 : fail_msg("%s is false", #condition))
#define assert_int_equal(a, b) assert_true((uintmax_t)(a) == (uintmax_t)(b))

#define cmocka_unit_test(test) ((struct CMUnitTest){#test, test})
#define cmocka_run_group_tests(tests, setup, teardown)                                             \
    run_tests(tests, sizeof(tests) / sizeof *(tests))

static inline int run_tests(const struct CMUnitTest *tests, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        puts(tests[i].name);
        tests[i].run(NULL);
    }
    return 0;
}
