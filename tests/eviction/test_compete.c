/* Which tables give up rows in a memory round. */
#include "kvstore/base/text.h"
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <stdio.h>

#define MEMORY "triggers: {FREE_MEM: off, MEM_UTIL: {above: 1GiB, target: %dKiB}}"

static uint64_t in_memory(ebb_store *store, const char *table)
{
    return stats_of_table(store, table).rows_in_memory;
}

/* In small batches, so that the store's buffers are small beside its rows. */
static void use_rows(ebb_store *store, const char *table, uint64_t first, uint64_t count,
                     float score)
{
    float scores[100];
    for (size_t i = 0; i < COUNT_OF(scores); i++) scores[i] = score;
    for (uint64_t done = 0; done < count; done += COUNT_OF(scores)) {
        simple_call call = call_of_range(store, table, first + done, MIN(count - done, 100));
        call.input.scores = scores;
        assert_ok(call_train(&call, store));
        call_free(&call);
    }
}

static void assert_at_target(ebb_store *store, uint64_t kib)
{
    assert_in_range(stats_of(store).store_bytes, kib * KIB * 96 / 100, kib * KIB * 104 / 100);
}

static void the_oldest_steps_go_from_whichever_table_has_them(void **state)
{
    (void)state;
    /* The larger store is too large for a census. */
    for (uint64_t rows = 100; rows <= (SANITIZED ? 100 : 1000); rows *= 10) {
        ebb_store *store =
            open_store("{eviction: {action: drop, " MEMORY "}, tables: [{name: early, "
                       "dim: 64}, {name: late, dim: 16}, {name: hot, dim: 4}]}",
                       (int)(rows * 15));
        for (uint64_t step = 0; step < 100; step++) {
            if (step < 60) use_rows(store, "early", step * rows, rows, 0);
            if (step >= 20) use_rows(store, "late", step * rows, rows, 0);
            use_rows(store, "hot", 0, 3, 0);
            step_at(store, 0);
        }
        assert_ok(ebb_evict(store));
        assert_at_target(store, rows * 15);
        assert_int_equal(in_memory(store, "hot"), 3);
        uint64_t last_step = stats_of_table(store, "early").dropped / rows;
        assert_in_range(last_step, 25, 50);
        const char *const tables[] = {"early", "late"};
        for (size_t t = 0; t < COUNT_OF(tables); t++) {
            assert_int_equal(count_found(store, tables[t], 0, last_step * rows), 0);
            assert_int_equal(count_found(store, tables[t], (last_step + 1) * rows, 9 * rows),
                             9 * rows);
        }
        close_store(store);
    }
}

/* A wide row takes 4.7 times the bytes of a narrow one. */
static void counts_and_scores_compete_for_each_byte(void **state)
{
    (void)state;
    static const struct {
        const char *order;
        int uses_of_wide;
        float wide_score, narrow_score;
        bool wide_goes;
    } cases[] = {{"lfu", 3, 0, 0, true},      {"lfu", 6, 0, 0, false},
                 {"score", 1, 3, 1, true},    {"score", 1, 6, 1, false},
                 {"score", 1, -3, -1, false}, {"score", 1, -6, -1, true}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ebb_store *store = open_store("{eviction: {action: drop, order: %s, " MEMORY "}, tables: "
                                      "[{name: wide, dim: 128}, {name: narrow, dim: 16}]}",
                                      cases[i].order, 2000);
        for (int use = 0; use < cases[i].uses_of_wide; use++)
            use_rows(store, "wide", 0, 2000, cases[i].wide_score);
        use_rows(store, "narrow", 0, 12000, cases[i].narrow_score);
        assert_ok(ebb_evict(store));
        assert_at_target(store, 2000);
        assert_int_equal(in_memory(store, "wide") < 2000, cases[i].wide_goes);
        assert_int_equal(in_memory(store, "narrow") < 12000, !cases[i].wide_goes);
        close_store(store);
    }
}

static void a_hot_table_of_another_order_loses_none(void **state)
{
    (void)state;
    static const char *const orders[] = {"lru", "lfu", "score"};
    for (size_t i = 0; i < COUNT_OF(orders); i++) {
        ebb_store *store = open_store(
            "{eviction: {action: drop, check_interval: 5, triggers: {FREE_MEM: off, MEM_UTIL: "
            "{above: 4MiB}}}, tables: [{name: stream, dim: 16, eviction: {order: %s}}, {name: hot, "
            "dim: 4, eviction: {order: %s}}, {name: stale, dim: 4, eviction: {order: %s}}]}",
            orders[i], orders[(i + 1) % 3], orders[(i + 1) % 3]);
        use_rows(store, "stale", 0, 500, 1);
        for (uint64_t step = 0; step < 150; step++) {
            use_rows(store, "stream", step * 500, 500, 1);
            use_rows(store, "hot", 0, 30, 1);
            step_at(store, 0);
        }
        assert_true(stats_of_table(store, "stream").dropped > 30000);
        assert_true(stats_of_table(store, "stale").dropped > 400);
        assert_int_equal(stats_of_table(store, "hot").dropped, 0);
        close_store(store);
    }
}

static void memory_rounds_stop_at_min_rows(void **state)
{
    (void)state;
    ebb_store *store = open_store("{eviction: {action: drop, " MEMORY
                                  ", expire: {ttl: 500 steps}}, tables: [{name: cold, dim: "
                                  "64, eviction: {min_rows: 1500}}, {name: small, dim: 64, "
                                  "eviction: {min_rows: 500}}, {name: "
                                  "other, dim: 64}]}",
                                  1200);
    use_rows(store, "small", 0, 200, 0);
    for (uint64_t step = 0; step < 80; step++) {
        use_rows(store, step < 40 ? "cold" : "other", step * 100, 100, 0);
        step_at(store, 0);
    }
    assert_ok(ebb_evict(store));
    assert_at_target(store, 1200);
    assert_int_equal(in_memory(store, "small"), 200);
    assert_int_equal(in_memory(store, "cold"), 1500);
    assert_int_equal(count_found(store, "cold", 2500, 1500), 1500);

    /* `expire` knows no floor. */
    for (int step = 0; step < 501; step++) step_at(store, 0);
    assert_ok(ebb_evict(store));
    assert_int_equal(in_memory(store, "cold") + in_memory(store, "small"), 0);
    close_store(store);
}

static void an_emergency_spills_past_min_rows_only_if_it_must(void **state)
{
    (void)state;
    if (SANITIZED) skip();
    for (int is_too_high = 0; is_too_high < 2; is_too_high++) {
        ebb_store *store =
            open_store("{memory: {limit: %ld B}, tables: [{name: t, dim: 256}, {name: "
                       "floored, dim: 256, eviction: {min_rows: %d}}]}",
                       (long)(resident_bytes() + 40 * MIB), is_too_high ? 1000000 : 8000);
        use_rows(store, "floored", 0, is_too_high ? 70000 : 8000, 0);
        step_at(store, 0);
        use_rows(store, "t", 0, is_too_high ? 0 : 40000, 0);
        assert_true(stats_of(store).emergencies > 0);
        assert_int_equal(stats_of_table(store, "floored").spilled > 0, is_too_high);
        close_store(store);
    }
}

enum { MANY = 40 };

static ebb_store *open_many(const char *triggers)
{
    text yaml = {0};
    text_append(&yaml,
                "eviction: {action: drop, check_interval: 50, spread: 12, triggers: "
                "{FREE_MEM: off, %s}}\ntables:\n",
                triggers);
    for (int t = 0; t < MANY; t++) text_append(&yaml, "- {name: t%d, dim: 16}\n", t);
    char *config;
    assert_ok(text_finish(&yaml, &config));
    ebb_store *store = open_store("%s", config);
    free(config);
    return store;
}

/* The work for each table is staggered, which must not change what a round comes to. */
static void many_tables_all_reach_their_cut_off(void **state)
{
    (void)state;
    for (int by_count = 0; by_count < 2; by_count++) {
        ebb_store *store = open_many(by_count ? "ID_COUNT: {above: 900, target: 600}"
                                              : "MEM_UTIL: {above: 4400KiB, target: 3MiB}");
        char names[MANY][16];
        for (int t = 0; t < MANY; t++) (void)snprintf(names[t], sizeof names[t], "t%d", t);
        for (uint64_t step = 0; step < 10; step++) {
            for (int t = 0; t < MANY; t++) use_rows(store, names[t], step * 100, 100, 0);
            step_at(store, 0);
        }
        while (!stats_of(store).rounds || stats_of(store).round_active) step_at(store, 0);
        assert_int_equal(stats_of(store).rounds, 1);
        for (int t = 0; t < MANY; t++) {
            assert_in_range(in_memory(store, names[t]), by_count ? 600 : 500, by_count ? 600 : 750);
            assert_int_equal(count_found(store, names[t], 0, 200), 0);
            assert_int_equal(count_found(store, names[t], 500, 500), 500);
        }
        close_store(store);
    }
}

/* Rows come in the order of their hashes, from a narrow range, as `export` gives a large table's.
 */
static void crowded_hashes_meet_their_targets_too(void **state)
{
    (void)state;
    enum { STEPS = 100, BATCH = 300 };
    for (int by_count = 0; by_count < 2; by_count++) {
        ebb_store *store = open_store("{eviction: {action: drop, triggers: {FREE_MEM: off, %s}}, "
                                      "tables: [{name: t, dim: 16}]}",
                                      by_count ? "ID_COUNT: {above: 1M, target: 20k}"
                                               : "MEM_UTIL: {above: 1GiB, target: 2210KiB}");
        uint64_t ids[STEPS][BATCH], seed = 1, hash = UINT64_MAX / 100 * 51;
        for (size_t step = 0; step < STEPS; step++) {
            for (size_t i = 0; i < BATCH; i++)
                ids[step][i] = id_of_hash(hash += random_below(&seed, UINT64_MAX / 1500000));
            train_ids(store, "t", ids[step], BATCH);
            step_at(store, 0);
        }
        assert_ok(ebb_evict(store));
        if (by_count) assert_in_range(in_memory(store, "t"), 19000, 21000);
        if (!by_count) assert_at_target(store, 2210);
        for (size_t i = 0; i < BATCH; i++) {
            assert_int_equal(count_found(store, "t", ids[25][i], 1), 0);
            assert_int_equal(count_found(store, "t", ids[43][i], 1), 1);
        }
        close_store(store);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_emergency_spills_past_min_rows_only_if_it_must),
        cmocka_unit_test(the_oldest_steps_go_from_whichever_table_has_them),
        cmocka_unit_test(counts_and_scores_compete_for_each_byte),
        cmocka_unit_test(a_hot_table_of_another_order_loses_none),
        cmocka_unit_test(memory_rounds_stop_at_min_rows),
        cmocka_unit_test(many_tables_all_reach_their_cut_off),
        cmocka_unit_test(crowded_hashes_meet_their_targets_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
