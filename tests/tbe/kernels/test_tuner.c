/* The choice of a prefetch scheme, from made-up times. */
#include "kvstore/base/prefetch_tuner.h"
#include "tests/support/testing.h"

/* The first part of a list is the slowest, whichever scheme has it, and one trial is preempted. */
static void score_one_choice(prefetch_tuner *tuner, prefetch_scheme fastest)
{
    double preempted[PREFETCH_SCHEMES] = {1, 1, 1, 1};
    preempted[fastest] = 1000;
    tuner_score(tuner, preempted);
    for (uint32_t trial = 0; trial < TRIALS_PER_CHOICE; trial++) {
        double seconds[PREFETCH_SCHEMES] = {1, 1, 1, 1};
        seconds[tuner->trials % PREFETCH_SCHEMES] = 2;
        seconds[fastest] *= 0.95;
        tuner_score(tuner, seconds);
    }
}

static void the_fastest_scheme_wins_and_a_change_is_followed(void **state)
{
    (void)state;
    prefetch_tuner tuner = {.best = 1};
    for (prefetch_scheme fastest = 0; fastest < PREFETCH_SCHEMES; fastest++) {
        score_one_choice(&tuner, fastest);
        if (fastest > 0) score_one_choice(&tuner, fastest);
        assert_int_equal(tuner_best(&tuner), fastest);
    }
}

typedef struct visits {
    size_t next;
    unsigned schemes; /* a bit for each */
} visits;

static void visit(void *context, size_t first, size_t count, prefetch_scheme scheme)
{
    visits *seen = context;
    assert_true(first == seen->next && count > 0);
    seen->next += count;
    seen->schemes |= 1U << scheme;
}

static void only_some_long_lists_are_trials_and_all_are_covered(void **state)
{
    (void)state;
    prefetch_tuner tuner = {0};
    int trials = 0;
    for (size_t list = 0; list < 10 * LISTS_PER_TRIAL; list++) {
        visits few = {0}, many = {0};
        tuner_run(&tuner, list, LEAST_TRIAL_ROWS - 1, visit, &few);
        tuner_run(&tuner, list + 5, LEAST_TRIAL_ROWS, visit, &many);
        assert_true(few.next == list && many.next == list + 5);
        assert_true(__builtin_popcount(few.schemes) <= 1);
        trials += __builtin_popcount(many.schemes) == PREFETCH_SCHEMES;
    }
    assert_int_equal(trials, TRIALS_PER_CHOICE + 9);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fastest_scheme_wins_and_a_change_is_followed),
        cmocka_unit_test(only_some_long_lists_are_trials_and_all_are_covered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
