/* A disk that fills, and folders that cannot be written. */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/stat.h>

/* The small budget makes the write buffers small, so that they soon fill. */
#define WIDE_TABLE "threads: 1\ntables: [{name: wide, dim: 128}]\n"
#define CONFIG                                                                                     \
    WIDE_TABLE "eviction: {check_interval: 2, triggers: {ID_COUNT: {above: 400, target: 200}, "    \
               "MEM_UTIL: {above: 8MiB}}}"
#define FULL "No space left on device"

enum { PLENTY = 1 << 30, BATCH = 200 };

static _Atomic int64_t room;
static atomic_bool only_for_the_collector;
static atomic_long refusals;

static int limit_room(const io_call *call)
{
    struct stat info;
    if (call->kind == IO_REMOVE && !only_for_the_collector && stat(call->path, &info) == 0 &&
        S_ISREG(info.st_mode) && info.st_nlink == 1)
        room += info.st_size;
    if (call->kind != IO_WRITE || (only_for_the_collector && !(ends_with(call->path, ".incoming") &&
                                                               io_thread_is("ebbkv-collector"))))
        return 0;
    if ((int64_t)call->bytes > room) {
        refusals++;
        return ENOSPC;
    }
    room -= (int64_t)call->bytes;
    return 0;
}

/* A store on that disk, and its twin in memory. */
typedef struct twins {
    const char *path;
    ebb_store *store, *twin;
} twins;

static twins twins_open(const char *path)
{
    room = PLENTY;
    refusals = 0;
    only_for_the_collector = false;
    io_watch(path, limit_room);
    return (twins){path, open_store_with(AT(.path = path), CONFIG), open_store(WIDE_TABLE)};
}

static ebb_status twins_step(twins *both)
{
    uint64_t first = stats_of(both->store).step * BATCH % 2100;
    assert_int_equal(train_range(both->store, "wide", first, BATCH),
                     train_range(both->twin, "wide", first, BATCH));
    step_at(both->twin, 0);
    return ebb_step(both->store, &(double){0}, NULL);
}

static void twins_train(twins *both, int steps)
{
    for (int step = 0; step < steps; step++) assert_ok(twins_step(both));
}

static void twins_recover(twins *both)
{
    assert_contents(job_contents(both->store), job_contents(both->twin));
    room = PLENTY;
    twins_train(both, 8);
    assert_true(job_rows_in_memory(both->store) <= 400 + 3 * BATCH);
    assert_ok(ebb_close(both->store, true));
    both->store = open_store_with(AT(.path = both->path, .readonly = true), CONFIG);
    assert_contents(job_contents(both->store), job_contents(both->twin));
    close_store(both->store);
    close_store(both->twin);
    io_watch(NULL, NULL);
    assert_ok(folder_remove(path_of("%s/checkpoints", both->path).chars));
}

/* From no room at all, past what a few spills take. */
static int64_t more_room(int64_t bytes)
{
    return bytes + (long_tests() ? 3001 : SANITIZED ? 130000 : 23000);
}

static void it_fills_in_a_spill(void **state)
{
    for (int steps_before = 0; steps_before <= 12; steps_before += 12) {
        for (int64_t left = 0; left < 400000; left = more_room(left)) {
            twins both = twins_open(*state);
            twins_train(&both, steps_before);
            room = left;
            ebb_status result = EBB_OK;
            for (int step = 0; step < 100 && result == EBB_OK; step++) result = twins_step(&both);
            assert_refused(result, EBB_IO_ERROR, FULL);
            /* Training needs no disk space. */
            for (int step = 0; step < 4; step++) (void)twins_step(&both);
            twins_recover(&both);
        }
    }
}

static void it_fills_in_a_checkpoint(void **state)
{
    for (int64_t left = 0; left < 100000; left = more_room(left)) {
        twins both = twins_open(*state);
        twins_train(&both, 4);
        checkpoint(both.store);
        table_contents saved = job_contents(both.twin);
        twins_train(&both, 3);
        room = left;
        assert_refused(ebb_checkpoint(both.store, NULL, NULL), EBB_IO_ERROR, FULL);
        assert_refused(ebb_close(both.store, true), EBB_IO_ERROR, FULL);
        assert_int_equal(count_entries(path_of("%s/checkpoints", both.path).chars), 1);

        ebb_store *reader = open_store_with(AT(.path = both.path, .readonly = true), CONFIG);
        assert_contents(job_contents(reader), saved);
        close_store(reader);
        twins_recover(&both);
    }
}

static void it_fills_in_a_collection(void **state)
{
    twins both = twins_open(*state);
    only_for_the_collector = true;
    room = 0;
    /* Rows come back at random, so that no run dies whole. Steps need no room for collection. */
    uint64_t seed = 1, ids[BATCH];
    for (int steps = 0; steps < 26 || !refusals; steps++) {
        assert_true(steps < 2000);
        for (size_t i = 0; i < BATCH; i++) ids[i] = random_below(&seed, 2100);
        assert_int_equal(train_ids(both.store, "wide", ids, BATCH),
                         train_ids(both.twin, "wide", ids, BATCH));
        step_at(both.store, 0), step_at(both.twin, 0);
    }
    twins_recover(&both);
}

static void it_is_full_at_open(void **state)
{
    twins both = twins_open(*state);
    twins_train(&both, 6);
    assert_ok(ebb_close(both.store, true));
    for (int64_t left = 0;; left += 7000) {
        room = left;
        ebb_status result = try_open(&both.store, AT(.path = both.path), CONFIG);
        if (result == EBB_OK) break;
        assert_refused(result, EBB_IO_ERROR, FULL);
    }
    assert_true(refusals > 0);
    twins_recover(&both);
}

/* Permissions would not stop root. */
static int refuse_changes(const io_call *call)
{
    return call->kind <= IO_READ_AT ? 0 : EROFS;
}

static void unwritable_folders_are_named(void **state)
{
    file_path file = path_of("%s/file", (char *)*state);
    file_path under = path_of("%s/under", file.chars);
    file_path path = path_of("%s/store", (char *)*state);
    file_path named = path_of("cannot create the folder %s: Not a directory", file.chars);
    assert_ok(file_write(file.chars, "", 0));
    ebb_store *store;
    assert_refused(try_open(&store, AT(.path = under.chars), JOB_TABLES), EBB_IO_ERROR,
                   named.chars);
    assert_refused(try_open(&store, NULL, JOB_TABLES "scratch: %s", under.chars), EBB_IO_ERROR,
                   named.chars);

    store = open_store_with(AT(.path = path.chars), JOB_TABLES SPILLING);
    job_train(store, 8);
    assert_refused(ebb_checkpoint(store, under.chars, NULL), EBB_IO_ERROR, named.chars);
    io_watch(path.chars, refuse_changes);
    assert_refused(ebb_checkpoint(store, NULL, NULL), EBB_IO_ERROR, "Read-only file system");
    io_watch(NULL, NULL);
    assert_ok(ebb_close(store, true));

    io_watch(path.chars, refuse_changes);
    assert_refused(try_open(&store, AT(.path = path.chars), JOB_TABLES), EBB_IO_ERROR,
                   path_of("cannot write in %s: Read-only file system", path.chars).chars);
    store = open_store_with(AT(.path = path.chars, .readonly = true), JOB_TABLES);
    assert_contents(job_contents(store), job_reference(8));
    close_store(store);
    io_watch(NULL, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(it_fills_in_a_spill),          FOLDER_TEST(it_fills_in_a_checkpoint),
        FOLDER_TEST(it_fills_in_a_collection),     FOLDER_TEST(it_is_full_at_open),
        FOLDER_TEST(unwritable_folders_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
