/* A lookup works in pieces. Its output must not show where they were cut. */
#include "tests/support/stores.h"

#include <string.h>

enum { DIM = 20, ROWS = 3000, UNKNOWN = 500, IDS = 6000, FEATURES = 3, MOST_BAGS = 700 };

/* MEM_UTIL makes a piece a few hundred ids long. */
#define TABLES(eviction)                                                                           \
    "{threads: %d, eviction: {triggers: {" eviction "}}, tables: [{name: t, dim: 20, features: "   \
    "[{name: sum}, {name: mean, pooling: mean}, {name: none, pooling: none}]}]}"

typedef struct random_call {
    uint64_t ids[IDS];
    float weights[IDS];
    int64_t offsets[FEATURES * MOST_BAGS + 1];
    ebb_input input;
} random_call;

typedef struct call_output {
    float pooled[MOST_BAGS * 2 * DIM], rows[IDS * DIM];
} call_output;

/* One bag in five takes a large share of the ids that are left. */
static void draw_call(random_call *call, uint64_t *seed, size_t bags, size_t most_ids)
{
    size_t count = 0;
    for (size_t bag = 0; bag < FEATURES * bags; bag++) {
        size_t left = most_ids - count, is_long = random_below(seed, MAX(5, bags / 2)) == 0;
        count += random_below(seed, 1 + (is_long ? left / 2 : MIN(left, 3)));
        call->offsets[bag + 1] = (int64_t)count;
    }
    for (size_t i = 0; i < count; i++) {
        call->ids[i] = random_below(seed, ROWS + UNKNOWN);
        call->weights[i] = (float)random_below(seed, 1000) / 333;
    }
    call->input = (ebb_input){sizeof(ebb_input),
                              call->ids,
                              count,
                              call->offsets,
                              FEATURES * bags + 1,
                              .weights = random_below(seed, 2) ? call->weights : NULL};
}

/* A forward pass that touches nothing pools each bag whole. */
static void run_call(ebb_store *store, ebb_input input, bool as_forward, call_output *result)
{
    memset(result, 0xff, sizeof *result);
    ebb_output output = {sizeof output, result->pooled,
                         (input.num_offsets - 1) / FEATURES * 2 * DIM,
                         (float *[FEATURES]){NULL, NULL, result->rows}};
    ebb_batch batch;
    input.no_touch = as_forward;
    assert_ok(as_forward ? ebb_forward(store, &input, &output, &batch)
                         : ebb_lookup(store, &input, &output));
    if (as_forward) assert_ok(ebb_release(store, batch));
}

static void pieces_give_the_bits_of_whole_bags_and_count_each_occurrence(void **state)
{
    (void)state;
    static random_call call;
    static call_output expected, actual;
    for (int threads = 1; threads <= 3; threads += 2) {
        ebb_store *whole = open_store(TABLES(""), 1);
        ebb_store *tiered =
            open_store(TABLES("ID_COUNT: {above: 1000}, MEM_UTIL: {above: 4MiB}"), threads);
        train_range(whole, "sum", 0, ROWS);
        train_range(tiered, "sum", 0, ROWS);
        assert_ok(ebb_evict(tiered));
        uint64_t seed = (uint64_t)threads;
        for (int turn = 0; turn < 60; turn++) {
            draw_call(&call, &seed, 1 + random_below(&seed, turn % 2 ? 4 : MOST_BAGS),
                      turn % 3 ? IDS : 40);
            size_t unknown = 0;
            for (size_t i = 0; i < call.input.num_ids; i++) unknown += call.ids[i] >= ROWS;
            run_call(whole, call.input, true, &expected);
            for (ebb_store **store = (ebb_store *[]){whole, tiered, NULL}; *store; store++) {
                ebb_table_stats before = stats_of_table(*store, "t");
                run_call(*store, call.input, false, &actual);
                ebb_table_stats after = stats_of_table(*store, "t");
                assert_memory_equal(&actual, &expected, sizeof actual);
                assert_int_equal(after.unknown - before.unknown, unknown);
                assert_int_equal(after.memory_hits - before.memory_hits + after.disk_reads -
                                     before.disk_reads,
                                 call.input.num_ids - unknown);
            }
        }
        assert_true(stats_of_table(tiered, "t").disk_reads > ROWS);
        close_store(whole);
        close_store(tiered);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pieces_give_the_bits_of_whole_bags_and_count_each_occurrence),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
