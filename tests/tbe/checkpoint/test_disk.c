/* What the disk tier promises of its files, its limit and its reads. */
#include "kvstore/base/clock.h"
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DIM = 64, ROW_BYTES = 16 + 24 + 4 * DIM, CHUNK = 500 };

/* MEM_UTIL never fires, but its small budget makes the files small. `evict` spills every row. */
#define TABLE "threads: 1\ntables: [{name: t, dim: 64}]\n"
#define ALL_SPILL(more)                                                                            \
    "eviction: {triggers: {ID_COUNT: {above: 1, target: 0}, MEM_UTIL: {above: 16MiB}}" more "}\n"
#define CONFIG TABLE ALL_SPILL("")

static int let_pass(const io_call *call)
{
    (void)call;
    return 0;
}

/* Watching a folder skips its syncs. */
static int setup(void **state)
{
    int result = folder_setup(state);
    io_watch(*state, let_pass);
    logs_capture();
    return result;
}

#define DISK_TEST(test) cmocka_unit_test_setup_teardown(test, setup, folder_teardown)

static void spill_rows(ebb_store *store, uint64_t first, size_t count, float value)
{
    fill_rows(store, "t", DIM, first, count, value);
    step_at(store, 0);
    assert_ok(ebb_evict(store));
}

static float first_weight(ebb_store *store, uint64_t id)
{
    float values[DIM];
    assert_ok(
        ebb_read(store, "t", &id, 1, &(ebb_rows){.size = sizeof(ebb_rows), .values = values}));
    return values[0];
}

/* ---- What is in a folder, found without the library ---- */

static struct {
    const void *needle;
    size_t needle_bytes;
    uint64_t table_files, table_bytes, matches;
} tree;

static int look_at_file(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)walk;
    if (kind != FTW_F) return 0;
    tree.table_files += ends_with(path, ".sst");
    tree.table_bytes += ends_with(path, ".sst") ? (uint64_t)info->st_size : 0;
    buffer bytes = {0};
    size_t size = 0;
    if (tree.needle) assert_ok(file_read(path, GIB, &bytes, &size));
    tree.matches += size && memmem(bytes.data, size, tree.needle, tree.needle_bytes);
    buffer_free(&bytes);
    return 0;
}

static void look_in(const char *path, const char *folder, const void *needle, size_t needle_bytes)
{
    memset(&tree, 0, sizeof tree);
    tree.needle = needle;
    tree.needle_bytes = needle_bytes;
    assert_int_equal(nftw(path_of("%s/%s", path, folder).chars, look_at_file, 8, FTW_PHYS), 0);
}

static uint64_t files_with(const char *path, const char *folder, float value, uint64_t id)
{
    const float weights[] = {value, value, value, value};
    look_in(path, folder, weights, sizeof weights);
    uint64_t matches = tree.matches, hash = hash_of_id(id);
    look_in(path, folder, &hash, sizeof hash);
    return matches + tree.matches;
}

/* ---- Space ---- */

static void overwritten_rows_are_collected(void **state)
{
    enum { ROWS = 10000 };
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG);
    uint64_t seed = 3, *ids = id_range(0, ROWS);
    float *values = zeroed(ROWS * DIM, sizeof *values);
    for (int pass = 0; pass <= 10; pass++) {
        /* In a new order each time, so that no run dies whole. */
        for (size_t i = ROWS; i > 1; i--) {
            uint64_t *other = &ids[random_below(&seed, i)], id = *other;
            *other = ids[i - 1], ids[i - 1] = id;
        }
        for (size_t first = 0; first < ROWS; first += CHUNK) {
            for (size_t i = 0; i < CHUNK; i++) values[i * DIM] = (float)(ids[first + i] + pass);
            assert_ok(ebb_write(store, "t", ids + first, CHUNK,
                                &(ebb_rows){.size = sizeof(ebb_rows), .values = values}));
            assert_ok(ebb_evict(store));
            if (pass) assert_in_range(stats_of(store).disk_bytes, 0, 2 * ROWS * ROW_BYTES);
        }
    }
    ebb_store_stats stats = stats_of(store);
    look_in(*state, "scratch", NULL, 0);
    assert_int_equal(stats.disk_bytes, tree.table_bytes);
    assert_int_equal(stats.disk_live_bytes, ROWS * ROW_BYTES);
    assert_int_equal(stats.disk_spilled_bytes, 11 * ROWS * ROW_BYTES);
    assert_in_range(stats.disk_written_bytes, stats.disk_spilled_bytes,
                    2 * stats.disk_spilled_bytes);
    assert_int_equal(stats_of_table(store, "t").rows_on_disk, ROWS);
    for (uint64_t id = 0; id < ROWS; id++) assert_true(first_weight(store, id) == (float)(id + 10));
    close_store(store);
    free(values);
    free(ids);
}

static void compact_removes_erased_and_expired_rows(void **state)
{
    enum { ERASED = 7000, EXPIRED = 8000 };
    const char *path = *state;
    ebb_store *store =
        open_store_with(AT(.path = path), TABLE ALL_SPILL(", expire: {ttl: 3 steps}"));
    fill_rows(store, "t", DIM, EXPIRED, 1, 8.25F);
    for (int step = 0; step < 2; step++) step_at(store, 0);
    /* Its older versions must go too. */
    for (int version = 0; version < 2; version++) {
        fill_rows(store, "t", DIM, ERASED, 1, 7.25F);
        fill_rows(store, "t", DIM, (uint64_t)version * 2000, 2000, 1);
        assert_ok(ebb_evict(store));
        checkpoint(store);
    }
    assert_ok(ebb_erase(store, "t", &(uint64_t){ERASED}, 1));
    for (int step = 0; step < 3; step++) step_at(store, 0);
    assert_ok(ebb_evict(store));
    assert_true(files_with(path, "scratch", 7.25F, ERASED) &&
                files_with(path, "scratch", 8.25F, EXPIRED));

    assert_ok(ebb_compact(store));
    assert_int_equal(stats_of_table(store, "t").expired, 1);
    checkpoint(store);
    const char *folders[] = {"scratch", "checkpoints/000003-step-5"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        assert_int_equal(files_with(path, folders[i], 7.25F, ERASED), 0);
        assert_int_equal(files_with(path, folders[i], 8.25F, EXPIRED), 0);
    }
    assert_int_equal(contents_of(store, "t").rows, 4000);
    close_store(store);
    store = open_store_with(AT(.path = path, .readonly = true), "{}");
    assert_refused(ebb_compact(store), EBB_BAD_STATE, "readonly");
    close_store(store);
}

static void expired_rows_stay_expired_under_later_policies(void **state)
{
    /* Too few for a sample to find, so the rules alone must hide them. */
    enum { OLD = 3, KEPT = 1000 };
    ebb_store *store =
        open_store_with(AT(.path = *state), TABLE ALL_SPILL(", expire: {ttl: 5 steps}"));
    fill_rows(store, "t", DIM, 0, OLD, 1);
    for (int step = 0; step < 3; step++) step_at(store, 0);
    spill_rows(store, OLD, KEPT, 2);
    for (int step = 0; step < 3; step++) step_at(store, 0);
    assert_ok(ebb_evict(store));
    assert_ok(ebb_close(store, true));

    static const char *const policies[] = {", expire: {ttl: 900 steps}", "",
                                           ", expire: {min_l2: 0.1}"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        store = open_store_with(AT(.path = *state), TABLE ALL_SPILL("%s"), policies[i]);
        /* A row as old as those is not the old rule's to judge. */
        float values[DIM] = {5};
        assert_ok(ebb_write(
            store, "t", &(uint64_t){5000 + i}, 1,
            &(ebb_rows){.size = sizeof(ebb_rows), .values = values, .last_steps = &(uint64_t){1}}));
        assert_ok(ebb_evict(store));
        if (i == 2) assert_ok(ebb_compact(store));
        assert_ok(ebb_close(store, true));
        for (int readonly = 0; readonly < 2; readonly++) {
            store = open_store_with(AT(.path = *state, .readonly = readonly), TABLE);
            assert_int_equal(count_found(store, "t", 0, OLD), 0);
            assert_int_equal(contents_of(store, "t").rows, KEPT + i + 1);
            close_store(store);
        }
    }
}

static void tiny_checkpoints_leave_few_files(void **state)
{
    enum { CHECKPOINTS = 150 };
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG);
    for (uint64_t i = 0; i < CHECKPOINTS; i++) {
        fill_rows(store, "t", DIM, 3 * i, 3, (float)i);
        checkpoint(store);
    }
    assert_ok(ebb_evict(store));
    look_in(*state, "scratch", NULL, 0);
    assert_in_range(tree.table_files, 2, 24);
    for (uint64_t i = 0; i < CHECKPOINTS; i++) assert_true(first_weight(store, 3 * i) == (float)i);
    close_store(store);
}

static void a_clean_row_leaves_memory_without_a_write(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG);
    fill_rows(store, "t", DIM, 0, 2000, 1);
    checkpoint(store);
    ebb_store_stats before = stats_of(store);
    assert_int_equal(stats_of_table(store, "t").rows_on_disk, 0);
    assert_in_range(before.disk_checkpoint_bytes, 1, before.disk_bytes / 10);
    assert_true(before.disk_free_bytes > 0);
    assert_ok(ebb_evict(store));
    assert_int_equal(stats_of(store).disk_written_bytes, before.disk_written_bytes);
    assert_int_equal(stats_of_table(store, "t").rows_on_disk, 2000);

    /* Once every row has been written anew, the checkpoint alone holds the old files. */
    spill_rows(store, 0, 2000, 2);
    assert_in_range(stats_of(store).disk_checkpoint_bytes, 2000 * ROW_BYTES, 2400 * ROW_BYTES);
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = *state), CONFIG);
    assert_int_equal(job_rows_in_memory(store), 0);
    close_store(store);
}

static void the_limit_forgets_the_oldest_rows_that_are_not_in_memory(void **state)
{
    enum { CHUNKS = 40, KEPT = 200, LIMIT = 2 << 20 };
    const char *config = "threads: 1\ndisk: {limit: 2MiB}\n" ALL_SPILL(
        "") "tables: [{name: t, dim: 64}, {name: kept, dim: 64, eviction: {action: keep}}]";
    ebb_store *store = open_store_with(AT(.path = *state), "%s", config);
    fill_rows(store, "kept", DIM, 0, KEPT, 1);
    checkpoint(store);
    for (uint64_t chunk = 0; chunk < CHUNKS; chunk++) {
        spill_rows(store, chunk * CHUNK, CHUNK, 1);
        /* Dead rows, so that collection moves the others. */
        uint64_t *ids = id_range(chunk * CHUNK, CHUNK / 2);
        assert_ok(ebb_erase(store, "t", ids, CHUNK / 2));
        free(ids);
        assert_in_range(stats_of(store).disk_bytes, 0, LIMIT);
    }
    assert_ok(ebb_evict(store));
    assert_in_range(logs_count(EBB_LOG_WARNING, "disk.limit"), 1, 6);
    uint64_t forgotten = stats_of(store).disk_forgotten_rows;
    assert_ok(ebb_close(store, true));

    for (int readonly = 0; readonly < 2; readonly++) {
        store = open_store_with(AT(.path = *state, .readonly = readonly),
                                "tables: [{name: t, dim: 64}, {name: kept, dim: 64}]");
        size_t found = 0, last = 0;
        for (uint64_t chunk = 0; chunk < CHUNKS; chunk++) {
            size_t now = count_found(store, "t", chunk * CHUNK, CHUNK);
            assert_true(last ? now == CHUNK / 2 : now <= CHUNK / 2);
            found += last = now;
        }
        assert_in_range(found * ROW_BYTES, LIMIT * 2 / 3, LIMIT);
        assert_int_equal(found + forgotten, CHUNKS * CHUNK / 2);
        assert_int_equal(count_found(store, "kept", 0, KEPT), KEPT);
        close_store(store);
    }
}

/* ---- Threads ---- */

static atomic_long stalls;

static int stall_the_collector(const io_call *call)
{
    bool stalled = call->kind == IO_WRITE && ends_with(call->path, ".incoming") &&
                   io_thread_is("ebbkv-collector");
    stalls += stalled;
    return stalled ? IO_LATER : 0;
}

/* Smooth. The test would hang if a step did wait. */
static void no_step_waits_for_the_collector(void **state)
{
    const char *config = TABLE "eviction: {check_interval: 2, triggers: {ID_COUNT: {above: 600, "
                               "target: 100}, MEM_UTIL: {above: 8MiB}}}";
    ebb_store *store = open_store_with(AT(.path = *state), "%s", config), *twin = open_store(TABLE);
    io_watch(*state, stall_the_collector);
    uint64_t seed = 5, ids[CHUNK];
    for (int step = 0, stalled_steps = 0; stalled_steps < 100; step++) {
        assert_true(step < 5000);
        for (size_t i = 0; i < CHUNK; i++) ids[i] = random_below(&seed, 5000);
        assert_int_equal(train_ids(store, "t", ids, CHUNK), train_ids(twin, "t", ids, CHUNK));
        step_at(store, 0), step_at(twin, 0);
        stalled_steps += stalls > 0;
    }
    io_watch(*state, let_pass);
    assert_contents(contents_of(store, "t"), contents_of(twin, "t"));
    close_store(store);
    close_store(twin);
}

static atomic_long own_reads, reads_ahead;

static int count_reads(const io_call *call)
{
    if (call->kind == IO_READ_AT) ++*(io_thread_is("ebbkv-reader") ? &reads_ahead : &own_reads);
    return 0;
}

static void wait_until_reads_ahead_reach(long count)
{
    for (int waits = 0; reads_ahead < count; waits++) {
        assert_true(waits < 60000);
        sleep_seconds(0.001);
    }
}

static int hold_back_own_reads(const io_call *call)
{
    count_reads(call);
    return call->kind == IO_READ_AT && !reads_ahead ? IO_LATER : 0;
}

static void every_prefetch_counts_and_misses_are_read_in_parallel(void **state)
{
    enum { CALLS = 20, ROWS = 100 };
    /* RocksDB's own cache would hide the reads. */
    if (getenv("EBBKV_FAST_READS")) skip();
    ebb_store *store = open_store_with(AT(.path = *state), TABLE
                                       "eviction: {triggers: {ID_COUNT: {above: 1, target: 0}}}");
    spill_rows(store, 0, 2 * CALLS * ROWS, 1);
    io_watch(*state, count_reads);
    for (uint64_t i = 0; i < CALLS; i++) {
        simple_call call = call_of_range(store, "t", i * ROWS, ROWS);
        assert_ok(ebb_prefetch(store, &call.input));
        call_free(&call);
    }
    wait_until_reads_ahead_reach(CALLS * ROWS);
    train_range(store, "t", 0, CALLS * ROWS);
    assert_int_equal(own_reads, 0);
    assert_int_equal(stats_of_table(store, "t").disk_reads, CALLS * ROWS);

    reads_ahead = 0;
    io_watch(*state, hold_back_own_reads);
    train_range(store, "t", CALLS * ROWS, CALLS * ROWS);
    assert_true(reads_ahead > 0);
    close_store(store);
}

/* ---- Files ---- */

/* Only the fast path reads from there: the first page follows a header of 23 to 25 bytes. */
static int hide_first_pages(const io_call *call)
{
    bool hidden = call->kind == IO_READ_AT && call->bytes >= 23 && call->bytes <= 25;
    return hidden ? ENODATA : 0;
}

static void a_file_that_differs_is_read_through_the_api(void **state)
{
    io_watch(*state, hide_first_pages);
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
    job_train(store, 12);
    assert_ok(ebb_evict(store));
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = *state, .readonly = true), JOB_TABLES);
    assert_contents(job_contents(store), job_reference(12));
    close_store(store);
}

static status count_direct(void *count, const char *name)
{
    int flags = fcntl((int)strtol(name, NULL, 10), F_GETFL);
    *(int *)count += flags >= 0 && (flags & O_DIRECT);
    return STATUS_OK;
}

static void direct_reads_give_the_same_rows(void **state)
{
    int probe = open(path_of("%s/probe", (char *)*state).chars, O_CREAT | O_RDWR | O_DIRECT, 0600);
    if (probe < 0) skip();
    close(probe);
    static const char *const cases[] = {"", "disk: {direct_reads: true}"};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ebb_store *store =
            open_store(JOB_TABLES SPILLING "scratch: %s\n%s", (char *)*state, cases[i]);
        job_train(store, 12);
        assert_ok(ebb_evict(store));
        assert_contents(job_contents(store), job_reference(12));
        int direct = 0;
        assert_ok(folder_visit("/proc/self/fd", count_direct, &direct));
        assert_int_equal(direct > 0, i == 1);
        close_store(store);
    }
}

static void more_files_than_descriptors_are_read_and_kept_from_pruning(void **state)
{
    enum { ROWS = 50000 };
    struct rlimit before;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &before), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){140, before.rlim_max}), 0);
    ebb_store *store = open_store_with(
        AT(.path = *state),
        TABLE "keep_checkpoints: 1\n"
              "eviction: {triggers: {ID_COUNT: {above: 1, target: 0}, MEM_UTIL: {above: 4MiB}}}");
    for (uint64_t first = 0; first < ROWS; first += 5000) spill_rows(store, first, 5000, 1);
    checkpoint(store);
    look_in(*state, "checkpoints", NULL, 0);
    assert_true(tree.table_files > 140);

    ebb_store *reader = open_store_with(AT(.path = *state, .readonly = true), "{}");
    table_contents saved = contents_of(store, "t");
    spill_rows(store, 0, 10, 2);
    checkpoint(store);
    assert_string_equal(listed_steps(store).chars, "10 11");
    assert_contents(contents_of(reader, "t"), saved);
    assert_int_equal(saved.rows, ROWS);
    close_store(reader);
    checkpoint(store);
    assert_string_equal(listed_steps(store).chars, "11");
    close_store(store);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &before), 0);
}

static void scratch_from_before_a_reboot_is_removed(void **state)
{
    const char *scratch = *state;
    ebb_store *running = open_store(TABLE "scratch: %s", scratch);
    assert_ok(folder_create(path_of("%s/ebbkv-scratch-0badb007-AbCdEf/rows", scratch).chars));
    assert_ok(folder_create(path_of("%s/not-ours", scratch).chars));
    ebb_store *store = open_store(TABLE "scratch: %s", scratch);
    assert_int_equal(count_entries(scratch), 3);
    assert_true(access(path_of("%s/ebbkv-scratch-0badb007-AbCdEf", scratch).chars, F_OK) != 0);
    close_store(store);
    close_store(running);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        DISK_TEST(overwritten_rows_are_collected),
        DISK_TEST(compact_removes_erased_and_expired_rows),
        DISK_TEST(expired_rows_stay_expired_under_later_policies),
        DISK_TEST(tiny_checkpoints_leave_few_files),
        DISK_TEST(a_clean_row_leaves_memory_without_a_write),
        DISK_TEST(the_limit_forgets_the_oldest_rows_that_are_not_in_memory),
        DISK_TEST(no_step_waits_for_the_collector),
        DISK_TEST(every_prefetch_counts_and_misses_are_read_in_parallel),
        DISK_TEST(a_file_that_differs_is_read_through_the_api),
        DISK_TEST(direct_reads_give_the_same_rows),
        DISK_TEST(more_files_than_descriptors_are_read_and_kept_from_pruning),
        DISK_TEST(scratch_from_before_a_reboot_is_removed),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
