/* What all ranks must take or refuse alike. */
#include "tests/support/mpi/world.h"

#include "kvstore/base/clock.h"
#include "tests/eviction/policy_text.h"
#include "tests/support/process.h"

#include <signal.h>
#include <string.h>
#include <sys/resource.h>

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

static void min_rows_is_summed_over_the_ranks(void **state)
{
    (void)state;
    ebb_store *store =
        open_together(TABLE "routing: caller\neviction: {action: drop, min_rows: 1200, "
                            "triggers: {MEM_UTIL: {above: 1GiB, target: 0B}}}");
    for (uint64_t pass = 1; pass <= 2; pass++) {
        train_range(store, "t", 0, pass * (is_odd_one() ? 900 : 10));
        assert_ok(ebb_evict(store));
        uint64_t rows = sum_over_ranks(stats_of_table(store, "t").rows_in_memory);
        uint64_t expected = pass == 1 ? 900 + 10 * (uint64_t)(ranks - 1) : 1200;
        assert_in_range(rows, expected, expected + (uint64_t)ranks - 1);
    }
    assert_ok(ebb_close(store, true));
}

static void one_rank_s_wrong_time_expires_nothing_anywhere(void **state)
{
    (void)state;
    for (int wrong_at = 4; wrong_at <= 6; wrong_at++) {
        logs_capture();
        ebb_store *store = open_together(TABLE "eviction: {check_interval: 2, expire: {ttl: 1h}, "
                                               "triggers: {ITERATION: {every: 2}}}");
        train_range(store, "t", 0, 300);
        for (int step = 1; step <= 12; step++)
            step_at(store, step == wrong_at && is_odd_one() ? 2e9 : 1e9 + step);
        assert_true(stats_of(store).clock == 1e9 + 12);
        assert_int_equal(sum_over_ranks(contents_of(store, "t").rows), 300);
        assert_int_equal(logs_count(EBB_LOG_WARNING, "jump is ignored"), is_odd_one());

        /* Two steps of one rank do move them all. */
        for (int step = 1; step <= 6; step++) step_at(store, is_odd_one() ? 2e9 : 1e9 + 12);
        assert_int_equal(sum_over_ranks(contents_of(store, "t").rows), 0);
        assert_ok(ebb_close(store, true));
    }
}

static void last_times_wait_for_the_ranks_clock(void **state)
{
    (void)state;
    ebb_store *store = open_together(TABLE "routing: caller\neviction: {expire: {ttl: 7d}}");
    uint64_t ids[] = {1, 2};
    ebb_rows rows = {sizeof rows, (float[8]){0}, .last_times = (double[]){1e9 - 3e6, 1e9 - rank}};
    assert_refused(ebb_write(store, "t", ids, 2, &rows), EBB_INVALID_ARGUMENT, "Call step once");
    assert_int_equal(count_found(store, "t", 1, 2), 0);
    step_at(store, 1e9);
    assert_ok(ebb_write(store, "t", ids, 2, &rows));
    step_at(store, 1e9);
    assert_ok(ebb_evict(store));
    assert_true(!count_found(store, "t", 1, 1) && count_found(store, "t", 2, 1));
    assert_ok(ebb_close(store, true));
}

static void closing_during_a_check_leaves_the_communicator_usable(void **state)
{
    (void)state;
    for (int job = 0; job < 2; job++) {
        ebb_store *store = open_together(TABLE);
        if (is_odd_one()) sleep_seconds(0.02);
        step_at(store, 0);
        close_store(store);
    }
}

static void limit_files(rlim_t bytes)
{
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = MIN(bytes, limit.rlim_max);
    if (is_odd_one()) assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

static void one_rank_s_full_disk_is_an_error_on_all_and_all_go_on(void **state)
{
    (void)state;
    enum { BATCH = 300, STEPS = 24 };
    (void)signal(SIGXFSZ, SIG_IGN);
    for (int by_caller = 0; by_caller < 2; by_caller++) {
        /* The small budget makes the write buffers small, so that they soon fill. */
        ebb_store *store = open_together(
            "{threads: 1, routing: %s, tables: [{name: t, dim: 64}], eviction: {check_interval: 3, "
            "triggers: {ID_COUNT: {above: 100}, MEM_UTIL: {above: 4MiB}}}}",
            by_caller ? "caller" : "auto");
        int failures = 0;
        limit_files(40000);
        for (uint64_t step = 0; step < STEPS; step++) {
            train_range(store, "t", (step * (uint64_t)ranks + (uint64_t)rank) * BATCH, BATCH);
            ebb_status result = ebb_step(store, NULL, NULL);
            assert_true(same_on_all_ranks(result));
            if (result == EBB_OK) continue;
            assert_refused(result, EBB_IO_ERROR, "File too large");
            if (++failures == 2) limit_files(RLIM_INFINITY);
            assert_true(same_on_all_ranks(ebb_step(store, NULL, NULL)));
        }
        assert_in_range(failures, 2, 3);
        assert_ok(ebb_evict(store));
        assert_int_equal(sum_over_ranks(contents_of(store, "t").rows), STEPS * BATCH * ranks);
        assert_ok(ebb_close(store, true));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ALL_RANKS(a_policy_takes_effect_at_one_step),
        ON_ALL_RANKS(a_policy_that_differs_or_is_invalid_changes_nothing),
        ON_ALL_RANKS(ranks_must_be_at_one_step_to_decide_together_again),
        ON_ALL_RANKS(min_rows_is_summed_over_the_ranks),
        ON_ALL_RANKS(one_rank_s_wrong_time_expires_nothing_anywhere),
        ON_ALL_RANKS(last_times_wait_for_the_ranks_clock),
        ON_ALL_RANKS(closing_during_a_check_leaves_the_communicator_usable),
        ON_ALL_RANKS(one_rank_s_full_disk_is_an_error_on_all_and_all_go_on),
    };
    return run_in_world(tests);
}
