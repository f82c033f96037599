/* An open trainer takes a checkpoint's rows. */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <errno.h>
#include <unistd.h>

static void training_goes_on_from_any_checkpoint_at_any_point_of_a_round(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
    job_train(store, 6);
    checkpoint(store);
    job_train(store, 6);
    checkpoint(store);
    table_contents expected = job_reference(14);
    for (uint64_t more = 0; more < 4; more++) {
        job_train(store, more);
        assert_ok(ebb_set_lr(store, 5, NULL));
        uint64_t step = 0;
        assert_ok(ebb_restore(store, more % 2 ? &(uint64_t){6} : NULL, NULL, &step));
        assert_int_equal(step, more % 2 ? 6 : 12);
        job_train(store, 14 - step);
        assert_contents(job_contents(store), expected);
    }
    assert_ok(ebb_restore(store, &(uint64_t){6}, NULL, NULL));
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_contents(job_contents(store), job_reference(6));
    close_store(store);
}

static void a_refused_restore_changes_nothing(void **state)
{
    file_path copy = path_of("%s/copy", (char *)*state),
              other = path_of("%s/other", (char *)*state);
    ebb_store *store = open_store("tables: [{name: user, dim: 3}]");
    assert_ok(ebb_checkpoint(store, other.chars, NULL));
    close_store(store);
    store = open_store_with(AT(.path = other.chars, .readonly = true), "{}");
    assert_refused(ebb_restore(store, NULL, NULL, NULL), EBB_BAD_STATE, "readonly");
    close_store(store);

    store = open_store(JOB_TABLES SPILLING);
    job_train(store, 6);
    assert_ok(ebb_checkpoint(store, copy.chars, NULL));
    job_train(store, 3);
    assert_refused(ebb_restore(store, NULL, NULL, NULL), EBB_BAD_STATE, "needs a dir");
    assert_refused(ebb_restore(store, NULL, *state, NULL), EBB_NOT_FOUND, "no checkpoint");
    assert_refused(ebb_restore(store, &(uint64_t){5}, copy.chars, NULL), EBB_NOT_FOUND, "has: 6");
    assert_refused(ebb_restore(store, NULL, other.chars, NULL), EBB_INCOMPATIBLE, "dim 3");

    simple_call call = call_of_range(store, "user", 0, 0);
    assert_ok(call_forward(&call, store));
    assert_refused(ebb_restore(store, NULL, copy.chars, NULL), EBB_BAD_STATE, "every batch");
    assert_ok(ebb_release(store, call.gradient.batch));
    call_free(&call);

    file_path file = path_of("%s/checkpoints/000001-step-6/rank-0/CURRENT", copy.chars);
    assert_int_equal(truncate(file.chars, 1), 0);
    assert_refused(ebb_restore(store, NULL, copy.chars, NULL), EBB_CORRUPT, "CURRENT");
    job_train(store, 3);
    assert_contents(job_contents(store), job_reference(12));
    close_store(store);
}

static int refuse_changes(const io_call *call)
{
    return call->kind == IO_READ || call->kind == IO_READ_AT || call->kind == IO_LINK ? 0 : EROFS;
}

typedef struct transfer {
    const char *folder;
    table_contents saved;
} transfer;

static void save_a_copy(const ebb_comm *comm, void *context)
{
    transfer *job = context;
    ebb_store *store = open_store_with(AT(.comm = comm), JOB_TABLES SPILLING);
    job_train(store, 9);
    assert_ok(ebb_checkpoint(store, job->folder, NULL));
    table_contents total = job_total(store);
    if (comm->rank == 0) job->saved = total;
    close_store(store);
}

static void restore_the_copy(const ebb_comm *comm, void *context)
{
    const transfer *job = context;
    ebb_store *store = open_store_with(AT(.comm = comm), JOB_TABLES SPILLING);
    job_train(store, 16);
    assert_ok(ebb_restore(store, NULL, job->folder, NULL));
    assert_int_equal(stats_of(store).step, 9);
    assert_contents(job_total(store), job->saved);
    uint64_t rounds = stats_of(store).rounds;
    job_train(store, 8);
    assert_true(stats_of(store).rounds > rounds);
    close_store(store);
}

static void any_number_of_ranks_restores_from_a_readonly_dir(void **state)
{
    transfer job = {.folder = *state};
    run_ranks(2, save_a_copy, &job);
    io_watch(job.folder, refuse_changes);
    for (int ranks = 1; ranks <= MAX_RANKS; ranks++) run_ranks(ranks, restore_the_copy, &job);
    io_watch(NULL, NULL);
}

static void after_a_late_failure_only_restore_and_close_work(void **state)
{
    file_path scratch = path_of("%s/scratch", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
    job_train(store, 6);
    checkpoint(store);
    for (int closes = 0; closes < 2; closes++) {
        job_train(store, 3);
        io_watch(scratch.chars, refuse_changes);
        assert_refused(ebb_restore(store, NULL, NULL, NULL), EBB_IO_ERROR, "scratch");
        io_watch(NULL, NULL);
        assert_refused(ebb_step(store, NULL, NULL), EBB_BAD_STATE, "restore again");
        assert_refused(ebb_lookup(store, NULL, NULL), EBB_BAD_STATE, "restore again");
        assert_ok(closes ? ebb_close(store, true) : ebb_restore(store, NULL, NULL, NULL));
        if (closes) store = open_store_with(AT(.path = *state), JOB_TABLES);
        assert_contents(job_contents(store), job_reference(6));
    }
    close_store(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(training_goes_on_from_any_checkpoint_at_any_point_of_a_round),
        FOLDER_TEST(a_refused_restore_changes_nothing),
        FOLDER_TEST(any_number_of_ranks_restores_from_a_readonly_dir),
        FOLDER_TEST(after_a_late_failure_only_restore_and_close_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
