/* An argument names the variant that this CPU must get. */
#include "tests/tbe/kernels/fixture.h"

static const char *expected_best;

static void every_variant_listed_runs(void **state)
{
    (void)state;
    const float values[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17};
    const char *last = "";
    for (size_t i = 0; cpu_kernels_at(i); i++) {
        assert_true(cpu_kernels_at(i)->dot(values, values, 17) == 1785);
        last = cpu_kernels_at(i)->name;
    }
    assert_true(strcmp(last, "portable") == 0);
    if (expected_best) assert_true(strcmp(cpu_kernels_at(0)->name, expected_best) == 0);
}

static const cpu_kernels *chosen_by(const char *name)
{
    setenv("EBBKV_KERNELS", name, 1);
    return cpu_kernels_choose();
}

static void the_environment_can_name_a_variant(void **state)
{
    (void)state;
    unsetenv("EBBKV_KERNELS");
    assert_true(cpu_kernels_choose() == cpu_kernels_at(0));
    assert_true(chosen_by("") == cpu_kernels_at(0));
    for (size_t i = 0; cpu_kernels_at(i); i++)
        assert_true(chosen_by(cpu_kernels_at(i)->name) == cpu_kernels_at(i));
    assert_true(strcmp(chosen_by("Portable")->name, "portable") == 0);
    assert_true(chosen_by("avx1024") == NULL);
}

int main(int argc, char **argv)
{
    expected_best = argc > 1 ? argv[1] : NULL;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_variant_listed_runs),
        cmocka_unit_test(the_environment_can_name_a_variant),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
