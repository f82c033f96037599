/* The resident set, under a limit and after rounds. */
#include "kvstore/base/alloc.h"
#include "tests/eviction/overfill.h"
#include "tests/support/process.h"

#include <string.h>

enum { BATCH = 1000 };

static int start_afresh(void **state)
{
    (void)state;
    alloc_purge();
    logs_capture();
    return 0;
}

static void train_steps(ebb_store *store, uint64_t first, size_t rows)
{
    for (size_t done = 0; done < rows; done += BATCH) {
        train_range(store, "t", first + done, BATCH);
        step_at(store, 0);
    }
}

static void idle_steps(ebb_store *store, int steps)
{
    for (int step = 0; step < steps; step++) train_steps(store, 0, BATCH);
}

static void many_times_a_small_limit_goes_in(void **state)
{
    (void)state;
    overfill(NULL, 64 * MIB, long_tests() ? 20 : 5);
}

static void ten_times_a_larger_limit_goes_in(void **state)
{
    (void)state;
    if (!long_tests()) skip();
    overfill(NULL, 256 * MIB, 10);
    alloc_purge();
    overfill(NULL, 512 * MIB, 10);
}

static void assert_returned(int64_t resident_before, uint64_t freed)
{
    int64_t fallen = resident_before - resident_bytes();
    print_message("%.1f%% of %.1f MiB left the resident set\n",
                  100 * (double)fallen / (double)freed, (double)freed / MIB);
    assert_true((double)fallen >= 0.9 * (double)freed);
}

/* Every second row is used again, so that the others leave holes all over the slabs. */
static void evict_every_second_row(const char *action, int spread)
{
    enum { ROWS = 800 * BATCH };
    ebb_store *store =
        open_store("{memory: {limit: 1GiB}, eviction: {action: %s, check_interval: 1300, spread: "
                   "%d, triggers: "
                   "{ID_COUNT: {above: %d, target: %d}}}, tables: [{name: t, dim: 64}]}",
                   action, spread, ROWS - 1, ROWS / 2);
    train_steps(store, 0, ROWS);
    for (uint64_t first = 0; first < ROWS; first += 2 * BATCH) {
        uint64_t ids[BATCH];
        for (size_t i = 0; i < BATCH; i++) ids[i] = first + 2 * i;
        train_ids(store, "t", ids, BATCH);
        step_at(store, 0);
    }
    int64_t before = resident_bytes();
    if (spread == 1) assert_ok(ebb_evict(store));
    while (!stats_of(store).rounds || stats_of(store).round_active) step_at(store, 0);

    ebb_round_stats round = stats_of_round(store, 0);
    assert_in_range(round.rows, ROWS / 100 * 49, ROWS / 100 * 51);
    assert_in_range(round.bytes_freed, round.rows * 256, round.rows * 320);
    assert_returned(before, round.bytes_freed);
    close_store(store);
}

static void what_a_round_drops_leaves_the_resident_set(void **state)
{
    (void)state;
    evict_every_second_row("drop", 1);
    evict_every_second_row("drop", 20);
}

static void what_a_round_spills_leaves_the_resident_set(void **state)
{
    (void)state;
    evict_every_second_row("spill", 20);
}

static void the_resident_set_follows_growth_and_eviction(void **state)
{
    (void)state;
    enum { HALF = 100 * BATCH };
    ebb_store *store = open_store("{eviction: {action: drop, triggers: {ID_COUNT: {above: 1M, "
                                  "target: %d}}}, tables: [{name: t, dim: 64}]}",
                                  HALF);
    train_steps(store, 0, HALF);
    int64_t at_half = resident_bytes();
    for (uint64_t cycle = 1; cycle <= 12; cycle++) {
        train_steps(store, cycle * HALF, HALF);
        assert_true(resident_bytes() > at_half + HALF * 256);
        assert_ok(ebb_evict(store));
        assert_true(resident_bytes() < at_half + (int64_t)(2 * MIB));
    }
    close_store(store);
}

static void a_neighbour_never_erases_a_model(void **state)
{
    (void)state;
    enum { ROWS = 200 * BATCH };
    ebb_store *store = open_with_room(200 * MIB, "{action: drop, check_interval: 10}");
    train_steps(store, 0, ROWS);
    idle_steps(store, 30);
    assert_int_equal(stats_of(store).rounds, 0);

    size_t taken = stats_of(store).free_bytes - 8 * MIB;
    void *neighbour = ballast_create(taken);
    idle_steps(store, 100);
    assert_true(stats_of_table(store, "t").spilled > ROWS / 4);
    assert_int_equal(stats_of_table(store, "t").dropped, 0);
    assert_true(logs_count(EBB_LOG_WARNING, "Other memory use, outside the store") > 0);
    ballast_free(neighbour, taken);

    idle_steps(store, 30);
    uint64_t rounds = stats_of(store).rounds;
    train_steps(store, 0, ROWS);
    ebb_table_stats recovered = stats_of_table(store, "t");
    assert_int_equal(recovered.inserts, ROWS);
    assert_int_equal(recovered.rows_in_memory, ROWS);
    train_steps(store, 0, ROWS);
    assert_int_equal(stats_of_table(store, "t").disk_reads, recovered.disk_reads);
    assert_int_equal(stats_of(store).rounds, rounds);
    close_store(store);
}

/* The rows that come back from disk fill memory, but they are no growth of the model. */
static void a_neighbour_never_erases_a_model_that_is_all_in_use(void **state)
{
    (void)state;
    enum { ROWS = 150 * BATCH };
    ebb_store *store = open_with_room(200 * MIB, "{action: drop, check_interval: 10}");
    for (int epoch = 0; epoch < 2; epoch++) train_steps(store, 0, ROWS);
    size_t taken = stats_of(store).free_bytes - 16 * MIB;
    void *neighbour = ballast_create(taken);
    for (int epoch = 0; epoch < 3; epoch++) train_steps(store, 0, ROWS);
    ballast_free(neighbour, taken);
    assert_true(stats_of_table(store, "t").disk_reads > ROWS / 2);
    assert_int_equal(stats_of_table(store, "t").dropped, 0);
    assert_int_equal(count_found(store, "t", 0, ROWS), ROWS);
    close_store(store);
}

static void a_growing_table_drops_its_own_growth(void **state)
{
    (void)state;
    ebb_store *store = open_with_room(64 * MIB, "{action: drop}");
    train_steps(store, 0, 2000 * BATCH);
    ebb_table_stats table = stats_of_table(store, "t");
    assert_in_range(table.dropped, 1700 * BATCH, 2000 * BATCH);
    assert_int_equal(table.spilled, 0);
    assert_int_equal(stats_of(store).emergencies, 0);
    assert_int_equal(logs_count(EBB_LOG_WARNING, ""), 0);
    close_store(store);
}

static void pressure_that_nothing_relieves_warns_and_then_passes(void **state)
{
    (void)state;
    enum { ROWS = 100 * BATCH };
    ebb_store *store = open_with_room(64 * MIB, "{action: keep, check_interval: 2}");
    train_steps(store, 0, ROWS);
    size_t taken = stats_of(store).free_bytes - 2 * MIB;
    void *neighbour = ballast_create(taken);
    idle_steps(store, 200);
    assert_in_range(logs_count(EBB_LOG_WARNING, "FREE_MEM cannot reach its target"), 6, 8);

    simple_call call = call_of_range(store, "t", ROWS, 20 * BATCH);
    table_contents before = contents_of(store, "t");
    assert_refused(call_train(&call, store), EBB_NO_MEMORY,
                   "The trainer or other programs take the most");
    assert_int_equal(contents_of(store, "t").digest, before.digest);
    assert_int_equal(stats_of(store).open_batches, 0);

    ballast_free(neighbour, taken);
    assert_ok(call_train(&call, store));
    call_free(&call);
    idle_steps(store, 20);
    uint64_t rounds = stats_of(store).rounds;
    logs_capture();
    idle_steps(store, 100);
    assert_int_equal(stats_of(store).rounds, rounds);
    assert_int_equal(logs_count(EBB_LOG_WARNING, ""), 0);
    assert_int_equal(stats_of_table(store, "t").rows_in_memory, ROWS + 20 * BATCH);
    close_store(store);
}

#define AFRESH(test) cmocka_unit_test_setup(test, start_afresh)

int main(int argc, char **argv)
{
    if (SANITIZED) return SKIPPED;
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        AFRESH(many_times_a_small_limit_goes_in),
        AFRESH(ten_times_a_larger_limit_goes_in),
        AFRESH(what_a_round_drops_leaves_the_resident_set),
        AFRESH(what_a_round_spills_leaves_the_resident_set),
        AFRESH(the_resident_set_follows_growth_and_eviction),
        AFRESH(a_neighbour_never_erases_a_model),
        AFRESH(a_neighbour_never_erases_a_model_that_is_all_in_use),
        AFRESH(a_growing_table_drops_its_own_growth),
        AFRESH(pressure_that_nothing_relieves_warns_and_then_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
