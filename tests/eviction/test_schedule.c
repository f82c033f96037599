/* How a round divides its work among steps and tables. */
#include "tests/support/process.h"
#include "tests/support/stores.h"

enum { TABLES = 4, ROWS = 30000, SPREAD = 20 };
static const char *const names[TABLES] = {"a", "b", "c", "d"};

static void add_rows(ebb_store *store, uint64_t first, uint64_t count)
{
    for (uint64_t end = first + count; first < end; first += 100)
        for (int t = 0; t < TABLES; t++) train_range(store, names[t], first, 100);
}

/* Returns once the round's first slice is done. */
static ebb_store *start_round(uint64_t scale)
{
    ebb_store *store = open_store(
        "{eviction: {spread: %d, check_interval: 2, triggers: {FREE_MEM: off, "
        "MEM_UTIL: {above: %dMiB, target: %dMiB}}}, tables: [{name: a, dim: 64}, {name: b, dim: "
        "64}, {name: c, dim: 64}, {name: d, dim: 64}]}",
        SPREAD, 12 * (int)scale, 10 * (int)scale);
    add_rows(store, 0, ROWS * scale);
    step_until_a_round_starts(store);
    return store;
}

static uint64_t gone(ebb_store *store, int table)
{
    ebb_table_stats stats = stats_of_table(store, names[table]);
    return stats.spilled + stats.dropped;
}

static void finish_at_the_target(ebb_store *store, uint64_t scale, uint64_t rows)
{
    while (stats_of(store).round_active) step_at(store, 0);
    uint64_t bytes = stats_of(store).store_bytes, target = scale * 10 * MIB;
    print_message("the store holds %.3f of its target\n", (double)bytes / (double)target);
    assert_in_range(bytes, target * 98 / 100, target * 110 / 100);
    if (SANITIZED) rows /= 20; /* they make disk reads slow */
    for (int t = 0; t < TABLES; t++) assert_int_equal(count_found(store, names[t], 0, rows), rows);
}

static void each_slice_takes_an_equal_part_of_every_table(void **state)
{
    (void)state;
    ebb_store *store = start_round(1);
    uint64_t slice = gone(store, 0);
    assert_true(slice > 250);
    for (int done = 1; done < SPREAD; done++) {
        for (int t = 0; t < TABLES; t++)
            assert_in_range(gone(store, t), done * slice * 8 / 10, done * slice * 12 / 10);
        step_at(store, 0);
    }
    finish_at_the_target(store, 1, ROWS);
    close_store(store);
}

static void a_round_that_takes_over_frees_no_more_than_is_needed(void **state)
{
    (void)state;
    enum { MORE = 2000 };
    ebb_store *store = start_round(1);
    for (int done = 1; done < SPREAD / 2 - 2; done++) step_at(store, 0);
    add_rows(store, ROWS, MORE);
    step_until_a_round_starts(store);
    assert_int_equal(stats_of_round(store, 0).end_step, stats_of_round(store, 1).start_step);
    finish_at_the_target(store, 1, ROWS + MORE);
    close_store(store);
}

static void a_round_ten_times_as_large_meets_its_target_too(void **state)
{
    (void)state;
    if (SANITIZED) skip();
    ebb_store *store = start_round(10);
    finish_at_the_target(store, 10, ROWS);
    close_store(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_slice_takes_an_equal_part_of_every_table),
        cmocka_unit_test(a_round_that_takes_over_frees_no_more_than_is_needed),
        cmocka_unit_test(a_round_ten_times_as_large_meets_its_target_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
