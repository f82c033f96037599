#include "tests/support/mpi/world.h"

#include "tests/support/process.h"
#include "tests/tbe/api/scenario.h"

#include <math.h>
#include <string.h>

enum { DIM = 8, BATCH = 200, IDS = 1000 };

static void routed_calls_agree_with_the_model_whatever_spills_and_threads(void **state)
{
    (void)state;
    int calls = long_tests() ? 3000 : SANITIZED ? 100 : 300;
    scenario plan = {(uint64_t)ranks, calls, OPTIMIZERS, 1, "{}", world};
    scenario_result unevicted = scenario_run(&plan);
    plan.eviction = HEAVY_SPILLING;
    plan.threads = 2 + 5 * (rank % 2);
    scenario_result spilled = scenario_run(&plan);
    assert_true(spilled.disk_reads > 0);
    assert_int_equal(spilled.digest, unevicted.digest);
}

#define SUMMING "gradient_reduce: sum, optimizer: {lr: 0.1}, tables: [{name: t, dim: 8}]"

static void assert_own_rows_match(ebb_store *sharded, ebb_store *whole, double tolerance)
{
    uint64_t ids[IDS / 10], next = 0;
    take_ids_of(sharded, rank, &next, ids, COUNT_OF(ids));
    float values[2][COUNT_OF(ids) * DIM], counts[2][COUNT_OF(ids)];
    for (int i = 0; i < 2; i++) {
        ebb_rows rows = {.size = sizeof rows, .values = values[i], .counts = counts[i]};
        assert_ok(ebb_read(i ? whole : sharded, "t", ids, COUNT_OF(ids), &rows));
    }
    assert_memory_equal(counts[0], counts[1], sizeof counts[0]);
    for (size_t i = 0; i < COUNT_OF(values[0]); i++)
        assert_true(fabsf(values[0][i] - values[1][i]) <= tolerance);
    assert_int_equal(sum_over_ranks(contents_of(sharded, "t").rows), contents_of(whole, "t").rows);
}

static void several_ranks_agree_with_one(void **state)
{
    (void)state;
    ebb_store *sharded = open_together("{" SUMMING "}"), *whole = open_store("{" SUMMING "}");
    size_t global = (size_t)ranks * BATCH;
    uint64_t seed = 1, *ids = id_range(0, global);
    for (int step = 0; step < 40; step++) {
        for (size_t i = 0; i < global; i++) ids[i] = random_below(&seed, IDS);
        train_ids(whole, "t", ids, global);
        train_ids(sharded, "t", ids + (size_t)rank * BATCH, BATCH);
        step_at(whole, 0);
        step_at(sharded, 0);
    }
    assert_own_rows_match(sharded, whole, 1e-5);
    free(ids);
    close_store(whole);
    assert_ok(ebb_close(sharded, true));
}

/* No gradient travels, so none is averaged, and the ranks may make different numbers of calls. */
static void ids_that_the_caller_routes_stay_on_their_rank(void **state)
{
    (void)state;
    ebb_store *store = open_together("{routing: caller, tables: [{name: t, dim: 8}]}");
    ebb_store *alone = open_store("{tables: [{name: t, dim: 8}]}");
    for (int step = 0; step < 5; step++) {
        for (int call = 0; call <= rank; call++)
            assert_int_equal(train_range(store, "t", 0, IDS), train_range(alone, "t", 0, IDS));
        step_at(store, 0);
        step_at(alone, 0);
    }
    assert_int_equal(contents_of(store, "t").digest, contents_of(alone, "t").digest);
    close_store(alone);
    assert_ok(ebb_close(store, true));
}

static void a_rank_that_is_out_of_data_feeds_empty_batches(void **state)
{
    (void)state;
    ebb_store *sharded = open_together("{" SUMMING "}"), *whole = open_store("{" SUMMING "}");
    for (int busy = 0; busy <= ranks; busy++) {
        uint64_t output = train_range(sharded, "t", 0, rank == busy ? IDS : 0);
        uint64_t expected = train_range(whole, "t", 0, busy < ranks ? IDS : 0);
        if (rank == busy) assert_int_equal(output, expected);
    }
    assert_own_rows_match(sharded, whole, 0);
    close_store(whole);
    assert_ok(ebb_close(sharded, true));
}

static int exchanges;
static __typeof__(world->all_to_all) real_exchange;

static int count_exchange(void *context, int channel, const void *send, const uint64_t *send_bytes,
                          void *receive, const uint64_t *receive_bytes)
{
    exchanges++;
    return real_exchange(context, channel, send, send_bytes, receive, receive_bytes);
}

#define THREE_DIMS "{tables: [{name: a, dim: 8}, {name: b, dim: 3}, {name: c, dim: 64}]}"

/* One bag of each table, whose output is also its gradient. */
static void train_three(ebb_store *store, uint64_t *seed, size_t bag, bool sums_between)
{
    uint64_t *ids = id_range(0, 3 * bag);
    for (size_t i = 0; i < 3 * bag; i++) ids[i] = random_below(seed, 100000);
    int64_t offsets[] = {0, (int64_t)bag, 2 * (int64_t)bag, 3 * (int64_t)bag}, sum = 1;
    float pooled[8 + 3 + 64];
    ebb_input input = {sizeof input, ids, 3 * bag, offsets, .num_offsets = COUNT_OF(offsets)};
    ebb_output output = {sizeof output, pooled, .pooled_len = COUNT_OF(pooled)};
    ebb_gradient gradient = {sizeof gradient, .pooled = pooled, .pooled_len = COUNT_OF(pooled)};
    assert_ok(ebb_forward(store, &input, &output, &gradient.batch));
    if (sums_between) assert_ok(ebb_all_reduce(store, &sum, 1));
    assert_int_equal(sum, sums_between ? ranks : 1);
    assert_ok(ebb_backward(store, &gradient, 1, 1));
    free(ids);
}

static void a_steady_step_makes_four_exchanges_whatever_its_dims(void **state)
{
    (void)state;
    ebb_comm counting = *world;
    real_exchange = world->all_to_all;
    counting.all_to_all = count_exchange;
    ebb_store *store = open_store_with(&(ebb_open_options){.comm = &counting}, THREE_DIMS);
    uint64_t seed = (uint64_t)rank;
    for (int step = 0; step < 40; step++) {
        exchanges = 0;
        train_three(store, &seed, 2000 + random_below(&seed, 100), false);
        step_at(store, 0);
        if (step > 0) assert_int_equal(exchanges, 4);
    }
    assert_ok(ebb_close(store, true));
}

/* Batches that leap in size, and other calls before a backward, defeat the guesses at both. */
static void wrong_guesses_at_an_exchange_s_size_change_no_bit(void **state)
{
    (void)state;
    uint64_t digests[2] = {0};
    for (int disturbed = 0; disturbed < 2; disturbed++) {
        ebb_store *store = open_together(THREE_DIMS);
        uint64_t seed = (uint64_t)rank, shared = 7;
        for (int step = 0; step < 120; step++) {
            bool sums = random_below(&shared, 3) == 0;
            size_t bag = step == 5 && rank == 1 ? 50000 : random_below(&seed, 4) * 100;
            train_three(store, &seed, bag, disturbed && sums);
        }
        for (const char *const *table = (const char *const[]){"a", "b", "c", NULL}; *table; table++)
            digests[disturbed] += contents_of(store, *table).digest;
        assert_ok(ebb_close(store, true));
    }
    assert_int_equal(digests[1], digests[0]);
}

/* A small budget makes the pieces small. Each rank has another number of them, and the last none.
 */
static void a_lookup_in_pieces_has_the_bits_of_a_whole_one(void **state)
{
    (void)state;
    enum { FEATURES = 4, BAGS = 40, ROWS = 3000, MOST_IDS = 100000, WIDTH = 64 + 64 + 3 };
#define PIECED                                                                                     \
    "threads: 2, tables: [{name: a, dim: 64, features: [a, {name: mean, pooling: mean}]}, "        \
    "{name: b, dim: 3, features: [{name: bare, pooling: none}, b]}]"
    ebb_store *stores[] = {
        open_together("{eviction: {triggers: {MEM_UTIL: {above: 1MiB, target: 200KiB}}}, " PIECED
                      "}"),
        open_store("{" PIECED "}")};
    uint64_t seed = (uint64_t)rank + 1, *ids = id_range(0, MOST_IDS);
    int64_t offsets[FEATURES * BAGS + 1] = {0};
    for (size_t bag = 0; rank + 1 < ranks && bag < FEATURES * BAGS; bag++) {
        uint64_t longest = bag % 13 == 5 ? 7000 : bag % 3 ? 60 : 1;
        offsets[bag + 1] = offsets[bag] + (int64_t)random_below(&seed, longest);
    }
    float *weights = zeroed(MOST_IDS, sizeof(float));
    for (size_t i = 0; i < MOST_IDS; i++) {
        ids[i] = random_below(&seed, ROWS + ROWS / 10);
        weights[i] = random_float(&seed);
    }
    uint64_t digests[2][2];
    for (size_t s = 0; s < COUNT_OF(stores); s++) {
        for (size_t t = 0; t < 2; t++) {
            simple_call call = call_of_range(stores[s], t ? "b" : "a", 0, ROWS);
            assert_ok(call_forward(&call, stores[s]));
            assert_ok(ebb_release(stores[s], call.gradient.batch));
            call_free(&call);
        }
        assert_ok(ebb_evict(stores[s]));
        for (int weighted = 0; weighted < 2; weighted++) {
            float pooled[BAGS * WIDTH], *bare = zeroed(MOST_IDS, 3 * sizeof(float));
            memset(pooled, (int)s + 1, sizeof pooled);
            ebb_input input = {sizeof input,
                               ids,
                               (size_t)offsets[FEATURES * BAGS],
                               offsets,
                               COUNT_OF(offsets),
                               .weights = weighted ? weights : NULL};
            ebb_output output = {sizeof output, pooled, COUNT_OF(pooled),
                                 (float *[FEATURES]){[2] = bare}};
            assert_ok(ebb_lookup(stores[s], &input, &output));
            digests[s][weighted] = digest_bytes(digest_bytes(0, pooled, sizeof pooled), bare,
                                                sizeof(float) * 3 * MOST_IDS);
            free(bare);
        }
    }
    assert_memory_equal(digests[0], digests[1], sizeof digests[0]);
    assert_true(sum_over_ranks(stats_of_table(stores[0], "a").disk_reads) > 0);
    free(ids);
    free(weights);
    close_store(stores[1]);
    assert_ok(ebb_close(stores[0], true));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ALL_RANKS(routed_calls_agree_with_the_model_whatever_spills_and_threads),
        ON_ALL_RANKS(several_ranks_agree_with_one),
        ON_ALL_RANKS(ids_that_the_caller_routes_stay_on_their_rank),
        ON_ALL_RANKS(a_rank_that_is_out_of_data_feeds_empty_batches),
        ON_ALL_RANKS(a_steady_step_makes_four_exchanges_whatever_its_dims),
        ON_ALL_RANKS(wrong_guesses_at_an_exchange_s_size_change_no_bit),
        ON_ALL_RANKS(a_lookup_in_pieces_has_the_bits_of_a_whole_one),
    };
    return run_in_world(tests);
}
