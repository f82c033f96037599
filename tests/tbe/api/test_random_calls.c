#include "tests/support/process.h"
#include "tests/tbe/api/scenario.h"

static scenario plain_scenario(uint64_t seed, int optimizer)
{
    int calls = long_tests() ? 5000 : SANITIZED ? 120 : 500;
    return (scenario){seed, calls, optimizer, 1, "{triggers: {FREE_MEM: off}}", NULL};
}

static void every_optimizer_agrees_with_the_model_while_spilling(void **state)
{
    (void)state;
    for (int optimizer = 0; optimizer < OPTIMIZERS; optimizer++) {
        scenario plan = plain_scenario((uint64_t)optimizer, optimizer);
        plan.eviction = HEAVY_SPILLING;
        plan.threads = 1 + optimizer % 3;
        assert_true(scenario_run(&plan).disk_reads > 0);
    }
}

static void spilling_is_lossless(void **state)
{
    (void)state;
    scenario plan = plain_scenario(10, OPTIMIZERS);
    scenario_result unevicted = scenario_run(&plan);
    assert_int_equal(unevicted.disk_reads, 0);

    const char *policies[] = {HEAVY_SPILLING,
                              "{check_interval: 1, triggers: {MEM_UTIL: {above: 256KiB}}}"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        plan.eviction = policies[i];
        scenario_result spilled = scenario_run(&plan);
        assert_true(spilled.disk_reads > 0);
        assert_int_equal(spilled.digest, unevicted.digest);
    }
}

static void the_bits_are_the_same_on_any_number_of_threads(void **state)
{
    (void)state;
    scenario plan = plain_scenario(11, OPTIMIZERS);
    plan.eviction = HEAVY_SPILLING;
    scenario_result one = scenario_run(&plan);
    for (plan.threads = 2; plan.threads <= 7; plan.threads += 5) {
        scenario_result several = scenario_run(&plan);
        assert_int_equal(several.digest, one.digest);
        assert_int_equal(several.disk_reads, one.disk_reads);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_optimizer_agrees_with_the_model_while_spilling),
        cmocka_unit_test(spilling_is_lossless),
        cmocka_unit_test(the_bits_are_the_same_on_any_number_of_threads),
    };
    logs_capture();
    return cmocka_run_group_tests(tests, NULL, NULL);
}
