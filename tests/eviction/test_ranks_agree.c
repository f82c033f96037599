/* What all ranks must take or refuse alike. */
#include "tests/support/mpi/world.h"

#include "tests/eviction/policy_text.h"

#include <string.h>

#define TABLE "threads: 1\ntables: [{name: t, dim: 4}]\n"
#define COUNTED "eviction: {check_interval: 4, spread: 2, triggers: {ID_COUNT: {above: %d}}}\n"

static bool is_odd_one(void)
{
    return rank == ranks - 1;
}

static uint64_t settings_digest(ebb_store *store)
{
    char *json;
    assert_ok(ebb_describe(store, &json));
    uint64_t digest = hash_of_string(0, json);
    ebb_free(json);
    return digest;
}

static void a_policy_takes_effect_at_one_step(void **state)
{
    (void)state;
    for (int called_at = 1; called_at <= 9; called_at++) {
        ebb_store *store = open_together(TABLE "eviction: {check_interval: 5, check_lag: 2}");
        train_range(store, "t", 0, 3000);
        int first_round = (called_at / 4 + 1) * 4 + 2;
        for (int step = 1; step <= 20; step++) {
            assert_int_equal(step_at(store, 0), step == first_round);
            if (step == called_at)
                assert_ok(set_policy(store, COUNTED "memory: {limit: %dTiB}\ndisk: {limit: %dGiB}",
                                     1000, rank + 1, rank + 1));
        }
        assert_in_range(sum_over_ranks(stats_of_table(store, "t").rows_in_memory), 797, 803);
        assert_ok(ebb_close(store, true));
    }
}

static void a_policy_that_differs_or_is_invalid_changes_nothing(void **state)
{
    (void)state;
    ebb_store *store = open_together(TABLE);
    uint64_t before = settings_digest(store);
    assert_refused(set_policy(store, COUNTED, is_odd_one() ? 999 : 1000), EBB_RANK_MISMATCH,
                   "different `eviction` settings");
    assert_refused(set_policy(store, COUNTED "tables: [{name: t, eviction: {min_rows: %d}}]", 1000,
                              is_odd_one()),
                   EBB_RANK_MISMATCH, "different `eviction` settings");
    assert_refused(set_policy(store, COUNTED "seed: %d", 1000, is_odd_one()), EBB_BAD_CONFIG,
                   "\"seed\": 1");
    assert_refused(set_policy(store, COUNTED, is_odd_one() ? -1 : 1000), EBB_BAD_CONFIG,
                   "could not be read");
    assert_int_equal(settings_digest(store), before);
    train_range(store, "t", 0, 3000);
    for (int step = 0; step < 10; step++) assert_false(step_at(store, 0));
    assert_ok(ebb_close(store, true));
}

static void ranks_must_be_at_one_step_to_decide_together_again(void **state)
{
    (void)state;
    ebb_store *store = open_together(TABLE "routing: caller\neviction: {sync: local}");
    if (is_odd_one()) step_at(store, 0);
    assert_refused(set_policy(store, "eviction: {sync: all_reduce}"), EBB_RANK_MISMATCH,
                   "needs the ranks at one step");
    if (!is_odd_one()) step_at(store, 0);
    assert_ok(set_policy(store, "eviction: {sync: all_reduce}"));
    assert_ok(set_policy(store, COUNTED, 1000));
    if (is_odd_one()) train_range(store, "t", 0, 1001);
    for (int step = 2; step <= 6; step++) assert_int_equal(step_at(store, 0), step == 5);
    assert_ok(ebb_close(store, true));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ALL_RANKS(a_policy_takes_effect_at_one_step),
        ON_ALL_RANKS(a_policy_that_differs_or_is_invalid_changes_nothing),
        ON_ALL_RANKS(ranks_must_be_at_one_step_to_decide_together_again),
    };
    return run_in_world(tests);
}
