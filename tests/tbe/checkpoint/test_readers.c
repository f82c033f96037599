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
        assert_int_equal(hot_reads, 0);
        close_store(store);
    }
}

static void the_cache_holds_no_optimizer_state(void **state)
{
    const char *table = "tables: [{name: t, dim: 64, optimizer: {type: adam}}]";
    ebb_store *trainer = open_store_with(AT(.path = *state), "%s", table);
    train_range(trainer, "t", 0, 1000);
    checkpoint(trainer);
    ebb_store *reader = open_store_with(READER(*state), "{}");
    assert_int_equal(stats_of_table(reader, "t").rows_in_memory, 1000);
    assert_int_equal(stats_of_table(trainer, "t").row_bytes - stats_of_table(reader, "t").row_bytes,
                     sizeof(float[1000][2][64]));
    assert_contents(contents_of(reader, "t"), contents_of(trainer, "t"));
    close_store(reader);
    close_store(trainer);
}

/* ---- Against exact LRU ---- */

enum { ZIPF_ROWS = 100000, CACHED = ZIPF_ROWS / 10, NOT_CACHED = -1 };

/* A ring of the cached ids. Its head is the entry ZIPF_ROWS. */
typedef struct exact_lru {
    int32_t newer[ZIPF_ROWS + 1], older[ZIPF_ROWS + 1];
    int32_t count;
} exact_lru;

static void lru_remove(exact_lru *lru, int32_t id)
{
    lru->newer[lru->older[id]] = lru->newer[id];
    lru->older[lru->newer[id]] = lru->older[id];
    lru->newer[id] = NOT_CACHED;
    lru->count--;
}

static void lru_use(exact_lru *lru, int32_t id)
{
    if (lru->newer[id] != NOT_CACHED) lru_remove(lru, id);
    lru->older[id] = lru->older[ZIPF_ROWS];
    lru->newer[id] = ZIPF_ROWS;
    lru->older[ZIPF_ROWS] = lru->newer[lru->older[id]] = id;
    if (++lru->count > CACHED) lru_remove(lru, lru->newer[ZIPF_ROWS]);
}

static int32_t draw_zipf(const double *cumulative, uint64_t *seed)
{
    double point = (double)(random_next(seed) >> 11) * 0x1p-53 * cumulative[ZIPF_ROWS - 1];
    int32_t id = 0;
    for (int32_t left = ZIPF_ROWS; left > 1; left -= left / 2)
        id += cumulative[id + left / 2 - 1] <= point ? left / 2 : 0;
    return id;
}

static void the_hit_rate_is_that_of_lru(void **state)
{
    enum { LOOKUPS = 3000, IDS = 100 };
    if (SANITIZED && !long_tests()) skip();
    ebb_store *store = open_store_with(AT(.path = *state), "tables: [{name: t, dim: 4}]");
    fill_rows(store, "t", 4, 0, ZIPF_ROWS, 1);
    assert_ok(ebb_close(store, true));
    store =
        open_store_with(READER(*state), "eviction: {triggers: {ID_COUNT: {above: %d}}}", CACHED);

    double *cumulative = zeroed(ZIPF_ROWS, sizeof *cumulative), sum = 0;
    for (int id = 0; id < ZIPF_ROWS; id++) cumulative[id] = sum += pow(id + 1, -1.05);
    exact_lru *lru = memset(zeroed(1, sizeof *lru), NOT_CACHED, sizeof *lru);
    lru->newer[ZIPF_ROWS] = lru->older[ZIPF_ROWS] = ZIPF_ROWS;
    lru->count = 0;
    uint64_t seed = 3, ids[IDS], lru_reads = 0, reads_before = 0;
    for (int lookup = -LOOKUPS / 2; lookup < LOOKUPS; lookup++) {
        if (!lookup) reads_before = stats_of_table(store, "t").disk_reads;
        for (size_t i = 0; i < IDS; i++) {
            int32_t id = draw_zipf(cumulative, &seed);
            lru_reads += lookup >= 0 && lru->newer[id] == NOT_CACHED;
            lru_use(lru, id);
            ids[i] = (uint64_t)id;
        }
        simple_call call = call_of(store, "t", ids, IDS);
        assert_ok(ebb_lookup(store, &call.input, &call.output));
        call_free(&call);
    }
    ebb_table_stats stats = stats_of_table(store, "t");
    double rate = 1 - (double)(stats.disk_reads - reads_before) / (LOOKUPS * IDS);
    double lru_rate = 1 - (double)lru_reads / (LOOKUPS * IDS);
    print_message("hit rate %.4f, and exact LRU's %.4f\n", rate, lru_rate);
    assert_true(stats.rows_in_memory <= CACHED && rate > lru_rate - 0.02);
    free(lru);
    free(cumulative);
    close_store(store);
}

/* ---- A reader's settings ---- */

#define TRAINED                                                                                    \
    "threads: 1\noptimizer: {type: adam, lr: 0.5}\ntables:\n"                                      \
    "- {name: t, dim: 2, dtype: fp16, pooling: mean}\n"                                            \
    "- {name: u, dim: 3, features: [a, {name: b, pooling: none}]}\n"

/* Such as "t:mean a:sum". Use it in place. */
static file_path features_of(ebb_store *store)
{
    static const char *const poolings[] = {"sum", "mean", "none"};
    file_path all = {""};
    for (size_t f = 0; f < ebb_feature_count(store); f++) {
        ebb_feature_info info = {.size = sizeof info};
        assert_ok(ebb_feature_at(store, f, &info));
        all = path_of("%s%s%s:%s", all.chars, f ? " " : "", info.name, poolings[info.pooling]);
    }
    return all;
}

static void save_a_step(const char *path, const char *config)
{
    ebb_store *store = open_store_with(AT(.path = path), "%s", config);
    assert_ok(ebb_step(store, NULL, NULL));
    assert_ok(ebb_close(store, true));
}

static void a_reader_takes_the_settings_that_it_does_not_name(void **state)
{
    static const char *const cases[][2] = {
        {"[]", "t:mean a:sum b:none"},
        {"[{name: t, dim: 2}]", "t:mean"},
        {"[{name: u, dim: 3}, {name: t}]", "a:sum b:none t:mean"},
        {"[{name: t, pooling: sum}]", "t:sum a:sum b:none"},
        {"[{name: u, dim: 3, pooling: mean}]", "a:mean b:mean"},
        {"[{name: u, dim: 3, features: [b, {name: a, pooling: mean}]}]", "b:none a:mean"},
        {"[{name: t, dim: 2, features: [new]}]", "new:mean"}};
    static const char *const refused[][2] = {
        {"[{name: u, dim: 3, features: [new]}]", "give it a `pooling`"},
        {"[{name: t, dim: 9}]", "dim 2 in the checkpoint"},
        {"[{name: t, dtype: fp32}]", "dtype fp16 in the checkpoint"},
        {"[{name: t, optimizer: {type: sgd}}]", "type adam in the checkpoint"}};
    save_a_step(*state, TRAINED);
    const ebb_open_options *readonly = AT(.path = *state, .readonly = true);
    ebb_store *reader;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        reader = open_store_with(readonly, "threads: 1\ntables: %s", cases[i][0]);
        assert_string_equal(features_of(reader).chars, cases[i][1]);
        ebb_table_info info = {.size = sizeof info};
        assert_ok(ebb_table_at(reader, 0, &info));
        assert_true(info.lr == 0.5 && info.state_dim == 2 * info.dim);
        close_store(reader);
    }
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_refused(try_open(&reader, readonly, "tables: %s", refused[i][0]), EBB_INCOMPATIBLE,
                       refused[i][1]);
}

static void a_refresh_serves_what_a_new_reader_would_or_is_refused(void **state)
{
    static const char *const readers[] = {"[]", "[{name: t, dim: 2}]",
                                          "[{name: t, dim: 2, pooling: mean}]"};
    static const struct {
        const char *trainer;
        size_t refusals; /* by that many of the readers */
    } changes[] = {
        {TRAINED "eviction: {admit_after: 2}", 0},
        {TRAINED "- {name: new, dim: 1}", 1},
        {"optimizer: adam\ntables: [{name: t, dim: 2, dtype: fp16, pooling: mean}, {name: u, dim: "
         "3, features: [a]}]",
         1},
        {"optimizer: adam\ntables: [{name: t, dim: 2, dtype: fp16, pooling: sum}, {name: u, dim: "
         "3, features: "
         "[a, {name: b, pooling: none}]}]",
         2}};
    for (size_t c = 0; c < COUNT_OF(changes); c++) {
        file_path path = path_of("%s/%zu", (char *)*state, c);
        const ebb_open_options *readonly = AT(.path = path.chars, .readonly = true);
        ebb_store *old[COUNT_OF(readers)];
        save_a_step(path.chars, TRAINED);
        for (size_t r = 0; r < COUNT_OF(readers); r++)
            old[r] = open_store_with(readonly, "threads: 1\ntables: %s", readers[r]);
        save_a_step(path.chars, changes[c].trainer);
        for (size_t r = 0; r < COUNT_OF(readers); r++) {
            ebb_store *fresh = open_store_with(readonly, "threads: 1\ntables: %s", readers[r]);
            bool differs = strcmp(features_of(old[r]).chars, features_of(fresh).chars) != 0;
            assert_int_equal(differs, r < changes[c].refusals);
            assert_refused(ebb_refresh(old[r], NULL), differs ? EBB_INCOMPATIBLE : EBB_OK,
                           differs ? "open a new reader" : "");
            assert_int_equal(stats_of(old[r]).step, differs ? 1 : 2);
            close_store(fresh);
            close_store(old[r]);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(each_lookup_sees_one_checkpoint),
        FOLDER_TEST(pruning_does_not_break_a_reader),
        FOLDER_TEST(refresh_follows_a_run_that_started_over),
        FOLDER_TEST(a_reader_picks_its_tables_and_changes_nothing),
        FOLDER_TEST(a_reader_takes_the_settings_that_it_does_not_name),
        FOLDER_TEST(a_refresh_serves_what_a_new_reader_would_or_is_refused),
        FOLDER_TEST(the_cache_stays_in_budget_and_keeps_hot_rows),
        FOLDER_TEST(the_cache_holds_no_optimizer_state),
        FOLDER_TEST(the_hit_rate_is_that_of_lru),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
