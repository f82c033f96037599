/* Readonly stores, beside a live trainer. */
#include "kvstore/base/clock.h"
#include "tests/tbe/checkpoint/job.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

#define READER(folder) AT(.path = (folder), .readonly = true)

enum { ROWS = 1500, DIM = 8, CALL_IDS = 64, REFRESHES = 20, LOOKUP_THREADS = 4 };

/* In the checkpoint at step s, every weight of both tables is s. */
#define TWO_TABLES "threads: 1\ntables: [{name: a, dim: 8}, {name: b, dim: 8, dtype: fp16}]\n"

static void publish(ebb_store *trainer)
{
    float step = (float)stats_of(trainer).step + 1;
    fill_rows(trainer, "a", DIM, 0, ROWS, step);
    fill_rows(trainer, "b", DIM, 0, ROWS, step);
    step_at(trainer, 0);
    checkpoint(trainer);
}

typedef struct service {
    ebb_store *trainer, *reader;
    atomic_bool done;
    _Atomic uint64_t seeds, served, lookups;
} service;

static void *keep_publishing(void *argument)
{
    service *all = argument;
    while (!all->done) publish(all->trainer);
    return NULL;
}

static void *keep_looking_up(void *argument)
{
    service *all = argument;
    uint64_t seed = ++all->seeds;
    uint64_t ids[2 * CALL_IDS];
    int64_t offsets[2 * CALL_IDS + 1];
    float pooled[2 * CALL_IDS * DIM];
    for (size_t i = 0; i < COUNT_OF(offsets); i++) offsets[i] = (int64_t)i;
    ebb_input input = {.size = sizeof input,
                       .ids = ids,
                       .num_ids = COUNT_OF(ids),
                       .offsets = offsets,
                       .num_offsets = COUNT_OF(offsets)};
    ebb_output output = {.size = sizeof output, .pooled = pooled, .pooled_len = COUNT_OF(pooled)};
    for (float last = 1; !all->done; all->lookups++) {
        for (size_t i = 0; i < COUNT_OF(ids); i++)
            ids[i] = random_below(&seed, random_below(&seed, ROWS) + 1);
        float least = fmaxf(last, (float)all->served);
        assert_ok(ebb_lookup(all->reader, &input, &output));
        last = pooled[0];
        assert_true(last >= least);
        for (size_t i = 0; i < COUNT_OF(pooled); i++) assert_true(pooled[i] == last);
    }
    return NULL;
}

static void each_lookup_sees_one_checkpoint(void **state)
{
    service all = {.trainer =
                       open_store_with(AT(.path = *state), TWO_TABLES "keep_checkpoints: 1")};
    publish(all.trainer);
    all.reader = open_store_with(READER(*state), "eviction: {triggers: {ID_COUNT: {above: 600}}}");
    pthread_t threads[LOOKUP_THREADS + 1];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(
            pthread_create(&threads[i], NULL, i ? keep_looking_up : keep_publishing, &all), 0);

    all.served = 1;
    for (int moves = 0; moves < REFRESHES;) {
        for (uint64_t before = all.lookups; all.lookups < before + 20;) sleep_seconds(0.001);
        uint64_t step = 0;
        assert_ok(ebb_refresh(all.reader, &step));
        moves += step > all.served;
        all.served = step;
    }
    all.done = true;
    for (size_t i = 0; i < COUNT_OF(threads); i++) pthread_join(threads[i], NULL);
    ebb_table_stats stats = stats_of_table(all.reader, "a");
    assert_true(stats.memory_hits > 0 && stats.disk_reads > 0 && stats.unknown == 0);
    close_store(all.reader);
    close_store(all.trainer);
}

static void pruning_does_not_break_a_reader(void **state)
{
    ebb_store *trainer =
        open_store_with(AT(.path = *state), JOB_TABLES SPILLING "keep_checkpoints: 1");
    job_train(trainer, 10);
    checkpoint(trainer);
    ebb_store *reader = open_store_with(READER(*state), "{}");
    job_train(trainer, 10);
    assert_ok(ebb_close(trainer, true));
    assert_string_equal(listed_steps(reader).chars, "20");
    assert_ok(folder_remove(path_of("%s/checkpoints", (char *)*state).chars));
    assert_refused(ebb_refresh(reader, NULL), EBB_NOT_FOUND, "no checkpoint");
    assert_contents(job_contents(reader), job_reference(10));
    close_store(reader);
}

static void refresh_follows_a_run_that_started_over(void **state)
{
    ebb_store *reader = NULL;
    for (int run = 1; run <= 2; run++) {
        assert_ok(folder_remove(path_of("%s/checkpoints", (char *)*state).chars));
        ebb_store *trainer = open_store_with(AT(.path = *state), TWO_TABLES);
        fill_rows(trainer, "a", DIM, 0, 10, (float)run);
        table_contents written = job_contents(trainer);
        assert_ok(ebb_close(trainer, true));
        if (!reader) reader = open_store_with(READER(*state), "{}");
        assert_ok(ebb_refresh(reader, NULL));
        assert_contents(job_contents(reader), written);
    }
    close_store(reader);
}

static void a_reader_picks_its_tables_and_changes_nothing(void **state)
{
    ebb_store *reader;
    assert_refused(try_open(&reader, READER(*state), "{}"), EBB_NOT_FOUND, "has no checkpoint");
    assert_int_equal(count_entries(*state), 0);
    ebb_store *trainer = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
    job_train(trainer, 10);
    checkpoint(trainer);
    assert_refused(ebb_refresh(trainer, NULL), EBB_BAD_STATE, "readonly");
    assert_refused(try_open(&reader, READER(*state), "tables: [{name: other, dim: 1}]"),
                   EBB_INCOMPATIBLE, "no table \"other\"");

    reader = open_store_with(READER(*state), "tables: [" TAG_TABLE "]");
    assert_contents(contents_of(reader, "tag"), contents_of(trainer, "tag"));
    simple_call calls[] = {call_of_range(reader, "tag", 0, JOB_IDS),
                           call_of_range(trainer, "tag", 0, JOB_IDS)};
    assert_ok(ebb_lookup(trainer, &calls[1].input, &calls[1].output));
    for (int pass = 0; pass < 2; pass++) {
        assert_ok(ebb_prefetch(reader, &calls[0].input));
        assert_ok(ebb_lookup(reader, &calls[0].input, &calls[0].output));
        assert_memory_equal(calls[0].output.pooled, calls[1].output.pooled,
                            calls[0].output.pooled_len * sizeof(float));
    }
    assert_refused(call_forward(&calls[0], reader), EBB_BAD_STATE, "readonly");
    assert_refused(ebb_step(reader, NULL, NULL), EBB_BAD_STATE, "readonly");
    assert_refused(ebb_erase(reader, "tag", NULL, 0), EBB_BAD_STATE, "readonly");
    assert_refused(ebb_checkpoint(reader, NULL, NULL), EBB_BAD_STATE, "readonly");
    assert_ok(ebb_close(reader, true));
    assert_string_equal(listed_steps(trainer).chars, "10");
    for (size_t i = 0; i < COUNT_OF(calls); i++) call_free(&calls[i]);
    close_store(trainer);
}

static void look_up_range(ebb_store *reader, uint64_t first, size_t count)
{
    simple_call call = call_of_range(reader, "t", first, count);
    assert_ok(ebb_lookup(reader, &call.input, &call.output));
    for (size_t i = 0; i < call.output.pooled_len; i += 100)
        assert_true(call.output.pooled[i] == 3);
    call_free(&call);
}

static void the_cache_stays_in_budget_and_keeps_hot_rows(void **state)
{
    enum { WIDE_ROWS = 16000, SPAN = 50 };
    const char *table = "tables: [{name: t, dim: 256, eviction: {action: keep}}]\n";
    ebb_store *store = open_store_with(AT(.path = *state), "%s", table);
    fill_rows(store, "t", 256, 0, WIDE_ROWS, 3);
    assert_ok(ebb_close(store, true));

    for (int inherits = 0; inherits < 2; inherits++) {
        store = open_store_with(READER(*state), "%seviction: {triggers: {MEM_UTIL: {above: 4MiB}}}",
                                inherits ? "" : table);
        uint64_t hot_reads = 0;
        for (uint64_t first = 0; first < WIDE_ROWS; first += SPAN) {
            look_up_range(store, first, SPAN);
            assert_in_range(stats_of(store).store_bytes, MIB, 4 * MIB);
            uint64_t before = stats_of_table(store, "t").disk_reads;
            look_up_range(store, 0, SPAN);
            hot_reads += stats_of_table(store, "t").disk_reads - before;
        }
        /* Once for each time that the cache turns over. */
        assert_in_range(hot_reads, 0, 10 * SPAN);
        close_store(store);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(each_lookup_sees_one_checkpoint),
        FOLDER_TEST(pruning_does_not_break_a_reader),
        FOLDER_TEST(refresh_follows_a_run_that_started_over),
        FOLDER_TEST(a_reader_picks_its_tables_and_changes_nothing),
        FOLDER_TEST(the_cache_stays_in_budget_and_keeps_hot_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
