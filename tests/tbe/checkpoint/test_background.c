/* A background checkpoint holds the rows of its step, whatever happens to them meanwhile. */
#include "kvstore/base/clock.h"
#include "tests/tbe/checkpoint/io_hooks.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <errno.h>
#include <stdatomic.h>
#include <unistd.h>

/* MEM_UTIL never fires here, but its small budget makes the buffers and the pieces small. */
#define BUSY                                                                                       \
    "threads: 2\nkeep_checkpoints: 1\n"                                                            \
    "tables: [" USER_TABLE ", " ITEM_TABLE ", " TAG_TABLE ", {name: wide, dim: 256}]\n"            \
    "eviction: {check_interval: 4, action: %s, spread: 3, expire: {ttl: 25 steps},\n"              \
    "  triggers: {ID_COUNT: {above: 900, target: 500}, MEM_UTIL: {above: 12MiB},\n"                \
    "             ITERATION: {every: 8}}}"

enum { WIDE = 256, PATIENCE_STEPS = 20000 };

static uint64_t start_checkpoint(ebb_store *store, const char *dir)
{
    uint64_t step = 0;
    ebb_checkpoint_options options = {.size = sizeof options, .dir = dir, .no_wait = true};
    assert_ok(ebb_checkpoint_with(store, &options, &step));
    assert_int_equal(step, stats_of(store).step);
    return step;
}

static uint64_t wait_checkpoint(ebb_store *store)
{
    uint64_t step = 0;
    assert_ok(ebb_wait_checkpoint(store, &step));
    return step;
}

static void assert_holds(const char *path, uint64_t step, table_contents expected)
{
    ebb_store *reader =
        open_store_with(AT(.path = path, .step = &step, .readonly = true), "threads: 1");
    assert_contents(job_contents(reader), expected);
    close_store(reader);
}

/* Whether any rank sees it, so that all act alike. */
static bool is_listed(ebb_store *store, uint64_t step)
{
    uint64_t steps[8];
    size_t count = 0;
    assert_ok(ebb_checkpoints(store, steps, COUNT_OF(steps), &count));
    int64_t seen = count && steps[count - 1] == step;
    assert_ok(ebb_all_reduce(store, &seen, 1));
    return seen;
}

/* ---- Exactness ---- */

typedef struct trial {
    const char *action;
    file_path path;
    bool checkpoints;
    uint64_t seed;
    table_contents at_end;
    atomic_int in_rounds;
} trial;

/* One step of anything that changes rows. All ranks have the same seed. */
static void do_anything(ebb_store *store, uint64_t *seed)
{
    static const char *const tables[] = {"user", "item", "tag", "wide"};
    uint64_t ids[200];
    for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = random_below(seed, JOB_IDS);
    uint64_t kind = random_below(seed, 24), first = random_below(seed, JOB_IDS);
    if (kind < 8) erase_own(store, tables[kind % 4], ids, COUNT_OF(ids));
    if (kind >= 8 && kind < 12) fill_rows(store, "wide", WIDE, first, 300, (float)kind);
    if (kind == 12) assert_ok(ebb_evict(store));
    if (kind == 13) assert_ok(ebb_compact(store));
    if (kind > 13) train_ids(store, "wide", ids, COUNT_OF(ids));
    job_train(store, 1);
}

static void run_trial(const ebb_comm *comm, void *context)
{
    trial *job = context;
    uint64_t seed = job->seed;
    ebb_store *store =
        open_store_with(AT(.path = job->path.chars, .comm = comm), BUSY, job->action);
    for (int turn = 0; turn < (long_tests() ? 30 : SANITIZED ? 2 : 4); turn++) {
        for (uint64_t steps = 3 + random_below(&seed, 6); steps--;) do_anything(store, &seed);
        /* This batch is open at the checkpoint, and updated after it. */
        simple_call open = job_call(store, turn % 2 ? "tag" : "wide");
        assert_ok(call_forward(&open, store));
        table_contents expected = job_total(store);
        bool in_round = stats_of(store).round_active;
        uint64_t step = job->checkpoints ? start_checkpoint(store, NULL) : 0;
        assert_int_equal(stats_of(store).round_active, in_round);
        job->in_rounds += in_round;
        assert_ok(ebb_backward(store, &open.gradient, 1, 1));
        job_call_free(&open);
        for (uint64_t steps = random_below(&seed, 12); steps--;) do_anything(store, &seed);
        if (!job->checkpoints) continue;
        assert_int_equal(wait_checkpoint(store), step);
        if (comm->rank == 0) assert_holds(job->path.chars, step, expected);
    }
    table_contents at_end = job_total(store);
    if (comm->rank == 0 && job->checkpoints) assert_contents(at_end, job->at_end);
    if (comm->rank == 0) job->at_end = at_end;

    /* A trainer streams the rows, where a reader takes the index. */
    uint64_t step = start_checkpoint(store, NULL);
    for (int i = 0; i < 5; i++) do_anything(store, &seed);
    uint64_t restored = 0;
    assert_ok(ebb_restore(store, NULL, NULL, &restored));
    assert_int_equal(restored, step);
    assert_contents(job_total(store), at_end);
    close_store(store);
}

static void holds_its_step(const char *folder, int ranks, const char *action)
{
    trial job = {.action = action, .path = path_of("%s/store", folder)};
    job.seed = hash_of_string((uint64_t)ranks, action);
    /* The first run shows what training gives with no checkpoint in its way. */
    for (int run = 0; run < 2; run++) {
        job.checkpoints = run;
        run_ranks(ranks, run_trial, &job);
        assert_ok(folder_remove(job.path.chars));
    }
    assert_true(job.in_rounds || !long_tests());
}

static void on_one_rank(void **state)
{
    holds_its_step(*state, 1, "spill");
    holds_its_step(*state, 1, "drop");
}

static void on_three_ranks(void **state)
{
    holds_its_step(*state, 3, "spill");
    if (long_tests()) holds_its_step(*state, 3, "drop");
}

/* ---- How it ends ---- */

static void complete_unasked(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.path = path, .comm = comm), JOB_TABLES SPILLING);
    assert_int_equal(wait_checkpoint(store), UINT64_MAX);
    job_train(store, 5);
    table_contents expected = job_total(store);
    start_checkpoint(store, NULL);
    assert_false(is_listed(store, 5));
    for (int steps = 0; !is_listed(store, 5); steps++) {
        assert_true(steps < PATIENCE_STEPS);
        job_train(store, 1);
        sleep_seconds(1e-3);
    }
    if (comm->rank == 0) assert_holds(path, 5, expected);
    assert_int_equal(wait_checkpoint(store), 5);
    assert_int_equal(wait_checkpoint(store), 5);
    close_store(store);
}

static void it_completes_during_later_steps(void **state)
{
    run_ranks(1, complete_unasked, path_of("%s/one", (char *)*state).chars);
    run_ranks(3, complete_unasked, path_of("%s/three", (char *)*state).chars);
}

static atomic_bool stalled;

static int stall_writes(const io_call *call)
{
    return stalled && call->kind == IO_CREATE && ends_with(call->path, ".incoming") ? IO_LATER : 0;
}

static void steps_do_not_wait_for_the_disk(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    job_train(store, 5);
    stalled = true;
    io_watch(*state, stall_writes);
    start_checkpoint(store, NULL);
    job_train(store, 50);
    assert_string_equal(listed_steps(store).chars, "");
    stalled = false;
    assert_int_equal(wait_checkpoint(store), 5);
    io_watch(NULL, NULL);
    assert_holds(*state, 5, job_reference(5));
    close_store(store);
}

static void later_calls_wait_for_it(void **state)
{
    file_path path = path_of("%s/store", (char *)*state), copy = path_of("%s/copy", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = path.chars), JOB_TABLES "keep_checkpoints: 9");
    for (int i = 0; i < 3; i++) {
        job_train(store, 1);
        start_checkpoint(store, i == 1 ? copy.chars : NULL);
    }
    job_train(store, 1);
    checkpoint(store);
    assert_string_equal(listed_steps(store).chars, "1 3 4");
    job_train(store, 1);
    start_checkpoint(store, NULL);
    job_train(store, 1);
    assert_ok(ebb_close(store, true));

    store = open_store_with(AT(.path = path.chars), JOB_TABLES "keep_checkpoints: 9");
    job_train(store, 1);
    start_checkpoint(store, NULL);
    close_store(store);
    for (uint64_t step = 1; step <= 7; step++)
        assert_holds(step == 2 ? copy.chars : path.chars, step, job_reference(step));
}

static void close_alone(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.path = path, .comm = comm), JOB_TABLES);
    job_train(store, 1);
    checkpoint(store);
    job_train(store, 1);
    start_checkpoint(store, NULL);
    close_store(store);
}

static void a_local_close_of_several_ranks_gives_it_up(void **state)
{
    logs_capture();
    run_ranks(2, close_alone, *state);
    assert_int_equal(logs_count(EBB_LOG_WARNING, "gives up the checkpoint of step 2"), 2);
    ebb_set_log(NULL, NULL);
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_string_equal(listed_steps(store).chars, "1");
    close_store(store);
}

static void set_sync(ebb_store *store, const char *sync)
{
    ebb_config *policy;
    assert_ok(ebb_config_create(&policy));
    assert_ok(ebb_config_parse(policy, path_of("eviction: {sync: %s}", sync).chars));
    assert_ok(ebb_set_policy(store, policy));
    ebb_config_destroy(policy);
}

static int stall_rank_1(const io_call *call)
{
    return stalled && strstr(call->path, "/rank-1") ? IO_LATER : 0;
}

static void change_sync_meanwhile(const ebb_comm *comm, void *path)
{
    ebb_store *store = open_store_with(AT(.path = path, .comm = comm), JOB_TABLES
                                       "timeout: 20s\neviction: {sync: local, check_interval: 2}");
    job_train(store, 1);
    table_contents expected = job_total(store);
    start_checkpoint(store, NULL);
    /* Until rank 0 has written its shard, and has seen that at checks of its own. */
    for (int64_t seen = 0, steps = 0; steps < 8; steps += seen != 0) {
        job_train(store, 1);
        seen = comm->rank == 0 &&
               access(path_of("%s/checkpoints/000001-step-1/rank-0/SHARD", (char *)path).chars,
                      F_OK) == 0;
        assert_ok(ebb_all_reduce(store, &seen, 1));
        sleep_seconds(0.002);
    }
    set_sync(store, "all_reduce");
    job_train(store, 5);
    stalled = false;
    assert_int_equal(wait_checkpoint(store), 1);
    if (comm->rank == 0) assert_holds(path, 1, expected);
    close_store(store);
}

static void a_change_of_sync_does_not_split_the_ranks(void **state)
{
    stalled = true;
    io_watch(*state, stall_rank_1);
    run_ranks(2, change_sync_meanwhile, *state);
    io_watch(NULL, NULL);
}

/* ---- Failures ---- */

typedef struct failing {
    const char *path, *eviction;
    bool in_a_step;
    _Atomic uint64_t step_of_failure[MAX_RANKS];
} failing;

static const char *_Atomic full_file;

static int fill_the_disk(const io_call *call)
{
    const char *name = full_file;
    return name && call->kind == IO_WRITE && ends_with(call->path, name) ? ENOSPC : 0;
}

static void fail_together(const ebb_comm *comm, void *context)
{
    failing *job = context;
    ebb_store *store =
        open_store_with(AT(.path = job->path, .comm = comm), JOB_TABLES "%s", job->eviction);
    job_train(store, 3);
    table_contents expected = job_total(store);
    start_checkpoint(store, NULL);
    ebb_status result = EBB_OK;
    for (int steps = 0; result == EBB_OK && steps < (job->in_a_step ? PATIENCE_STEPS : 40);
         steps++) {
        result = ebb_step(store, &(double){1e9 + 14}, NULL);
        sleep_seconds(1e-3);
    }
    job->step_of_failure[comm->rank] = stats_of(store).step;
    if (!job->in_a_step) {
        assert_ok(result);
        result = ebb_checkpoint(store, NULL, NULL);
    }
    assert_refused(result, EBB_IO_ERROR, "the checkpoint of step 3 failed");
    assert_refused(ebb_wait_checkpoint(store, NULL), EBB_IO_ERROR, strerror(ENOSPC));
    assert_string_equal(listed_steps(store).chars, "");

    full_file = NULL;
    assert_ok(ebb_close(store, true));
    if (comm->rank == 0) assert_holds(job->path, job->step_of_failure[0], expected);
}

static void a_failure_reaches_all_ranks(void **state)
{
    static const char *const files[] = {"rank-1/SHARD", "MANIFEST.tmp", ".incoming"};
    io_watch(*state, fill_the_disk);
    for (size_t i = 0; i <= COUNT_OF(files); i++) {
        file_path path = path_of("%s/%zu", (char *)*state, i);
        bool together = i < COUNT_OF(files);
        failing job = {path.chars,
                       together ? "eviction: {check_interval: 4}" : "eviction: {sync: local}",
                       .in_a_step = together};
        full_file = files[i % COUNT_OF(files)];
        run_ranks(3, fail_together, &job);
        assert_int_equal(job.step_of_failure[1], job.step_of_failure[0]);
        assert_int_equal(job.step_of_failure[2], job.step_of_failure[0]);
    }
    io_watch(NULL, NULL);
}

/* The copy of a row fails inside a forward, which must not notice. */
static void a_full_disk_fails_only_the_checkpoint(void **state)
{
    ebb_store *store = open_store_with(
        AT(.path = *state),
        "tables: [{name: t, dim: 256}]\neviction: {triggers: {MEM_UTIL: {above: 16MiB}}}");
    fill_rows(store, "t", WIDE, 0, 3000, 1);
    full_file = ".incoming";
    io_watch(*state, fill_the_disk);
    start_checkpoint(store, NULL);
    train_range(store, "t", 0, 2500);
    assert_refused(ebb_wait_checkpoint(store, NULL), EBB_IO_ERROR, strerror(ENOSPC));
    io_watch(NULL, NULL);
    table_contents expected = job_contents(store);
    start_checkpoint(store, NULL);
    train_range(store, "t", 0, 3000);
    assert_holds(*state, wait_checkpoint(store), expected);
    close_store(store);
}

/* ---- Memory ---- */

static void it_stays_under_the_limit(void **state)
{
    enum { ROWS = 110000, BATCH = 2000 };
    if (SANITIZED) skip();
    int64_t limit = resident_bytes() + (int64_t)(96 * MIB);
    ebb_store *store = open_store_with(
        AT(.path = *state), "threads: 1\ntables: [{name: t, dim: 256}]\nmemory: {limit: %lldB}",
        (long long)limit);
    take_peak_resident_bytes();
    uint64_t seed = 5, ids[BATCH];
    for (uint64_t first = 0; first < ROWS; first += BATCH) {
        train_range(store, "t", first, BATCH);
        step_at(store, 0);
    }
    assert_true(stats_of_table(store, "t").spilled);
    table_contents expected = job_contents(store);
    uint64_t step = start_checkpoint(store, NULL);
    for (int steps = 0; steps < 40; steps++) {
        for (size_t i = 0; i < BATCH; i++) ids[i] = random_below(&seed, 2 * ROWS);
        train_ids(store, "t", ids, BATCH);
        step_at(store, 0);
    }
    assert_int_equal(wait_checkpoint(store), step);
    assert_in_range(take_peak_resident_bytes(), 0, limit);
    close_store(store);
    assert_holds(*state, step, expected);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(it_stays_under_the_limit),
        FOLDER_TEST(on_one_rank),
        FOLDER_TEST(on_three_ranks),
        FOLDER_TEST(it_completes_during_later_steps),
        FOLDER_TEST(steps_do_not_wait_for_the_disk),
        FOLDER_TEST(later_calls_wait_for_it),
        FOLDER_TEST(a_local_close_of_several_ranks_gives_it_up),
        FOLDER_TEST(a_change_of_sync_does_not_split_the_ranks),
        FOLDER_TEST(a_failure_reaches_all_ranks),
        FOLDER_TEST(a_full_disk_fails_only_the_checkpoint),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
