/* Checkpoints of several ranks, opened by other numbers of them. */
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <errno.h>
#include <unistd.h>

typedef struct lineage {
    const char *path;
    const char *routing;
    table_contents saved;
    int64_t in_memory;
    uint64_t step;
} lineage;

static int64_t total_in_memory(ebb_store *store)
{
    int64_t rows = (int64_t)job_rows_in_memory(store);
    assert_ok(ebb_all_reduce(store, &rows, 1));
    return rows;
}

static ebb_status open_rank(ebb_store **store, const lineage *line, const ebb_comm *comm,
                            bool readonly)
{
    return try_open(store, AT(.path = line->path, .comm = comm, .readonly = readonly),
                    JOB_TABLES EVICTING(", expire: {ttl: 60s}") "routing: %s", line->routing);
}

static void resume_and_train(const ebb_comm *comm, void *context)
{
    lineage *line = context;
    ebb_store *store;
    assert_ok(open_rank(&store, line, comm, false));
    assert_int_equal(stats_of(store).step, line->step);
    assert_contents(job_total(store), line->saved);
    assert_int_equal(total_in_memory(store), line->in_memory);
    job_train(store, 11);
    checkpoint(store);
    lineage next = {line->path, line->routing, job_total(store), 0, line->step + 11};
    next.in_memory = total_in_memory(store);
    assert_in_range(next.in_memory, 1, next.saved.rows - 1);
    if (comm->rank == 0) *line = next;
    close_store(store);
}

static void read_all(const ebb_comm *comm, void *context)
{
    const lineage *line = context;
    ebb_store *store;
    assert_ok(open_rank(&store, line, comm, true));
    assert_contents(job_total(store), line->saved);
    close_store(store);
}

static void one_to_three_to_two_keeps_every_row(void **state)
{
    lineage line = {.path = *state, .routing = "auto"};
    static const int series[] = {1, 3, 2, 2, 1, 1};
    for (size_t i = 0; i < COUNT_OF(series); i++) {
        run_ranks(series[i], resume_and_train, &line);
        for (int readers = 1; readers <= MAX_RANKS; readers++) run_ranks(readers, read_all, &line);
    }
}

static void refuse_to_resume(const ebb_comm *comm, void *line)
{
    ebb_store *store;
    assert_refused(open_rank(&store, line, comm, false), EBB_INCOMPATIBLE,
                   "written by 2 ranks with `routing: caller`");
}

static void ranks_that_route_themselves_resume_only_as_they_were(void **state)
{
    lineage line = {.path = *state, .routing = "caller"};
    for (int run = 0; run < 2; run++) run_ranks(2, resume_and_train, &line);
    run_ranks(2, read_all, &line);
    run_ranks(3, refuse_to_resume, &line);
    line.routing = "auto";
    run_ranks(2, refuse_to_resume, &line);
}

/* Each rank looks up ids that all ranks own. */
static void follow(const ebb_comm *comm, void *path)
{
    ebb_store *reader = open_store_with(
        AT(.path = path, .comm = comm, .readonly = true, .step = &(uint64_t){1}), "threads: 1");
    simple_call call = call_of_range(reader, "user", (uint64_t)comm->rank * 100, 300);
    for (uint64_t step = 1; step <= 2; step++) {
        for (int pass = 0; pass < 2; pass++) {
            assert_ok(ebb_lookup(reader, &call.input, &call.output));
            for (size_t i = 0; i < call.output.pooled_len; i++)
                assert_true(call.output.pooled[i] == (float)step);
        }
        uint64_t served = 0;
        assert_ok(ebb_refresh(reader, &served));
        assert_int_equal(served, 2);
    }
    call_free(&call);
    close_store(reader);
}

static void readers_on_several_ranks_refresh_together(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    for (int step = 1; step <= 2; step++) {
        fill_rows(store, "user", 16, 0, 500, (float)step);
        step_at(store, 0);
        checkpoint(store);
    }
    close_store(store);
    run_ranks(3, follow, *state);
}

static int fail_second_shard(const io_call *call)
{
    return call->kind == IO_WRITE && ends_with(call->path, "step-6/rank-1/SHARD") ? ENOSPC : 0;
}

static void fail_then_succeed(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.path = path, .comm = comm), JOB_TABLES SPILLING);
    job_train(store, 5);
    checkpoint(store);
    job_train(store, 1);
    assert_refused(ebb_checkpoint(store, NULL, NULL), EBB_IO_ERROR, "rank-1/SHARD: No space left");
    assert_string_equal(listed_steps(store).chars, "5");
    job_train(store, 1);
    table_contents own = job_contents(store);
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = path, .comm = comm), JOB_TABLES SPILLING);
    assert_contents(job_contents(store), own);
    close_store(store);
}

static void refuse_damage(const ebb_comm *comm, void *path)
{
    ebb_store *store;
    ebb_status result = try_open(&store, AT(.path = path, .comm = comm), JOB_TABLES);
    assert_refused(result, EBB_CORRUPT, "rank-2/CURRENT is missing");
    assert_refused(result, EBB_CORRUPT, "at step 5 is still whole");
}

static void a_failure_on_one_rank_is_every_ranks(void **state)
{
    io_watch(*state, fail_second_shard);
    run_ranks(3, fail_then_succeed, *state);
    io_watch(NULL, NULL);
    assert_int_equal(
        unlink(path_of("%s/checkpoints/000002-step-7/rank-2/CURRENT", (char *)*state).chars), 0);
    for (int ranks = 2; ranks <= 3; ranks++) run_ranks(ranks, refuse_damage, *state);
}

static void checkpoint_apart(const ebb_comm *comm, void *folder)
{
    file_path path = path_of("%s/%d", (char *)folder, comm->rank);
    assert_int_equal(symlink(folder, path.chars), 0);
    ebb_store *store = open_store_with(AT(.path = path.chars, .comm = comm), JOB_TABLES);
    if (comm->rank) assert_int_equal(unlink(path.chars), 0); /* as when a mount is lost */
    assert_refused(ebb_checkpoint(store, NULL, NULL), EBB_IO_ERROR, "must share the path");
    close_store(store);
}

static void ranks_must_share_the_path(void **state)
{
    run_ranks(2, checkpoint_apart, *state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(one_to_three_to_two_keeps_every_row),
        FOLDER_TEST(ranks_that_route_themselves_resume_only_as_they_were),
        FOLDER_TEST(readers_on_several_ranks_refresh_together),
        FOLDER_TEST(a_failure_on_one_rank_is_every_ranks),
        FOLDER_TEST(ranks_must_share_the_path),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
