/* When rounds run, how they are paced, and what they say. */
#include "kvstore/memory/table.h"
#include "tbe/store/store.h"
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <string.h>
#include <unistd.h>

static ebb_store *open_counted(const char *policy, int above, int target)
{
    return open_store("{eviction: {%s, triggers: {FREE_MEM: off, ID_COUNT: {above: %d, target: "
                      "%d}}}, tables: [{name: t, dim: 4}]}",
                      policy, above, target);
}

static uint64_t in_memory(ebb_store *store)
{
    return stats_of_table(store, "t").rows_in_memory;
}

static void finish_round(ebb_store *store)
{
    while (stats_of(store).round_active) step_at(store, 0);
}

static void a_round_starts_check_lag_steps_after_its_check(void **state)
{
    (void)state;
    const char *policies[] = {"check_interval: 10, spread: 4, check_lag: 0",
                              "check_interval: 10, spread: 4",
                              "check_interval: 10, spread: 4, check_lag: 9"};
    const uint64_t starts[] = {10, 11, 19};
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        ebb_store *store = open_counted(policies[i], 1000, 800);
        train_range(store, "t", 0, 1001);
        for (uint64_t step = 1; step <= 50; step++) {
            assert_int_equal(step_at(store, 0), step == starts[i]);
            assert_int_equal(stats_of(store).round_active, step - starts[i] < 3);
        }
        ebb_round_stats round = stats_of_round(store, 0);
        assert_int_equal(round.start_step, starts[i]);
        assert_int_equal(round.end_step, starts[i] + 3);
        assert_int_equal(round.rows, 201);
        assert_int_equal(stats_of(store).checks, 5);
        close_store(store);
    }
}

static void a_table_at_its_threshold_is_left_alone(void **state)
{
    (void)state;
    ebb_store *store = open_counted("check_interval: 1", 1000, 800);
    train_range(store, "t", 0, 1000);
    for (int step = 0; step < 5; step++) assert_false(step_at(store, 0));
    close_store(store);
}

/* The index's own work: buckets that split or merged since the last call. */
static uint64_t take_bucket_moves(const ebb_store *store, uint32_t *buckets)
{
    uint32_t before = *buckets;
    *buckets = store->parts.shard->tables[0].sets[SET_ADMITTED].index.bucket_count;
    return *buckets > before ? *buckets - before : before - *buckets;
}

static void no_step_works_in_proportion_to_the_table(void **state)
{
    (void)state;
    enum { BATCH = 1000, MOST_ROWS = 5000, MOST_SWEPT = 60000 };
    for (int rows = 100 * BATCH; rows <= (SANITIZED ? 100 : 1600) * BATCH; rows *= 16) {
        ebb_store *store = open_counted("action: drop", rows, rows / 5 * 4);
        const table_sweep *sweep = &store->trainer->eviction.sweep.sweeps[0];
        uint32_t buckets = 0;
        for (uint64_t first = 0; stats_of(store).rounds < 3; first += BATCH) {
            train_range(store, "t", first, BATCH);
            assert_in_range(take_bucket_moves(store, &buckets), 0, BATCH);
            uint64_t before = in_memory(store), swept = sweep->swept;
            if (step_at(store, 0)) swept = 0;
            assert_in_range(before - in_memory(store), 0, MOST_ROWS);
            assert_in_range(multiply_high(sweep->swept - swept, before), 0, MOST_SWEPT);
            assert_in_range(take_bucket_moves(store, &buckets), 0, MOST_ROWS);
        }
        close_store(store);
    }
}

static void a_round_s_work_is_divided_evenly(void **state)
{
    (void)state;
    ebb_store *store = open_counted("check_interval: 50, spread: 20", 30000, 20000);
    train_range(store, "t", 0, 40000);
    step_until_a_round_starts(store);
    for (uint64_t left = 39000; left >= 20000; left -= 1000) {
        assert_in_range(in_memory(store), left - 400, left + 400);
        step_at(store, 0);
    }
    close_store(store);
}

static void a_row_used_after_the_round_began_stays(void **state)
{
    (void)state;
    ebb_store *store = open_counted("check_interval: 50, spread: 10, action: drop", 1000, 0);
    train_range(store, "t", 0, 2000);
    step_until_a_round_starts(store);
    train_range(store, "t", 0, 500);
    finish_round(store);
    assert_int_equal(count_found(store, "t", 0, 500), 500);
    assert_int_equal(in_memory(store), 500);
    close_store(store);
}

static void a_round_between_forward_and_backward_spares_the_batch(void **state)
{
    (void)state;
    table_contents contents[2];
    for (int evicts = 0; evicts < 2; evicts++) {
        ebb_store *store = open_counted("action: drop, expire: {min_count: 9}", 1000000, 0);
        if (evicts) train_range(store, "t", 1000, 5000);
        simple_call call = call_of_range(store, "t", 0, 100);
        assert_ok(call_forward(&call, store));
        step_at(store, 0);
        if (evicts) assert_ok(ebb_evict(store));
        assert_ok(ebb_backward(store, &call.gradient, 1, 1));
        contents[evicts] = contents_of(store, "t");
        call_free(&call);
        close_store(store);
    }
    assert_int_equal(contents[1].rows, 100);
    assert_int_equal(contents[1].digest, contents[0].digest);
}

static void a_new_round_takes_over_a_running_one(void **state)
{
    (void)state;
    ebb_store *store = open_counted("check_interval: 10, spread: 40, action: drop", 5000, 3000);
    train_range(store, "t", 0, 6000);
    step_until_a_round_starts(store);
    /* The table is still above its threshold at the next check, but the round owes enough. */
    for (int step = 0; step < 12; step++) assert_false(step_at(store, 0));

    train_range(store, "t", 6000, 2500);
    step_until_a_round_starts(store);
    finish_round(store);
    ebb_round_stats first = stats_of_round(store, 0), second = stats_of_round(store, 1);
    assert_int_equal(first.end_step, 31);
    assert_int_equal(second.start_step, 31);
    assert_int_equal(second.end_step, 70);
    assert_in_range(first.rows, 1300, 1700);
    assert_in_range(in_memory(store), 2940, 3060);
    assert_int_equal(first.rows + second.rows + in_memory(store), 8500);
    assert_int_equal(count_found(store, "t", 6000, 2500), 2500);
    close_store(store);
}

static void evict_first_finishes_a_pending_check_and_its_round(void **state)
{
    (void)state;
    ebb_store *store = open_counted("check_interval: 2, spread: 100", 1000, 800);
    train_range(store, "t", 0, 2000);
    for (int step = 0; step < 2; step++) assert_false(step_at(store, 0));
    assert_ok(ebb_evict(store));
    assert_int_equal(stats_of_round(store, 0).triggers, EBB_TRIGGER_ID_COUNT);
    assert_int_equal(stats_of_round(store, 0).rows, 1200);
    assert_int_equal(stats_of_round(store, 1).triggers, EBB_TRIGGER_MANUAL);
    assert_false(stats_of(store).round_active);
    for (int step = 0; step < 5; step++) assert_false(step_at(store, 0));
    close_store(store);
}

static void tables_that_are_as_old_give_up_equal_shares_down_to_the_target(void **state)
{
    (void)state;
    ebb_store *store = open_store(
        "{eviction: {action: drop, triggers: {FREE_MEM: off, MEM_UTIL: {above: 16MiB, target: "
        "12MiB}}}, tables: [{name: t, dim: 64}, {name: u, dim: 8}]}");
    for (uint64_t first = 0; first < 50000; first += 100) {
        train_range(store, "t", first, 100);
        train_range(store, "u", first, 100);
    }
    step_until_a_round_starts(store);
    finish_round(store);
    assert_int_equal(stats_of_round(store, 0).triggers, EBB_TRIGGER_MEM_UTIL);
    assert_in_range(stats_of(store).store_bytes, 12 * MIB * 98 / 100, 12 * MIB * 102 / 100);
    assert_in_range(stats_of_table(store, "u").rows_in_memory, in_memory(store) * 98 / 100,
                    in_memory(store) * 102 / 100);
    close_store(store);
}

static void the_rows_that_are_dropped_repeat_on_any_number_of_threads(void **state)
{
    (void)state;
    table_contents contents[2];
    for (int run = 0; run < 2; run++) {
        ebb_store *store = open_store(
            "{threads: %d, eviction: {check_interval: 5, order: lfu, half_life: 9 steps, action: "
            "drop, triggers: {ID_COUNT: {above: 20k}}}, tables: [{name: t, dim: 4}]}",
            1 + 3 * run);
        uint64_t seed = 1, *ids = id_range(0, 10000);
        for (int step = 0; step < 30; step++) {
            for (size_t i = 0; i < 10000; i++) ids[i] = random_below(&seed, 100000);
            train_ids(store, "t", ids, 10000);
            step_at(store, step);
        }
        assert_true(stats_of_table(store, "t").dropped > 100000);
        contents[run] = contents_of(store, "t");
        free(ids);
        close_store(store);
    }
    assert_int_equal(contents[1].digest, contents[0].digest);
}

static void each_round_logs_one_line(void **state)
{
    (void)state;
    logs_capture();
    ebb_store *store = open_counted("check_interval: 10, spread: 3", 1000, 800);
    train_range(store, "t", 0, 1824);
    step_until_a_round_starts(store);
    finish_round(store);
    assert_int_equal(logs_count(EBB_LOG_INFO, "round"), 1);
    assert_string_equal(logs_last(EBB_LOG_INFO, "round"),
                        "round 1, steps 11-13: ID_COUNT (table t has 1824 rows in memory, above "
                        "1000); rank 0 freed 64.0 KiB: 1024 rows spilled, 0 dropped, 0 expired");
    close_store(store);
}

static void a_target_out_of_reach_warns_at_doubling_intervals(void **state)
{
    (void)state;
    logs_capture();
    ebb_store *store = open_store(
        "{eviction: {check_interval: 1, triggers: {FREE_MEM: off, MEM_UTIL: {above: 1MiB}}}, "
        "tables: [{name: t, dim: 64, eviction: {action: keep}}]}");
    train_range(store, "t", 0, 5000);
    for (int step = 0; step < 100; step++) assert_true(step_at(store, 0));
    assert_int_equal(logs_count(EBB_LOG_WARNING, "MEM_UTIL cannot reach its target"), 7);
    assert_non_null(strstr(logs_last(EBB_LOG_WARNING, "step 64"), "`action: keep`"));
    assert_non_null(strstr(logs_last(EBB_LOG_INFO, "round 1,"), "MEM_UTIL on rank 0 ("));
    assert_non_null(strstr(logs_last(EBB_LOG_INFO, "round 1,"), "`above` is 1.0 MiB"));
    close_store(store);
}

/* Moves the start of the watch, so that the outcome depends on no real timing. */
static const char *warning_after_waiting(double seconds, double waited, int reads, bool spilling)
{
    ebb_store *store = open_counted("action: spill", 1000000, 0);
    disk_watch *watch = &store->trainer->disk;
    train_range(store, "t", 0, 100);
    assert_ok(ebb_evict(store));
    train_range(store, "t", 0, 100);
    disk_watch_start(watch);
    watch->time -= seconds;
    watch->waited -= waited;
    watch->traffic.ids -= 4 * (uint64_t)reads;
    watch->traffic.from_disk -= (uint64_t)reads;
    watch->traffic.spilled -= spilling ? (uint64_t)reads : 0;
    logs_capture();
    for (int step = 0; step < 3; step++) step_at(store, 0);
    close_store(store);
    assert_in_range(logs_count(EBB_LOG_WARNING, "disk reads dominate the step time"), 0, 1);
    return logs_last(EBB_LOG_WARNING, "disk reads dominate the step time");
}

static void a_warning_says_why_disk_reads_dominate(void **state)
{
    (void)state;
    assert_string_equal(warning_after_waiting(1000, 400, 1000, true), "");
    assert_non_null(
        strstr(warning_after_waiting(1000, 600, 100000, true),
               "100000 ids, or 25.0% of all, came from disk, at 6000 us each. The disk is slow"));
    assert_non_null(strstr(warning_after_waiting(1000, 600, 100000000, true),
                           "at 6 us each. Memory is too small for the rows in use"));
    assert_non_null(strstr(warning_after_waiting(1000, 600, 100000000, false), "still filling"));
}

static void the_disk_s_growth_says_when_it_will_be_full(void **state)
{
    (void)state;
    for (int is_limited = 0; is_limited < 2; is_limited++) {
        logs_capture();
        ebb_store *store = open_store("{disk: {limit: %s}, tables: [{name: t, dim: 4}]}",
                                      is_limited ? "1MiB" : "none");
        assert_true(stats_of(store).disk_seconds_until_full == -1);
        /* As if the files had grown by a tenth of the free space in each of two minutes. */
        disk_watch *watch = &store->trainer->disk;
        watch->time -= 10;
        watch->grown_seconds = 110;
        watch->grown_bytes = (double)stats_of(store).disk_free_bytes / 5;
        step_at(store, 0);
        watch->time -= 10;
        step_at(store, 0);
        double left = stats_of(store).disk_seconds_until_full;
        assert_true(is_limited ? left == -1 : left > 300 && left < 1200);
        assert_int_equal(logs_count(EBB_LOG_WARNING, "the disk will be full in about"),
                         !is_limited);
        close_store(store);
    }
}

/* As from a monitoring thread, while a long lookup holds the lock. */
static void statistics_share_the_lock_with_lookups(void **state)
{
    (void)state;
    ebb_store *store = open_counted("action: spill", 1000, 800);
    assert_ok(ebb_evict(store));
    char *json;
    alarm(60);
    assert_int_equal(pthread_rwlock_rdlock(&store->lock), 0);
    assert_ok(ebb_stats_text(store, EBB_STATS_JSON, &json));
    assert_int_equal(pthread_rwlock_unlock(&store->lock), 0);
    alarm(0);
    assert_non_null(strstr(json, "\"MANUAL\": 1"));
    ebb_free(json);
    close_store(store);
}

static void the_history_keeps_the_latest_rounds(void **state)
{
    (void)state;
    ebb_store *store = open_store("{eviction: {check_interval: 1, expire: {ttl: 1h}, triggers: "
                                  "{ITERATION: {every: 1}}}, tables: [{name: t, dim: 1}]}");
    for (int step = 0; step < 1030; step++) assert_true(step_at(store, 0));
    assert_int_equal(stats_of(store).history_len, 1024);
    assert_int_equal(stats_of_round(store, 0).start_step, 7);
    assert_int_equal(stats_of_round(store, 1023).start_step, 1030);
    close_store(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_round_starts_check_lag_steps_after_its_check),
        cmocka_unit_test(a_table_at_its_threshold_is_left_alone),
        cmocka_unit_test(no_step_works_in_proportion_to_the_table),
        cmocka_unit_test(a_round_s_work_is_divided_evenly),
        cmocka_unit_test(a_row_used_after_the_round_began_stays),
        cmocka_unit_test(a_round_between_forward_and_backward_spares_the_batch),
        cmocka_unit_test(a_new_round_takes_over_a_running_one),
        cmocka_unit_test(evict_first_finishes_a_pending_check_and_its_round),
        cmocka_unit_test(tables_that_are_as_old_give_up_equal_shares_down_to_the_target),
        cmocka_unit_test(the_rows_that_are_dropped_repeat_on_any_number_of_threads),
        cmocka_unit_test(each_round_logs_one_line),
        cmocka_unit_test(a_target_out_of_reach_warns_at_doubling_intervals),
        cmocka_unit_test(a_warning_says_why_disk_reads_dominate),
        cmocka_unit_test(the_disk_s_growth_says_when_it_will_be_full),
        cmocka_unit_test(statistics_share_the_lock_with_lookups),
        cmocka_unit_test(the_history_keeps_the_latest_rounds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
