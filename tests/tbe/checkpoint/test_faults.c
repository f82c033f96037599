/* Fails the 1st, 2nd, ... allocation or I/O of a small job, until a run meets no fault. A call that
 * fails is made again, and then the job must end as if nothing had happened. */
#include "kvstore/base/slab.h"
#include "tests/tbe/checkpoint/alloc_hooks.h"
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>

#define CONFIG                                                                                     \
    "threads: 2\nkeep_checkpoints: 1\ntables: [" ITEM_TABLE ", " TAG_TABLE "]\n"                   \
    "eviction: {check_interval: 2, triggers: {ID_COUNT: {above: 150, target: 100}}}"

static atomic_bool fails_io;
static atomic_bool lasts;    /* until a call reports it */
static atomic_bool in_call;  /* the test's own work never fails */
static atomic_long doomed;   /* the place of the fault, from 1; or 0 */
static atomic_long attempts; /* so far */
static atomic_bool reported;

static bool strikes(void)
{
    if (!in_call || !doomed || reported) return false;
    long place = ++attempts;
    return place == doomed || (lasts && place > doomed);
}

bool allocation_fails(void)
{
    return !fails_io && strikes();
}

static int fail_io(const io_call *call)
{
    (void)call;
    return fails_io && strikes() ? EIO : 0;
}

static void enter_call(void)
{
    in_call = true;
}

static bool failed(ebb_status result)
{
    in_call = false;
    if (result == EBB_OK) return false;
    /* A background checkpoint may have met the fault too, and gives its failure more than once. */
    if (reported && strstr(ebb_last_error(), "the checkpoint of step")) return true;
    if (result != (fails_io ? EBB_IO_ERROR : EBB_NO_MEMORY) || reported || attempts < doomed)
        fail_msg("fault %ld gave status %d: %s", (long)doomed, result, ebb_last_error());
    /* What RocksDB makes of a failure to look at its folder, and to try its CURRENT. */
    if (!strstr(ebb_last_error(), "is not a directory") && !strstr(ebb_last_error(), "Direct I/O"))
        assert_refused(result, result, fails_io ? strerror(EIO) : "memory");
    reported = true;
    return true;
}

#define ATTEMPT(call) failed((enter_call(), (call)))
#define RETRY(call)                                                                                \
    while (ATTEMPT(call)) {                                                                        \
    }

static void train(ebb_store *store, int steps)
{
    for (int step = 0; step < steps; step++) {
        for (int table = 0; table < 2; table++) {
            simple_call call = job_call(store, table ? "tag" : "item");
            RETRY(ebb_prefetch(store, &call.input));
            RETRY(call_forward(&call, store));
            RETRY(ebb_backward(store, &call.gradient, 1, 1));
            job_call_free(&call);
        }
        double now = job_clock(store);
        ATTEMPT(ebb_step(store, &now, NULL)); /* which counts even if it fails */
    }
}

static void look_up(ebb_store *store, table_contents *seen)
{
    simple_call call = call_of_range(store, "item", 0, 400);
    RETRY(ebb_lookup(store, &call.input, &call.output));
    seen->digest = digest_bytes(seen->digest, call.output.pooled,
                                call.output.pooled_len * sizeof *call.output.pooled);
    call_free(&call);
}

static void add_contents(ebb_store *store, table_contents *seen)
{
    table_contents now = job_contents(store);
    *seen = (table_contents){seen->rows + now.rows, hash_combine(seen->digest, now.digest)};
}

/* A checkpoint that fails in a later call cannot be repeated at its step, so another is taken. */
static void go_on_and_come_back(ebb_store *store, const char *dir)
{
    ebb_checkpoint_options behind = {.size = sizeof behind, .no_wait = true};
    RETRY(ebb_checkpoint(store, dir, NULL));
    table_contents expected = job_contents(store);
    uint64_t step;
    RETRY(ebb_checkpoint_with(store, &behind, &step));
    train(store, 2);
    bool is_lost = ATTEMPT(ebb_wait_checkpoint(store, NULL));
    RETRY(ebb_restore(store, &step, is_lost ? dir : NULL, NULL));
    assert_contents(job_contents(store), expected);
}

/* Reshards, spills, checkpoints in both ways, restores, compacts, copies, prunes, serves and
 * resumes. Returns all that it saw. */
static table_contents run_job(const char *folder)
{
    file_path path = path_of("%s/store", folder);
    file_path copy = path_of("%s/copy", folder);
    copy_tree(path_of("%s/start", folder).chars, path.chars);
    table_contents seen = {0};
    ebb_store *store;
    ebb_store *reader;
    RETRY(try_open(&store, AT(.path = path.chars), CONFIG));
    train(store, 3);
    RETRY(ebb_checkpoint(store, NULL, NULL));
    RETRY(try_open(&reader, AT(.path = path.chars, .readonly = true), "threads: 1"));
    RETRY(ebb_erase(store, "item", (uint64_t[]){0, 1, 2, 3, 4, 5, 6, 7}, 8));
    ebb_rows rows = {.size = sizeof rows, .values = (float[10]){1, 2, 3}};
    RETRY(ebb_write(store, "item", (uint64_t[]){9, JOB_IDS}, 2, &rows));
    go_on_and_come_back(store, copy.chars);
    RETRY(ebb_evict(store));
    RETRY(ebb_compact(store));
    train(store, 1);
    RETRY(ebb_close(store, true));

    look_up(reader, &seen);
    RETRY(ebb_refresh(reader, NULL));
    look_up(reader, &seen);
    add_contents(reader, &seen);
    close_store(reader);

    RETRY(try_open(&store, AT(.path = path.chars), CONFIG));
    uint64_t ids[2];
    size_t count = 0;
    RETRY(ebb_items(store, "item", &(ebb_cursor){0}, 2, ids, &rows, &count));
    RETRY(ebb_read(store, "item", ids, count, &rows));
    seen.digest = digest_bytes(seen.digest, rows.values, 10 * sizeof(float));
    add_contents(store, &seen);
    close_store(store);

    reader = open_store_with(AT(.path = copy.chars, .readonly = true), "threads: 1");
    add_contents(reader, &seen);
    close_store(reader);
    assert_ok(folder_remove(path.chars));
    assert_ok(folder_remove(copy.chars));
    return seen;
}

/* Serves a checkpoint of format 1, and converts it. */
static table_contents run_conversion(const char *folder)
{
    file_path path = path_of("%s/store", folder);
    copy_tree(FIXTURES "/format-1", path.chars);
    table_contents seen = {0};
    for (int readonly = 1; readonly >= 0; readonly--) {
        ebb_store *store;
        RETRY(try_open(&store, AT(.path = path.chars, .readonly = readonly),
                       FIXTURE_TABLES "threads: 1"));
        uint64_t ids[64];
        size_t count = 0;
        RETRY(ebb_items(store, "t0", &(ebb_cursor){0}, COUNT_OF(ids), ids,
                        &(ebb_rows){.size = sizeof(ebb_rows)}, &count));
        seen.digest = digest_bytes(seen.digest, ids, count * sizeof *ids);
        if (!readonly) RETRY(ebb_checkpoint(store, NULL, NULL));
        add_contents(store, &seen);
        close_store(store);
    }
    assert_ok(folder_remove(path.chars));
    return seen;
}

static void add_changes(const char *path, uint64_t since, table_contents *seen)
{
    ebb_store *reader = open_store_with(AT(.path = path, .readonly = true), "threads: 1");
    ebb_changes_options options = {sizeof options, "item", since};
    uint64_t ids[64], sum = 0;
    float values[64 * 5];
    for (bool is_broken = true, removed = false; is_broken;) {
        ebb_change_list *list;
        RETRY(ebb_changes(reader, &options, &list));
        size_t count = 0;
        sum = 0;
        while (!(is_broken = ATTEMPT(ebb_changes_next(list, 64, ids, values, &count, &removed))) &&
               count)
            while (removed && count) sum += hash_of_id(ids[--count]);
        ebb_changes_close(list);
    }
    seen->digest = hash_combine(seen->digest, sum);
    add_contents(reader, seen);
    close_store(reader);
}

/* Attaches a file, converts twice, lists the changes, and restores beside a table that stays. */
static table_contents run_publishing(const char *folder)
{
    file_path path = path_of("%s/store", folder), copy = path_of("%s/copy", folder);
    table_contents seen = {0};
    ebb_checkpoint_options attaching = {
        .size = sizeof attaching, .files = &(ebb_pair){"dense", FIXTURES "/job.h"}, .num_files = 1};
    ebb_convert_options narrowing = {
        .size = sizeof narrowing, .dtype = "int8", .optimizer = "none"};
    ebb_store *store =
        open_store_with(AT(.path = path.chars), "threads: 1\ntables: [" ITEM_TABLE "]");
    for (uint64_t step = 1; step <= 2; step++) {
        train_range(store, "item", 50 * step, 100);
        erase_own(store, "item", &(uint64_t){58 + step}, 1);
        step_at(store, 1000);
        RETRY(ebb_checkpoint_with(store, &attaching, NULL));
        RETRY(ebb_convert(path.chars, copy.chars, &narrowing, NULL));
    }
    close_store(store);
    add_changes(copy.chars, 1, &seen);

    store = open_store(CONFIG "\nscratch: %s", path.chars);
    ebb_restore_options loading = {.size = sizeof loading, .dir = copy.chars, .no_strict = true};
    fill_rows(store, "tag", 8, 0, 10, 1);
    bool is_lost = ATTEMPT(ebb_restore_with(store, &loading, NULL)) &&
                   ebb_restore_with(store, &loading, NULL) == EBB_BAD_STATE;
    if (is_lost) assert_ok(ebb_restore(store, NULL, copy.chars, NULL));
    assert_int_equal(count_found(store, "tag", 0, 10), is_lost ? 0 : 10);
    seen.digest = hash_combine(seen.digest, contents_of(store, "item").digest);
    close_store(store);
    assert_ok(folder_remove(path.chars));
    assert_ok(folder_remove(copy.chars));
    return seen;
}

static void write_start(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.comm = comm), CONFIG);
    train_range(store, "item", 0, 300);
    assert_ok(ebb_evict(store));
    assert_ok(ebb_checkpoint(store, path, NULL));
    close_store(store);
}

static void fail_each(table_contents (*job)(const char *folder), const char *folder, bool io,
                      bool lasting, long stride)
{
    doomed = 0;
    fails_io = io;
    lasts = lasting;
    io_watch(folder, fail_io);
    if (job == run_job) run_ranks(2, write_start, path_of("%s/start", folder).chars);
    table_contents expected = job(folder);
    int64_t outstanding = allocations_outstanding();
    size_t files = count_entries("/proc/self/fd");

    long runs = 0;
    long errors = 0;
    if (long_tests()) stride = 1;
    for (doomed = 1 + (long)(sampling_seed() % (uint64_t)stride);; doomed += stride) {
        attempts = 0;
        reported = false;
        logs_capture();
        table_contents seen = job(folder);
        if (seen.rows != expected.rows || seen.digest != expected.digest)
            fail_msg("fault %ld changed the rows", (long)doomed);
        if (allocations_outstanding() != outstanding || count_entries("/proc/self/fd") != files)
            fail_msg("fault %ld leaked", (long)doomed);
        if (attempts < doomed) break;
        runs++;
        errors += reported;
    }
    print_message("%ld runs up to fault %ld; a call reported %ld of them\n", runs, (long)doomed,
                  errors);
    assert_true(doomed > 200 && errors > runs / 4);
    ebb_set_log(NULL, NULL);
    io_watch(NULL, NULL);
}

static void one_allocation_fails(void **state)
{
    fail_each(run_job, *state, false, false, SANITIZED ? 199 : 29);
}

static void allocations_keep_failing(void **state)
{
    fail_each(run_job, *state, false, true, SANITIZED ? 467 : 67);
}

/* Background threads meet almost half of these faults, and try again. A sample of under 50 runs
 * could then have too few reported ones by chance. */
static void one_io_fails(void **state)
{
    fail_each(run_job, *state, true, false, SANITIZED ? 73 : 43);
}

static void ios_keep_failing(void **state)
{
    fail_each(run_job, *state, true, true, SANITIZED ? 701 : 101);
}

static void a_conversion_meets_each_kind(void **state)
{
    fail_each(run_conversion, *state, false, false, 41);
    fail_each(run_conversion, *state, false, true, SANITIZED ? 97 : 41);
    fail_each(run_conversion, *state, true, false, 11); /* 50 runs, as in one_io_fails */
    fail_each(run_conversion, *state, true, true, SANITIZED ? 97 : 41);
}

static void publishing_meets_each_kind(void **state)
{
    fail_each(run_publishing, *state, false, true, SANITIZED ? 467 : 199);
    fail_each(run_publishing, *state, true, true, SANITIZED ? 401 : 151);
}

static int fail_reads(const io_call *call)
{
    return call->kind == IO_READ_AT && strikes() ? EIO : 0;
}

/* The jobs above have too few rows for a listing to span two parts of the index. */
static void a_failed_read_does_not_end_a_listing_quietly(void **state)
{
    enum { ROWS = 5000 };
    ebb_store *store = open_store_with(AT(.path = *state), "tables: [{name: t, dim: 4}]");
    fill_rows(store, "t", 4, 0, ROWS, 1);
    checkpoint(store);
    fill_rows(store, "t", 4, ROWS, 20, 2);
    assert_ok(ebb_close(store, true));

    fails_io = true;
    lasts = false;
    io_watch(*state, fail_reads);
    long errors = 0;
    for (doomed = 1; doomed <= 6; doomed++) {
        store = open_store_with(AT(.path = *state, .readonly = true), "threads: 1");
        attempts = 0;
        reported = false;
        uint64_t ids[2 * ROWS];
        size_t count = 0;
        ebb_rows rows = {.size = sizeof rows};
        RETRY(ebb_items(store, "t", &(ebb_cursor){0}, COUNT_OF(ids), ids, &rows, &count));
        assert_int_equal(count, ROWS + 20);
        errors += reported;
        close_store(store);
    }
    /* Through RocksDB's API, the pages may be in its cache. */
    assert_true(errors >= 4 || getenv("EBBKV_FAST_READS"));
    io_watch(NULL, NULL);
}

/* Nor are their arrays large enough to be mapped at once, which takes two calls. */
static void an_empty_array_that_cannot_grow_holds_nothing(void **state)
{
    (void)state;
    int64_t outstanding = allocations_outstanding();
    fails_io = lasts = reported = false;
    for (doomed = 1; doomed <= 2; doomed++) {
        slab array = {0};
        attempts = 0;
        in_call = true;
        status result = slab_grow(&array, 1 << 20);
        in_call = false;
        assert_int_equal(result, STATUS_NO_MEMORY);
        assert_int_equal(allocations_outstanding(), outstanding);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(one_allocation_fails),
        FOLDER_TEST(allocations_keep_failing),
        FOLDER_TEST(one_io_fails),
        FOLDER_TEST(ios_keep_failing),
        FOLDER_TEST(a_conversion_meets_each_kind),
        FOLDER_TEST(publishing_meets_each_kind),
        FOLDER_TEST(a_failed_read_does_not_end_a_listing_quietly),
        cmocka_unit_test(an_empty_array_that_cannot_grow_holds_nothing),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
