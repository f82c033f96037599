/* Rounds that sweep their tables one after another. */
#include "eviction/schedule.h"
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <math.h>

static void schedules_are_even_or_refused(void **state)
{
    (void)state;
    enum { TRIALS = 2000, SLICES = 50 };
    uint64_t seed = 7;
    int divided = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        sweep_period periods[12];
        uint32_t count = 1 + (uint32_t)random_below(&seed, COUNT_OF(periods));
        double variety = fabsf(random_float(&seed)), bytes = 0, work = 0;
        for (uint32_t t = 0; t < count; t++) {
            double rows = t && !random_below(&seed, 5) ? 0 : exp(8 + 4.0 * random_float(&seed));
            periods[t] =
                (sweep_period){.bytes = rows * exp(variety * random_float(&seed)), .work = rows};
            bytes += periods[t].bytes, work += periods[t].work;
        }
        if (!schedule_tables(periods, count)) continue;
        divided++;
        double freed = 0;
        for (int done = 1; done <= SLICES; done++) {
            double now = (double)done / SLICES, before = (double)(done - 1) / SLICES, worked = 0;
            for (const sweep_period *period = periods; period < periods + count; period++) {
                double share = 0x1p-64 * (double)(period_position(period, now) -
                                                  period_position(period, before));
                freed += share * period->bytes, worked += share * period->work;
            }
            assert_true(freed >= (now - 0.0501) * bytes && worked <= 1.251 * work / SLICES);
        }
    }
    assert_in_range(divided, TRIALS / 4, TRIALS * 19 / 20);
}

enum { TABLES = 4, ROWS = 30000, SPREAD = 20 };
static const char *const names[TABLES] = {"a", "b", "c", "d"};

static void add_rows(ebb_store *store, uint64_t first, uint64_t count)
{
    for (uint64_t end = first + count; first < end; first += 100)
        for (int t = 0; t < TABLES; t++) train_range(store, names[t], first, 100);
}

/* Returns once the round's first slice is done. */
static ebb_store *start_round(const char *action, int last_dim)
{
    ebb_store *store = open_store(
        "{eviction: {action: %s, spread: %d, check_interval: 2, triggers: {FREE_MEM: off, "
        "MEM_UTIL: {above: 12MiB, target: 10MiB}}}, tables: [{name: a, dim: 64}, {name: b, dim: "
        "64}, {name: c, dim: 64}, {name: d, dim: %d}]}",
        action, SPREAD, last_dim);
    add_rows(store, 0, ROWS);
    step_until_a_round_starts(store);
    return store;
}

static uint64_t gone(ebb_store *store, int table)
{
    ebb_table_stats stats = stats_of_table(store, names[table]);
    return stats.spilled + stats.dropped;
}

static void finish_at_the_target(ebb_store *store, uint64_t rows)
{
    while (stats_of(store).round_active) step_at(store, 0);
    /* The write buffers and RocksDB's cache come on top. */
    assert_in_range(stats_of(store).store_bytes, 10 * MIB * 98 / 100, 10 * MIB * 110 / 100);
    if (SANITIZED) rows /= 20; /* they make disk reads slow */
    for (int t = 0; t < TABLES; t++) assert_int_equal(count_found(store, names[t], 0, rows), rows);
}

static void spilling_tables_are_swept_in_sequence(void **state)
{
    (void)state;
    ebb_store *store = start_round("spill", 64);
    uint64_t slice = gone(store, 0);
    assert_true(slice > 1000);
    for (int done = 1; done < SPREAD; done++) {
        uint64_t total = 0;
        for (int t = 0; t < TABLES; t++) {
            total += gone(store, t);
            /* Id 0 lies at the very start of a sweep. */
            if (done < t * SPREAD / TABLES) assert_in_range(gone(store, t), 0, 1);
        }
        assert_in_range(total, done * slice * 9 / 10, done * slice * 11 / 10);
        step_at(store, 0);
    }
    finish_at_the_target(store, ROWS);
    for (int t = 1; t < TABLES; t++)
        assert_in_range(gone(store, t), gone(store, 0) - ROWS / 50, gone(store, 0) + ROWS / 50);
    close_store(store);
}

static void tables_that_drop_or_differ_go_side_by_side(void **state)
{
    (void)state;
    ebb_store *stores[] = {start_round("drop", 64), start_round("spill", 4)};
    for (size_t i = 0; i < COUNT_OF(stores); i++) {
        for (int t = 0; t < TABLES; t++) assert_in_range(gone(stores[i], t), 100, ROWS / SPREAD);
        close_store(stores[i]);
    }
}

static void a_round_that_takes_over_frees_no_more_than_is_needed(void **state)
{
    (void)state;
    enum { MORE = 2000 };
    ebb_store *store = start_round("spill", 64);
    for (int done = 1; done < SPREAD / 2 - 2; done++) step_at(store, 0);
    add_rows(store, ROWS, MORE);
    step_until_a_round_starts(store);
    assert_int_equal(stats_of_round(store, 0).end_step, stats_of_round(store, 1).start_step);
    assert_true(gone(store, TABLES - 1) < gone(store, 0) / 4);
    finish_at_the_target(store, ROWS + MORE);
    close_store(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(schedules_are_even_or_refused),
        cmocka_unit_test(spilling_tables_are_swept_in_sequence),
        cmocka_unit_test(tables_that_drop_or_differ_go_side_by_side),
        cmocka_unit_test(a_round_that_takes_over_frees_no_more_than_is_needed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
