/* Durable, at chosen instants: a job is killed at its 1st, 2nd, ... change to a file, until it gets
 * through. It converts a checkpoint of format 1, collects runs, merges the index, checkpoints
 * in the background, restores, and checkpoints again.
 *
 * This process never opens a store, since RocksDB's threads would not survive its forks. */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#define CONFIG                                                                                     \
    FIXTURE_TABLES "- {name: wide, dim: 64}\nthreads: 1\nkeep_checkpoints: 9\n"                    \
                   "eviction: {check_interval: 2, triggers: {ID_COUNT: {above: 200, target: 50}, " \
                   "MEM_UTIL: {above: 4MiB}}}"

enum { CHECKPOINTS = 2, STEPS_BETWEEN = 10, BATCH = 250 };
enum { IN_CONVERSION, IN_COLLECTION, IN_BACKGROUND, IN_RESTORE, ELSEWHERE, PLACES };

/* Shared with the children. */
typedef struct trial {
    file_path path;
    long doomed; /* 0 in the run that gives the expected contents */
    atomic_long changes;
    atomic_int returned, place;
    table_contents expected[CHECKPOINTS + 1];
} trial;

static trial *job;

static int die_when_due(const io_call *call)
{
    if (call->kind <= IO_READ_AT || ends_with(call->path, "/LOG") || ++job->changes != job->doomed)
        return 0;
    if (io_thread_is("ebbkv-collector")) job->place = IN_COLLECTION;
    return raise(SIGKILL);
}

static void train(ebb_store *store, uint64_t *seed, int steps)
{
    uint64_t ids[BATCH];
    while (steps--) {
        for (size_t i = 0; i < BATCH; i++) ids[i] = random_below(seed, 900);
        train_ids(store, "wide", ids, BATCH);
        step_at(store, 2000);
    }
}

static void run_job(void)
{
    io_watch(job->path.chars, die_when_due);
    ebb_store *store = open_store_with(AT(.path = job->path.chars), CONFIG);
    job->place = ELSEWHERE;
    uint64_t seed = 9;
    for (int saved = 0;; job->returned = ++saved) {
        if (!job->doomed) job->expected[saved] = job_contents(store);
        if (saved == CHECKPOINTS) break;
        train(store, &seed, STEPS_BETWEEN);
        ebb_checkpoint_options options = {.size = sizeof options, .no_wait = !saved};
        if (!saved) job->place = IN_BACKGROUND;
        assert_ok(ebb_checkpoint_with(store, &options, NULL));
        if (saved) continue;
        train(store, &seed, 4);
        assert_ok(ebb_wait_checkpoint(store, NULL));
        job->returned = 1;
        job->place = IN_RESTORE;
        assert_ok(ebb_restore(store, NULL, NULL, NULL));
        job->place = ELSEWHERE;
    }
    close_store(store);
}

static void check_what_is_left(void)
{
    io_watch(job->path.chars, NULL);
    for (int readonly = 0; readonly < 2; readonly++) {
        ebb_store *store =
            readonly ? open_store_with(AT(.path = job->path.chars, .readonly = true), "threads: 1")
                     : open_store_with(AT(.path = job->path.chars), CONFIG);
        uint64_t saved = (stats_of(store).step - FIXTURE_STEP) / STEPS_BETWEEN;
        assert_in_range(saved, job->returned, job->returned + 1);
        assert_contents(job_contents(store), job->expected[saved]);
        close_store(store);
    }
}

/* Returns whether the child was killed. */
static bool in_child(void (*body)(void))
{
    pid_t child = fork();
    if (child == 0) {
        body();
        _exit(0);
    }
    int how = -1;
    assert_int_equal(waitpid(child, &how, 0), child);
    assert_true(how == 0 || (WIFSIGNALED(how) && WTERMSIG(how) == SIGKILL));
    return how != 0;
}

static void a_kill_at_any_change_leaves_the_last_checkpoint(void **state)
{
    job = shared_create(sizeof *job);
    job->path = path_of("%s/store", (char *)*state);
    unsigned kills[PLACES] = {0};
    long stride = long_tests() ? 1 : SANITIZED ? 37 : 11;
    /* The conversion makes fewer changes than a stride, so the strides start only after it. */
    long offset = 1 + (long)(sampling_seed() % (uint64_t)stride);
    for (bool killed = true; killed; job->doomed += !job->doomed                  ? 1
                                                    : job->place == IN_CONVERSION ? offset
                                                                                  : stride) {
        copy_tree(FIXTURES "/format-1", job->path.chars);
        job->changes = 0;
        job->place = IN_CONVERSION;
        job->returned = 0;
        killed = in_child(run_job);
        kills[job->place] += killed;
        killed |= !job->doomed;
        assert_false(in_child(check_what_is_left));
        assert_same_files(FIXTURES "/format-1/checkpoints",
                          path_of("%s/checkpoints", job->path.chars).chars);
        assert_ok(folder_remove(job->path.chars));
    }
    print_message(
        "kills: %u in the conversion, %u in the collector, %u in a background checkpoint, "
        "%u in a restore, %u elsewhere\n",
        kills[IN_CONVERSION], kills[IN_COLLECTION], kills[IN_BACKGROUND], kills[IN_RESTORE],
        kills[ELSEWHERE]);
    assert_true(kills[IN_CONVERSION] && kills[IN_BACKGROUND] && (kills[IN_RESTORE] || SANITIZED));
    assert_true((kills[IN_COLLECTION] || !long_tests()));
    shared_free(job, sizeof *job);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(a_kill_at_any_change_leaves_the_last_checkpoint)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
