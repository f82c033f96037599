/* Exact cases of each policy, for rows in memory and on disk. */
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <stdio.h>
#include <string.h>

enum { DIM = 4, ROWS = 2000, NOW = 7200, STEPS_ENDED = 50 };

typedef struct row_facts {
    float value, count, score;
    uint64_t last_step;
    double last_time;
} row_facts;

static const row_facts ORDINARY = {2, 8, 8, STEPS_ENDED, NOW};

static void write_rows(ebb_store *store, uint64_t first, size_t count, row_facts facts)
{
    float values[DIM] = {facts.value, facts.value, facts.value, facts.value};
    ebb_rows rows = {.size = sizeof rows,
                     .values = values,
                     .counts = &facts.count,
                     .scores = &facts.score,
                     .last_steps = &facts.last_step,
                     .last_times = &facts.last_time};
    for (uint64_t id = first; id < first + count; id++)
        assert_ok(ebb_write(store, "t", &id, 1, &rows));
}

static ebb_store *open_table(const char *path, const char *eviction)
{
    return open_store_with(&(ebb_open_options){.path = path},
                           "{threads: 1, eviction: %s, tables: [{name: t, dim: %d}]}", eviction,
                           DIM);
}

static ebb_store *open_aged(const char *path, const char *eviction)
{
    ebb_store *store = open_table(path, eviction);
    for (int step = 0; step < STEPS_ENDED; step++) step_at(store, step ? NOW : 0);
    return store;
}

static uint64_t in_memory(ebb_store *store)
{
    return stats_of_table(store, "t").rows_in_memory;
}

static float count_of(ebb_store *store, uint64_t id)
{
    float count = 0;
    assert_ok(ebb_read(store, "t", &id, 1, &(ebb_rows){sizeof(ebb_rows), .counts = &count}));
    return count;
}

#define SPILL_ALL "triggers: {ID_COUNT: {above: 1M, target: 0}}"

/* ---- expire ---- */

/* The first `odd` rows differ from the ordinary ones. */
typedef struct expiry_case {
    const char *eviction;
    row_facts facts;
    size_t odd;
    bool expire;
} expiry_case;

static const expiry_case EXPIRY_CASES[] = {
    {"{expire: {ttl: 1min}}", {2, 8, 8, STEPS_ENDED, 0}, 400, true},
    {"{expire: {ttl: 1min}}", {2, 8, 8, 1, NOW - 61}, 400, true},
    {"{expire: {ttl: 1min}}", {2, 8, 8, 1, NOW - 60}, 400, false},
    {"{expire: {ttl: 10 steps}}", {2, 8, 8, STEPS_ENDED - 11, NOW}, 700, true},
    {"{expire: {ttl: 10 steps}}", {2, 8, 8, STEPS_ENDED - 10, 0}, 700, false},
    {"{expire: {min_l2: 3}}", {1, 8, 8, STEPS_ENDED, NOW}, 1000, true},
    {"{expire: {min_l2: 3}}", {-1.5F, 8, 8, STEPS_ENDED, NOW}, 1000, false},
    {"{expire: {min_count: 2}}", {2, 1, 8, STEPS_ENDED, NOW}, 300, true},
    {"{expire: {min_count: 2}}", {2, 2, 0, 1, 0}, 300, false},
    {"{half_life: 1h, expire: {min_count: 2}}", {2, 7, 8, STEPS_ENDED, 0}, 300, true},
    {"{half_life: 1h, expire: {min_count: 2}}", {2, 8, 8, STEPS_ENDED, 0}, 300, false},
    {"{half_life: 10 steps, expire: {min_count: 2}}", {2, 8, 8, STEPS_ENDED - 21, NOW}, 9, true},
    {"{half_life: 10 steps, expire: {min_count: 2}}", {2, 8, 8, STEPS_ENDED - 20, NOW}, 9, false},
    {"{expire: {ttl: 1min, min_count: 2, min_l2: 3}}", {1, 1, 8, 1, 0}, 500, true},
    {"{expire: {ttl: 1min, min_count: 2, min_l2: 3}}", {2, 1, 8, 1, 0}, 500, false},
    {"{expire: {ttl: 1min, min_count: 2, min_l2: 3}}", {1, 8, 8, 1, 0}, 500, false},
    {"{expire: {ttl: 1min, min_count: 2, min_l2: 3}}", {1, 1, 8, 1, NOW}, 500, false},
    {"{action: keep, expire: {ttl: 1min}}", {2, 8, 8, 1, 0}, 400, true},
};

static void write_case(ebb_store *store, const expiry_case *test)
{
    write_rows(store, 0, test->odd, test->facts);
    write_rows(store, test->odd, ROWS - test->odd, ORDINARY);
}

static void check_case(ebb_store *store, const expiry_case *test)
{
    assert_int_equal(contents_of(store, "t").rows, ROWS);
    assert_ok(ebb_evict(store));
    size_t left = test->expire ? 0 : test->odd;
    if (count_found(store, "t", 0, test->odd) != left)
        fail_msg("case %td, %s, is wrong", test - EXPIRY_CASES, test->eviction);
    assert_int_equal(count_found(store, "t", test->odd, ROWS), ROWS - test->odd);
    assert_int_equal(contents_of(store, "t").rows, ROWS - test->odd + left);
    train_range(store, "t", 0, 1);
    assert_true(!test->expire || count_of(store, 0) == 1);
    close_store(store);
}

static void rows_in_memory_expire(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(EXPIRY_CASES); i++) {
        ebb_store *store = open_aged(NULL, EXPIRY_CASES[i].eviction);
        write_case(store, &EXPIRY_CASES[i]);
        check_case(store, &EXPIRY_CASES[i]);
    }
}

/* The round that spilled them would expire them, so the rule comes with a reopening. */
static void rows_on_disk_expire(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(EXPIRY_CASES); i++) {
        char *path = temp_folder_create();
        ebb_store *store = open_aged(path, "{" SPILL_ALL "}");
        write_case(store, &EXPIRY_CASES[i]);
        assert_ok(ebb_evict(store));
        assert_ok(ebb_close(store, true));

        store = open_table(path, EXPIRY_CASES[i].eviction);
        assert_int_equal(in_memory(store), 0);
        check_case(store, &EXPIRY_CASES[i]);
        temp_folder_remove(path);
    }
}

static void iteration_rounds_expire_rows_as_the_log_s_clock_runs(void **state)
{
    (void)state;
    ebb_store *store = open_table(NULL, "{check_interval: 5, spread: 2, expire: {ttl: 1h}, "
                                        "triggers: {ITERATION: {every: 20}}}");
    for (uint64_t step = 1; step <= 45; step++) {
        train_range(store, "t", step * 10, 10);
        assert_int_equal(step_at(store, 1e9 + 600.0 * (double)step), step == 21 || step == 41);
    }
    /* The round took the clock of step 40, and a row has that of the step before its own. */
    assert_int_equal(count_found(store, "t", 0, 350), 0);
    assert_int_equal(count_found(store, "t", 350, 110), 110);
    assert_int_equal(stats_of_round(store, 1).triggers, EBB_TRIGGER_ITERATION);
    close_store(store);
}

static void only_the_listed_triggers_expire_rows(void **state)
{
    (void)state;
    ebb_store *store = open_table(NULL, "{check_interval: 5, spread: 1, expire: {min_count: 2, "
                                        "triggers: [ITERATION]}, triggers: {ITERATION: {every: "
                                        "20}, ID_COUNT: {above: 50, target: 50}}}");
    for (int pass = 0; pass < 2; pass++) {
        train_range(store, "t", 0, 100);
        step_until_a_round_starts(store);
        assert_ok(ebb_evict(store));
        assert_int_equal(in_memory(store), 50);
        assert_int_equal(count_found(store, "t", 0, 100), 100);
        step_until_a_round_starts(store);
        assert_int_equal(count_found(store, "t", 0, 100), 0);
    }
    close_store(store);
}

static void a_table_with_a_count_expires_only_when_that_count_fires(void **state)
{
    (void)state;
    ebb_store *store = open_store(
        "{threads: 1, eviction: {spread: 1, expire: {min_count: 2, triggers: ID_COUNT}}, tables: ["
        "{name: over, dim: 4, eviction: {triggers: {ID_COUNT: {above: 50}}}},"
        "{name: under, dim: 4, eviction: {triggers: {ID_COUNT: {above: 500}}}},"
        "{name: none, dim: 4}]}");
    const char *const tables[] = {"over", "under", "none"};
    for (size_t t = 0; t < COUNT_OF(tables); t++) train_range(store, tables[t], 0, 100);
    step_until_a_round_starts(store);
    for (size_t t = 0; t < COUNT_OF(tables); t++)
        assert_int_equal(count_found(store, tables[t], 0, 100), t == 1 ? 100 : 0);
    close_store(store);
}

/* Free memory is always short, so each round moves every row out of memory. */
static void triggers_alone_say_when_a_table_drops_to_its_target(void **state)
{
    (void)state;
    for (int listed = 0; listed < 2; listed++) {
        ebb_store *store = open_store(
            "{threads: 1, eviction: {check_interval: 30, check_lag: 0, spread: 1, order: lfu, "
            "action: drop, expire: {triggers: %s}, triggers: {FREE_MEM: {below: 100%%}, ID_COUNT: "
            "{above: 1M, target: 40}}}, tables: [{name: t, dim: 4}]}",
            listed ? "FREE_MEM" : "MANUAL");
        train_range(store, "t", 0, 100);
        train_range(store, "t", 0, 40);
        step_until_a_round_starts(store);
        assert_int_equal(stats_of_round(store, 0).start_step, listed ? 30 : 1);
        assert_int_equal(in_memory(store), 0);
        assert_int_equal(count_found(store, "t", 0, 40), 40);
        assert_int_equal(count_found(store, "t", 40, 60), listed ? 0 : 60);
        close_store(store);
    }
}

static void the_clock_never_goes_back(void **state)
{
    (void)state;
    ebb_store *store = open_table(NULL, "{}");
    const double times[] = {1000, 5000, 10};
    for (size_t i = 0; i < COUNT_OF(times); i++) step_at(store, times[i]);
    train_range(store, "t", 7, 1);
    double last = 0;
    assert_ok(ebb_read(store, "t", &(uint64_t){7}, 1,
                       &(ebb_rows){sizeof(ebb_rows), .last_times = &last}));
    assert_true(last == 5000);
    close_store(store);
}

/* ---- Rows with no count, and ids with no vector ---- */

static void write_bare_rows(ebb_store *store, uint64_t first, size_t count)
{
    uint64_t *ids = id_range(first, count);
    ebb_rows rows = {.size = sizeof rows, .values = zeroed(count, DIM * sizeof(float))};
    assert_ok(ebb_write(store, "t", ids, count, &rows));
    free(rows.values);
    free(ids);
}

static void a_row_written_without_a_count_has_time_to_earn_one(void **state)
{
    (void)state;
    static const struct {
        const char *eviction;
        int steps_to_earn;
    } cases[] = {{"expire: {min_count: 2}", INT32_MAX},
                 {"expire: {min_count: 2, ttl: 8 steps}", 8},
                 {"expire: {min_count: 2}, half_life: 12 steps", 12}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        char *path = temp_folder_create(), eviction[200];
        (void)snprintf(eviction, sizeof eviction, "{%s, %s}", cases[i / 2].eviction,
                       i % 2 ? SPILL_ALL : "");
        ebb_store *store = open_table(path, eviction);
        write_bare_rows(store, 0, 100);
        /* A use must not make a row go sooner. */
        train_range(store, "t", 0, 50);
        assert_true(count_of(store, 0) == 1 && count_of(store, 99) == 0);
        /* Nor must a copy by read and write. */
        write_rows(store, 99, 1, (row_facts){2, count_of(store, 99), 0, 1, 0});
        write_rows(store, 100, 10, (row_facts){2, 0, 0, 1, 0});
        step_at(store, 0);
        assert_ok(ebb_close(store, true));

        store = open_table(path, eviction);
        for (int age = 0; age < 20; age++) {
            assert_ok(ebb_evict(store));
            assert_int_equal(count_found(store, "t", 0, 100),
                             age <= cases[i / 2].steps_to_earn ? 100 : 0);
            step_at(store, 0);
        }
        assert_int_equal(count_found(store, "t", 100, 10), 0);
        close_store(store);
        temp_folder_remove(path);
    }
}

static void lfu_spills_a_row_whose_count_is_unknown(void **state)
{
    (void)state;
    for (int steps = 5; steps <= 15; steps += 10) {
        ebb_store *store = open_table(NULL, "{order: lfu, action: drop, half_life: 10 steps, "
                                            "triggers: {ID_COUNT: {above: 1M, target: 50}}}");
        write_bare_rows(store, 0, 100);
        train_range(store, "t", 100, 100);
        for (int step = 0; step < steps; step++) step_at(store, 0);
        assert_ok(ebb_evict(store));
        assert_int_equal(in_memory(store), 50);
        assert_int_equal(count_found(store, "t", 0, 100), steps < 10 ? 100 : 0);
        assert_int_equal(count_found(store, "t", 100, 100), 50);
        close_store(store);
    }
}

static void min_l2_does_not_apply_to_an_id_with_no_vector(void **state)
{
    (void)state;
    static const char *const policies[] = {
        "{admit_after: 3, expire: {min_l2: 1e-6}}",
        "{admit_after: 3, expire: {min_l2: 1e-6}, " SPILL_ALL "}",
        "{admit_after: 3, expire: {min_l2: 1e-6, ttl: 2 steps}}"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        ebb_store *store = open_table(NULL, policies[i]);
        for (int use = 0; use < 3; use++) {
            train_range(store, "t", 7, 1);
            for (int step = 0; step < 5; step++) step_at(store, 0);
            assert_ok(ebb_evict(store));
        }
        assert_true(count_of(store, 7) == (i < 2 ? 3 : 0));
        close_store(store);
    }
}

/* ---- order and action ---- */

static void each_order_picks_its_own_rows(void **state)
{
    (void)state;
    static const struct {
        const char *settings;
        uint64_t first_to_leave;
    } cases[] = {{"order: lru", 0},
                 {"order: lfu", 400},
                 {"order: score", 800},
                 {"order: lfu, half_life: 1h", 1200},
                 {"order: score, half_life: 1h", 1600}};
    const row_facts groups[] = {{2, 8, 8, 1, NOW},
                                {2, 3, 8, STEPS_ENDED, NOW},
                                {2, 8, 3, STEPS_ENDED, NOW},
                                {2, 8, 99, STEPS_ENDED, 0},
                                {2, 99, 8, STEPS_ENDED, 0}};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        bool spills = i % 2;
        char eviction[200];
        (void)snprintf(eviction, sizeof eviction,
                       "{%s, action: %s, triggers: {ID_COUNT: {above: 1900, target: 1600}}}",
                       cases[i / 2].settings, spills ? "spill" : "drop");
        ebb_store *store = open_aged(NULL, eviction);
        for (size_t g = 0; g < COUNT_OF(groups); g++) write_rows(store, 400 * g, 400, groups[g]);
        assert_ok(ebb_evict(store));
        assert_int_equal(in_memory(store), 1600);
        assert_int_equal(contents_of(store, "t").rows, spills ? ROWS : 1600);

        simple_call call = call_of_range(store, "t", cases[i / 2].first_to_leave, 400);
        assert_ok(ebb_lookup(store, &call.input, &call.output));
        ebb_table_stats stats = stats_of_table(store, "t");
        assert_int_equal(spills ? stats.disk_reads : stats.unknown, 400);
        assert_int_equal(spills ? stats.spilled : stats.dropped, 400);
        call_free(&call);
        close_store(store);
    }
}

/* The larger table is too large for a census, so its cut-off comes from a sample. */
static void tied_rows_meet_the_target(void **state)
{
    (void)state;
    for (size_t scale = 1; scale <= 50; scale *= 50) {
        ebb_store *store = open_store("{eviction: {action: drop, triggers: {ID_COUNT: {above: 1M, "
                                      "target: %zu}}}, tables: [{name: t, dim: 1}]}",
                                      1300 * scale);
        train_range(store, "t", 0, ROWS * scale);
        assert_ok(ebb_evict(store));
        assert_in_range(in_memory(store), 1274 * scale, 1326 * scale);
        close_store(store);
    }
}

static void expired_rows_count_towards_the_target(void **state)
{
    (void)state;
    ebb_store *store = open_aged(NULL, "{expire: {ttl: 1min}, triggers: {ID_COUNT: {above: 1900, "
                                       "target: 1300}}}");
    write_case(store, &EXPIRY_CASES[0]);
    assert_ok(ebb_evict(store));
    assert_int_equal(in_memory(store), 1300);
    assert_int_equal(stats_of_table(store, "t").spilled, 300);
    assert_int_equal(contents_of(store, "t").rows, 1600);
    close_store(store);
}

static void tables_override_the_policy(void **state)
{
    (void)state;
    ebb_store *store = open_store(
        "{eviction: {triggers: {ID_COUNT: {above: 500}}}, tables: [{name: plain, dim: 4}, "
        "{name: kept, dim: 4, eviction: {action: keep}}, "
        "{name: dropped, dim: 4, eviction: {action: drop, triggers: {ID_COUNT: {above: 100}}}}, "
        "{name: rare, dim: 4, eviction: {expire: {min_count: 2}}}]}");
    static const struct {
        const char *name;
        uint64_t in_memory, in_all;
    } tables[] = {{"plain", 400, 1000}, {"kept", 1000, 1000}, {"dropped", 80, 80}, {"rare", 0, 0}};
    for (size_t t = 0; t < COUNT_OF(tables); t++) train_range(store, tables[t].name, 0, 1000);
    assert_ok(ebb_evict(store));
    for (size_t t = 0; t < COUNT_OF(tables); t++) {
        assert_int_equal(stats_of_table(store, tables[t].name).rows_in_memory, tables[t].in_memory);
        assert_int_equal(contents_of(store, tables[t].name).rows, tables[t].in_all);
    }
    close_store(store);
}

static void an_id_earns_its_vector_across_spills(void **state)
{
    (void)state;
    ebb_store *store = open_table(NULL, "{admit_after: 3, " SPILL_ALL "}");
    simple_call call = call_of_range(store, "t", 5, 1);
    for (int seen = 1; seen <= 4; seen++) {
        assert_ok(call_train(&call, store));
        assert_int_equal(call.output.pooled[0] != 0, seen >= 3);
        assert_int_equal(stats_of_table(store, "t").row_bytes > 48, seen >= 3);
        assert_ok(ebb_evict(store));
        assert_int_equal(in_memory(store), 0);
        assert_true(count_of(store, 5) == (float)seen);
    }
    call_free(&call);
    close_store(store);
}

/* ---- Forgetting ---- */

static void a_forgotten_id_never_returns_from_an_older_copy(void **state)
{
    (void)state;
    const char *policies[] = {"{action: drop, " SPILL_ALL "}", "{expire: {min_count: 2}}", "{}"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        char *path = temp_folder_create();
        ebb_store *store = open_aged(path, "{" SPILL_ALL "}");
        write_rows(store, 0, ROWS, ORDINARY);
        assert_ok(ebb_evict(store));
        assert_ok(ebb_close(store, true));

        /* No rule holds for the copies on disk. */
        store = open_table(path, policies[i]);
        write_rows(store, 0, 500, (row_facts){2, 1, 8, STEPS_ENDED, NOW});
        uint64_t *ids = id_range(0, 500);
        assert_ok(i == 2 ? ebb_erase(store, "t", ids, 500) : ebb_evict(store));
        free(ids);
        assert_int_equal(count_found(store, "t", 0, 500), 0);
        assert_ok(ebb_close(store, true));

        store = open_table(path, "{}");
        assert_int_equal(contents_of(store, "t").rows, ROWS - 500);
        train_range(store, "t", 0, 500);
        assert_int_equal(stats_of_table(store, "t").inserts, 500);
        close_store(store);
        temp_folder_remove(path);
    }
}

static void forget_nine_tenths_on_disk(bool by_erasing)
{
    size_t rows = SANITIZED ? 10000 : 100000, kept = rows / 10;
    ebb_store *store = open_store("{eviction: {expire: {ttl: 1min}, " SPILL_ALL
                                  "}, tables: [{name: t, dim: 64}]}");
    step_at(store, 0);
    train_range(store, "t", kept, rows - kept);
    step_at(store, 50);
    train_range(store, "t", 0, kept);
    assert_ok(ebb_evict(store));
    uint64_t full = stats_of(store).disk_bytes;
    assert_in_range(full, rows * 256, rows * 400);

    uint64_t *ids = id_range(kept, rows - kept);
    if (by_erasing) assert_ok(ebb_erase(store, "t", ids, rows - kept));
    free(ids);
    step_at(store, by_erasing ? 50 : 100);
    assert_ok(ebb_evict(store));
    /* So no tombstone is left for a read to step over: each would take a key's worth of space. */
    assert_in_range(stats_of(store).disk_bytes, kept * 256, full / 9);
    assert_int_equal(count_found(store, "t", 0, rows), kept);
    close_store(store);
}

static void forgotten_rows_give_their_disk_space_back(void **state)
{
    (void)state;
    forget_nine_tenths_on_disk(false);
    forget_nine_tenths_on_disk(true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_in_memory_expire),
        cmocka_unit_test(rows_on_disk_expire),
        cmocka_unit_test(iteration_rounds_expire_rows_as_the_log_s_clock_runs),
        cmocka_unit_test(only_the_listed_triggers_expire_rows),
        cmocka_unit_test(a_table_with_a_count_expires_only_when_that_count_fires),
        cmocka_unit_test(triggers_alone_say_when_a_table_drops_to_its_target),
        cmocka_unit_test(the_clock_never_goes_back),
        cmocka_unit_test(a_row_written_without_a_count_has_time_to_earn_one),
        cmocka_unit_test(lfu_spills_a_row_whose_count_is_unknown),
        cmocka_unit_test(min_l2_does_not_apply_to_an_id_with_no_vector),
        cmocka_unit_test(each_order_picks_its_own_rows),
        cmocka_unit_test(tied_rows_meet_the_target),
        cmocka_unit_test(expired_rows_count_towards_the_target),
        cmocka_unit_test(tables_override_the_policy),
        cmocka_unit_test(an_id_earns_its_vector_across_spills),
        cmocka_unit_test(a_forgotten_id_never_returns_from_an_older_copy),
        cmocka_unit_test(forgotten_rows_give_their_disk_space_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
