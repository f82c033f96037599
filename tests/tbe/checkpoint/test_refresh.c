/* After a refresh, a reader's cache gives what a fresh open would, and is still warm. */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <stdatomic.h>

#define READER(folder, ...) AT(.path = (folder), .readonly = true, __VA_ARGS__)

static const char *const tables[] = {"user", "item", "tag"};

static void refresh_to(ebb_store *reader, uint64_t step)
{
    uint64_t served = 0;
    ebb_refresh_options options = {.size = sizeof options, .step = &step};
    assert_ok(ebb_refresh_with(reader, &options, &served));
    assert_int_equal(served, step);
}

static uint64_t look_up(ebb_store *store, const char *table, uint64_t first, size_t count)
{
    simple_call call = call_of_range(store, table, first, count);
    assert_ok(ebb_lookup(store, &call.input, &call.output));
    uint64_t digest = digest_bytes(0, call.output.pooled, call.output.pooled_len * sizeof(float));
    call_free(&call);
    return digest;
}

static uint64_t look_up_all(ebb_store *store)
{
    uint64_t digest = 0;
    for (size_t t = 0; t < COUNT_OF(tables); t++)
        digest = hash_combine(digest, look_up(store, tables[t], 0, JOB_IDS));
    return digest;
}

/* ---- Any checkpoint to any other ---- */

enum { TURNS = 5, RUNS = 4 };

typedef struct history {
    const char *path, *routing;
    uint64_t seed;
    uint64_t steps[RUNS * TURNS];
    size_t count;
} history;

/* Rows are trained, erased, expired on disk and collected. Each run goes back a little, so that it
 * gives the same addresses to other rows. */
static void write_history(const ebb_comm *comm, void *context)
{
    history *past = context;
    uint64_t seed = past->seed + past->count, ids[40];
    size_t first = past->count;
    ebb_store *store = open_store_with(
        AT(.path = past->path, .comm = comm, .step = first ? &past->steps[first - 2] : NULL),
        JOB_TABLES "keep_checkpoints: 99\nrouting: %s\n" EVICTING(", expire: {ttl: 12 steps}"),
        past->routing);
    for (size_t turn = 0; turn < TURNS; turn++) {
        uint64_t kind = random_below(&seed, 5);
        for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = random_below(&seed, 300);
        /* Steps never repeat, so no checkpoint replaces another. */
        while (stats_of(store).step < 5 * (first + turn)) step_at(store, job_clock(store));
        job_train(store, kind ? 1 : 4);
        erase_own(store, tables[turn % 3], ids, COUNT_OF(ids));
        if (kind == 1) assert_ok(ebb_compact(store));
        uint64_t step = checkpoint(store);
        if (comm->rank == 0) past->steps[past->count++] = step;
    }
    close_store(store);
}

static void wander(const ebb_comm *comm, void *context)
{
    const history *past = context;
    uint64_t seed = past->seed;
    size_t at = 0;
    ebb_store *reader = open_store_with(READER(past->path, .comm = comm), "threads: 1");
    for (size_t move = 0; move < (long_tests() ? 10 : 1) * (past->count + 6); move++) {
        at = move < past->count ? move : random_below(&seed, past->count);
        refresh_to(reader, past->steps[at]);
        ebb_store *fresh =
            open_store_with(READER(past->path, .step = &past->steps[at]), "threads: 1");
        assert_int_equal(look_up_all(reader), look_up_all(fresh));
        close_store(fresh);
    }
    assert_true(job_rows_in_memory(reader));
    ebb_refresh_options options = {.size = sizeof options, .step = &(uint64_t){9999}};
    assert_refused(ebb_refresh_with(reader, &options, NULL), EBB_NOT_FOUND, "step 9999");
    assert_int_equal(stats_of(reader).step, past->steps[at]);
    close_store(reader);
}

static void it_moves_between_any_checkpoints(void **state)
{
    history past = {*state, "auto", .seed = 11};
    for (int run = 0; run < RUNS; run++) run_ranks(1 + run / 2, write_history, &past);
    run_ranks(1, wander, &past);
    if (!SANITIZED) run_ranks(3, wander, &past);
}

static void shards_that_overlap_keep_their_order(void **state)
{
    history past = {*state, "caller", .seed = 12};
    run_ranks(2, write_history, &past);
    run_ranks(1, wander, &past);
}

static void it_moves_between_the_formats(void **state)
{
    copy_tree(FIXTURES "/format-1", *state);
    ebb_store *reader = open_store_with(READER(*state), "{}");
    uint64_t before = look_up(reader, "t0", 0, 100);
    ebb_store *trainer = open_store_with(AT(.path = *state), FIXTURE_TABLES);
    fill_rows(trainer, "t0", 3, 0, 50, 7);
    step_at(trainer, 2000);
    refresh_to(reader, checkpoint(trainer));
    assert_int_equal(look_up(reader, "t0", 0, 100), look_up(trainer, "t0", 0, 100));
    refresh_to(reader, FIXTURE_STEP);
    assert_int_equal(look_up(reader, "t0", 0, 100), before);
    close_store(reader);
    close_store(trainer);
}

/* ---- Warmth ---- */

enum { ROWS = 40000, DIM = 64, SPAN = 100 };

static _Atomic uint64_t read_calls;

static int count_reads(const io_call *call)
{
    read_calls += call->kind <= IO_READ_AT;
    return 0;
}

static void the_cache_stays_warm_and_little_is_read(void **state)
{
    ebb_store *trainer = open_store_with(
        AT(.path = *state), "tables: [{name: t, dim: 64, eviction: {expire: {ttl: 2 steps}}}]");
    fill_rows(trainer, "t", DIM, ROWS, SPAN, 1);
    step_at(trainer, 0);
    step_at(trainer, 0);
    fill_rows(trainer, "t", DIM, 0, ROWS, 2);
    checkpoint(trainer);
    io_watch(*state, count_reads);
    ebb_store *reader = open_store_with(READER(*state), "{}");
    uint64_t reads_to_open = read_calls;
    io_watch(NULL, NULL);

    fill_rows(trainer, "t", DIM, 1000, ROWS / 100, 3);
    ebb_erase_options unpurged = {sizeof unpurged, .no_purge = true};
    assert_ok(ebb_erase_with(trainer, "t", (uint64_t[]){5, 1005}, 2, &unpurged, NULL));
    step_at(trainer, 0);
    step_at(trainer, 0);
    assert_ok(ebb_evict(trainer));
    assert_int_equal(count_found(trainer, "t", 0, ROWS + SPAN), ROWS - 2);
    uint64_t step = checkpoint(trainer);
    read_calls = 0;
    io_watch(*state, count_reads);
    refresh_to(reader, step);
    io_watch(NULL, NULL);
    print_message("%d reads, and %d to open\n", (int)read_calls, (int)reads_to_open);
    assert_true(read_calls < reads_to_open / 2 || getenv("EBBKV_FAST_READS"));

    assert_int_equal(look_up(reader, "t", 0, ROWS + SPAN), look_up(trainer, "t", 0, ROWS + SPAN));
    ebb_table_stats stats = stats_of_table(reader, "t");
    assert_int_equal(stats.rows_in_memory, ROWS - 2);
    assert_int_equal(stats.disk_reads, 0);
    close_store(reader);
    close_store(trainer);
}

static void a_full_cache_keeps_its_hot_rows_when_all_change(void **state)
{
    enum { HOT = 2000, BUDGET = 4 * MIB };
    ebb_store *trainer = open_store_with(AT(.path = *state), "tables: [{name: t, dim: 64}]");
    fill_rows(trainer, "t", DIM, 0, ROWS, 1);
    checkpoint(trainer);
    ebb_store *reader =
        open_store_with(READER(*state), "eviction: {triggers: {MEM_UTIL: {above: %dB}}}", BUDGET);
    for (uint64_t first = ROWS / 2; first;) look_up(reader, "t", first -= SPAN, SPAN);
    uint64_t cached = stats_of_table(reader, "t").rows_in_memory;

    fill_rows(trainer, "t", DIM, 0, ROWS, 2);
    step_at(trainer, 0);
    refresh_to(reader, checkpoint(trainer));
    ebb_table_stats before = stats_of_table(reader, "t");
    assert_in_range(before.rows_in_memory, cached / 2, cached - 1);
    assert_int_equal(look_up(reader, "t", 0, HOT), look_up(trainer, "t", 0, HOT));
    assert_int_equal(stats_of_table(reader, "t").disk_reads, before.disk_reads);
    assert_int_equal(look_up(reader, "t", 0, ROWS), look_up(trainer, "t", 0, ROWS));
    close_store(reader);
    close_store(trainer);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(it_moves_between_any_checkpoints),
        FOLDER_TEST(shards_that_overlap_keep_their_order),
        FOLDER_TEST(it_moves_between_the_formats),
        FOLDER_TEST(the_cache_stays_warm_and_little_is_read),
        FOLDER_TEST(a_full_cache_keeps_its_hot_rows_when_all_change),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
