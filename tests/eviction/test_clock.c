/* Times that jump. */
#include "kvstore/base/clock.h"
#include "tests/eviction/policy_text.h"
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <math.h>
#include <string.h>

static const double START = 1.7e9, HOUR = 3600, WRONG = 2147483647;

static ebb_store *open_timed(const char *eviction)
{
    logs_capture();
    return open_store("{threads: 1, eviction: {check_interval: 1, spread: 1, triggers: {ITERATION: "
                      "{every: 1}}, %s}, tables: [{name: t, dim: 2}]}",
                      eviction);
}

typedef struct usage {
    double time;
    float count;
    uint8_t admitted;
} usage;

static usage usage_of(ebb_store *store, uint64_t id)
{
    usage row = {0};
    ebb_rows rows = {.size = sizeof rows,
                     .counts = &row.count,
                     .last_times = &row.time,
                     .admitted = &row.admitted};
    assert_ok(ebb_read(store, "t", &id, 1, &rows));
    return row;
}

static void one_wrong_time_changes_nothing(void **state)
{
    (void)state;
    static const char *const policies[] = {"expire: {ttl: 1h}",
                                           "half_life: 1h, expire: {min_count: 0.4}"};
    const double wrong_times[] = {WRONG, START + HOUR + 11, 0};
    for (size_t i = 0; i < COUNT_OF(policies) * COUNT_OF(wrong_times); i++) {
        ebb_store *twin = open_timed(policies[i % 2]), *store = open_timed(policies[i % 2]);
        for (uint64_t step = 0; step < 30; step++) {
            double right = START + 600 * (double)(step < 16 ? 0 : step - 15) + (step ? 10 : 0);
            train_range(store, "t", step * 5, 10);
            train_range(twin, "t", step * 5, 10);
            step_at(store, step == 10 ? wrong_times[i / 2] : right);
            step_at(twin, right);
            assert_true(stats_of(store).clock == stats_of(twin).clock);
            assert_int_equal(contents_of(store, "t").digest, contents_of(twin, "t").digest);
        }
        assert_true(stats_of_table(store, "t").expired > 50);
        assert_int_equal(logs_count(EBB_LOG_WARNING, "jump is ignored"), wrong_times[i / 2] > 0);
        if (i < 2)
            assert_non_null(strstr(logs_last(EBB_LOG_WARNING, "step 11:"), "was 2147483647"));
        close_store(store);
        close_store(twin);
    }
}

static void a_jump_that_is_confirmed_reaches_the_rows_used_meanwhile(void **state)
{
    (void)state;
    for (int by_evict = 0; by_evict < 2; by_evict++) {
        ebb_store *store = open_timed("half_life: 1h, expire: {ttl: 90min}, admit_after: 2");
        step_at(store, START);
        for (int use = 0; use < 8; use++) train_range(store, "t", 0, 3000);
        step_at(store, START + 2 * HOUR);
        assert_true(stats_of(store).clock == START);
        assert_int_equal(count_found(store, "t", 0, 3000), 3000);

        train_range(store, "t", 1000, 2001);
        train_range(store, "t", 1000, 1);
        assert_ok(ebb_erase(store, "t", &(uint64_t){1001}, 1));
        if (by_evict)
            assert_ok(ebb_evict(store));
        else
            step_at(store, START + 2 * HOUR + 5);
        assert_true(stats_of(store).clock == START + 2 * HOUR + (by_evict ? 0 : 5));
        assert_int_equal(count_found(store, "t", 0, 1000), 0);
        assert_int_equal(count_found(store, "t", 1000, 2001), 2000);
        assert_true(usage_of(store, 2999).time == START + 2 * HOUR);
        assert_true(usage_of(store, 2999).count == 8.0F / 4 + 1);
        assert_true(usage_of(store, 1000).count == 8.0F / 4 + 2);
        assert_true(usage_of(store, 3000).count == 1 && !usage_of(store, 3000).admitted);
        assert_int_equal(logs_count(EBB_LOG_WARNING, ""), 0);
        close_store(store);
    }
}

/* The twin's rows have the same half-life, but it believes each time at once, by `evict`. */
static void a_log_whose_every_step_jumps_decays_as_it_should(void **state)
{
    (void)state;
    ebb_store *store = open_timed("half_life: 1h"), *twin = open_timed("half_life: 1h");
    for (int step = 0; step < 6; step++) {
        train_range(store, "t", (uint64_t)step % 2, 2);
        train_range(twin, "t", (uint64_t)step % 2, 2);
        step_at(store, START + 2 * HOUR * step);
        step_at(twin, START + 2 * HOUR * step);
        assert_ok(ebb_evict(twin));
    }
    assert_int_equal(contents_of(store, "t").digest, contents_of(twin, "t").digest);
    close_store(store);
    close_store(twin);
}

static void a_row_that_was_spilled_meanwhile_gets_the_time_too(void **state)
{
    (void)state;
    ebb_store *store =
        open_store("{eviction: {check_interval: 2, spread: 1, expire: {ttl: 1h}, triggers: "
                   "{ID_COUNT: {above: 10, target: 0}}}, tables: [{name: t, dim: 2}]}");
    train_range(store, "t", 0, 100);
    step_at(store, START);
    step_at(store, START + 2 * HOUR);
    train_range(store, "t", 100, 100);
    /* A lower limit makes an emergency, which takes even the rows of the step under way. */
    (void)set_policy(store, "memory: {limit: 64KiB}");
    assert_true(stats_of_table(store, "t").spilled > 100);
    assert_ok(set_policy(store, "memory: {limit: auto}"));
    step_at(store, START + 2 * HOUR);
    assert_ok(ebb_evict(store));
    assert_int_equal(count_found(store, "t", 0, 100), 0);
    assert_int_equal(count_found(store, "t", 100, 100), 100);
    close_store(store);
}

static void a_wrong_first_time_does_not_stop_the_clock(void **state)
{
    (void)state;
    ebb_store *store = open_timed("expire: {ttl: 1h}");
    train_range(store, "t", 0, 10);
    step_at(store, WRONG);
    for (int step = 0; step < 10; step++) {
        assert_int_equal(count_found(store, "t", 0, 10), step < 9 ? 10 : 0);
        step_at(store, START + 600 * step);
    }
    assert_int_equal(logs_count(EBB_LOG_WARNING, "the first is ignored"), 1);
    close_store(store);
}

static void durations_in_steps_hold_no_time_back(void **state)
{
    (void)state;
    ebb_store *store = open_timed("expire: {ttl: 5 steps}");
    step_at(store, START);
    step_at(store, WRONG);
    assert_true(stats_of(store).clock == WRONG);
    close_store(store);
}

static void milliseconds_are_refused_if_a_duration_is_in_time(void **state)
{
    (void)state;
    const double milliseconds = START * 1000;
    static const char *const policies[] = {"expire: {ttl: 7d}", "half_life: 1d"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        ebb_store *store = open_timed(policies[i]);
        ebb_rows rows = {sizeof rows, (float[2]){0}, .last_times = (double[]){milliseconds}};
        assert_refused(ebb_write(store, "t", &(uint64_t){1}, 1, &rows), EBB_INVALID_ARGUMENT,
                       "milliseconds");
        for (uint64_t steps = 0; steps < 2; steps++) {
            assert_refused(ebb_step(store, &milliseconds, NULL), EBB_INVALID_ARGUMENT,
                           "Give it in seconds");
            assert_int_equal(stats_of(store).step, steps);
            step_at(store, START);
        }
        close_store(store);

        store = open_timed("expire: {ttl: 5 steps}");
        step_at(store, milliseconds);
        assert_refused(set_policy(store,
                                  "eviction: {expire: off}\ntables: [{name: t, eviction: {%s}}]",
                                  policies[i]),
                       EBB_INVALID_ARGUMENT, "milliseconds");
        close_store(store);
    }
}

/* The first job's clock ends a day before the wall clock's, as if the second had waited that long.
 */
static void the_wall_clock_counts_no_time_between_jobs(void **state)
{
    (void)state;
    for (int way = 0; way < 3; way++) {
        bool passes_now = way == 1, restores = way == 2;
        char *path = temp_folder_create();
        ebb_open_options options = {.path = path};
        const char *config = "{eviction: {expire: {ttl: 1h}}, tables: [{name: t, dim: 2}]}";
        double now = seconds_on(CLOCK_REALTIME), ended = now - 24 * HOUR;
        ebb_store *store = open_store_with(&options, "%s", config);
        for (int minutes = 70; minutes >= 0; minutes -= 35) {
            step_at(store, ended - 60 * minutes);
            train_range(store, "t", (uint64_t)minutes, 10);
        }
        assert_ok(ebb_close(store, true));

        store = open_store_with(restores ? NULL : &options, "%s", config);
        if (restores) assert_ok(ebb_restore(store, NULL, path, NULL));
        for (int step = 0; step < 3; step++)
            assert_ok(ebb_step(store, passes_now ? &now : NULL, NULL));
        assert_true(fabs(stats_of(store).clock - now) < HOUR / 4);
        assert_ok(ebb_evict(store));
        assert_int_equal(count_found(store, "t", 0, 45), passes_now ? 0 : 20);
        assert_int_equal(count_found(store, "t", 70, 10), 0);
        close_store(store);
        temp_folder_remove(path);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_wrong_time_changes_nothing),
        cmocka_unit_test(a_jump_that_is_confirmed_reaches_the_rows_used_meanwhile),
        cmocka_unit_test(a_log_whose_every_step_jumps_decays_as_it_should),
        cmocka_unit_test(a_row_that_was_spilled_meanwhile_gets_the_time_too),
        cmocka_unit_test(a_wrong_first_time_does_not_stop_the_clock),
        cmocka_unit_test(durations_in_steps_hold_no_time_back),
        cmocka_unit_test(milliseconds_are_refused_if_a_duration_is_in_time),
        cmocka_unit_test(the_wall_clock_counts_no_time_between_jobs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
