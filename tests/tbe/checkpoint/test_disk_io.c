/* How the disk tier uses threads, descriptors and its scratch folder. */
#include "kvstore/base/clock.h"
#include "tests/tbe/checkpoint/disk_job.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Threads ---- */

static _Thread_local long looks;

static int count_looks(const io_call *call)
{
    looks += call->kind == IO_READ;
    return 0;
}

static void no_step_looks_at_the_files_of_the_checkpoints(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG "keep_checkpoints: 100");
    spill_rows(store, 0, 4000, 1);
    io_watch(*state, count_looks);
    for (int kept = 0; kept < 5; kept++) {
        assert_ok(ebb_checkpoint_with(
            store, &(ebb_checkpoint_options){sizeof(ebb_checkpoint_options), .no_wait = true},
            NULL));
        looks = 0;
        for (; stats_of(store).checkpoint_active; sleep_seconds(0.001)) step_at(store, 0);
        assert_int_equal(looks, 0);
    }
    close_store(store);
}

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
    io_watch(*state, io_let_pass);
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

/* A new file's first read looks for its last page. The fast path would then read the first page
 * after a header of 23 to 25 bytes, where RocksDB never starts a read. */
static int hide_the_layout(const io_call *call)
{
    static _Thread_local bool is_new;
    bool hidden = call->kind == IO_READ_AT && (is_new || (call->bytes >= 23 && call->bytes <= 25));
    if (call->kind == IO_RENAME || call->kind == IO_READ_AT)
        is_new = call->kind == IO_RENAME && ends_with(call->path, ".sst");
    return hidden ? ENODATA : 0;
}

static void a_file_that_differs_is_read_through_the_api(void **state)
{
    io_watch(*state, hide_the_layout);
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
    assert_true(look_in(*state, "checkpoints", NULL, 0).table_files > 140);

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

static void rows_are_saved_after_their_scratch_folder_is_deleted(void **state)
{
    if (getenv("EBBKV_FAST_READS")) skip();
    file_path path = path_of("%s/store", (char *)*state),
              scratch = path_of("%s/scratch", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = path.chars), CONFIG "scratch: %s", scratch.chars);
    spill_rows(store, 0, 3000, 1);
    assert_ok(folder_remove(scratch.chars));
    spill_rows(store, 2000, 2000, 2);
    assert_ok(folder_remove(scratch.chars));
    fill_rows(store, "t", DIM, 0, 100, 3);
    table_contents expected = contents_of(store, "t");
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = path.chars), CONFIG);
    assert_contents(contents_of(store, "t"), expected);
    assert_int_equal(expected.rows, 4000);
    close_store(store);
}

static status count_table_file(void *count, const char *name)
{
    char target[PATH_MAX] = "";
    if (readlink(path_of("/proc/self/fd/%s", name).chars, target, sizeof target - 1) > 0)
        *(int *)count += ends_with(target, ".sst");
    return STATUS_OK;
}

static int open_table_files(void)
{
    int count = 0;
    assert_ok(folder_visit("/proc/self/fd", count_table_file, &count));
    return count;
}

static pid_t parent;

static void leave_as_a_child(void)
{
    if (getpid() != parent) _exit(7);
}

static void a_forked_child_keeps_no_file_and_runs_its_exit_handlers(void **state)
{
    if (getenv("EBBKV_FAST_READS")) skip();
    parent = getpid();
    assert_int_equal(atexit(leave_as_a_child), 0);
    /* Format 2 is the one that has RocksDB open a database for a moment. */
    copy_tree(FIXTURES "/format-2", *state);
    ebb_store *store = open_store_with(AT(.path = *state), FIXTURE_TABLES "threads: 1");
    checkpoint(store);
    assert_true(open_table_files() > 0);
    io_watch(NULL, NULL);
    assert_int_equal(fflush(NULL), 0);
    pid_t child = fork();
    if (!child && open_table_files()) _exit(1);
    if (!child) alarm(60), exit(0);
    int outcome = 0;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_true(WIFEXITED(outcome) && WEXITSTATUS(outcome) == 7);
    close_store(store);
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
        /* First, so that its handler is registered before any of RocksDB's. */
        DISK_TEST(a_forked_child_keeps_no_file_and_runs_its_exit_handlers),
        DISK_TEST(no_step_looks_at_the_files_of_the_checkpoints),
        DISK_TEST(no_step_waits_for_the_collector),
        DISK_TEST(every_prefetch_counts_and_misses_are_read_in_parallel),
        DISK_TEST(a_file_that_differs_is_read_through_the_api),
        DISK_TEST(direct_reads_give_the_same_rows),
        DISK_TEST(more_files_than_descriptors_are_read_and_kept_from_pruning),
        DISK_TEST(rows_are_saved_after_their_scratch_folder_is_deleted),
        DISK_TEST(scratch_from_before_a_reboot_is_removed),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
