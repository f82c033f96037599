/* Durable: a job is killed at seeded random instants, and resumed until it ends.
 *
 * This process never opens a store, since RocksDB's threads would not survive its forks. */
#include "kvstore/base/clock.h"
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Checkpoints fall before, in and between rounds. MEM_UTIL never fires here, but its small budget
 * makes the write buffers small, so that spills reach RocksDB between checkpoints. */
enum { STEPS = 54, CHECKPOINT_EVERY = 9, WIDE_BATCH = 100 };
#define CONFIG                                                                                     \
    "threads: 1\n"                                                                                 \
    "tables: [" USER_TABLE ", " ITEM_TABLE ", " TAG_TABLE ", {name: wide, dim: 256}]\n"            \
    "eviction: {check_interval: 4, action: %s, spread: 3, expire: {ttl: 30 steps},\n"              \
    "  triggers: {ID_COUNT: {above: 400, target: 200}, MEM_UTIL: {above: 12MiB},\n"                \
    "             ITERATION: {every: 16}}}"

typedef enum phase {
    IN_OPEN,
    IN_TRAINING,
    IN_ROUND,
    IN_CHECKPOINT,
    IN_BACKGROUND,
    IN_RESTORE,
    PHASES
} phase;

/* Shared with the ranks. */
typedef struct trial {
    const char *action;
    int ranks;
    file_path path;
    bool is_reference;
    table_contents at_checkpoint[STEPS / CHECKPOINT_EVERY + 1][MAX_RANKS];
    double seconds_in[PHASES];
    uint64_t spells_in[PHASES];
    _Atomic uint64_t begun, returned; /* the last checkpoints' steps, on any rank */
    _Atomic phase now;                /* of rank 0 */
    _Atomic uint64_t spells;          /* changes of it */
    double since;
} trial;

static void enter(trial *job, int rank, phase next)
{
    if (rank || next == job->now) return;
    double now = monotonic_seconds();
    if (job->is_reference) {
        job->seconds_in[job->now] += now - job->since;
        job->spells_in[job->now]++;
    }
    job->since = now;
    job->now = next;
    job->spells++;
}

static void compare_with_reference(trial *job, ebb_store *store, int rank)
{
    uint64_t step = stats_of(store).step;
    table_contents *expected = &job->at_checkpoint[step / CHECKPOINT_EVERY][rank];
    if (job->is_reference) *expected = job_contents(store);
    assert_contents(job_contents(store), *expected);
}

/* Trains on while it is saved, and then goes back to it. A round that is under way would not be
 * resumed, so `evict` ends it first. */
static void checkpoint_in_background(trial *job, ebb_store *store, int rank)
{
    uint64_t step;
    assert_ok(ebb_evict(store));
    if (job->is_reference) compare_with_reference(job, store, rank);
    enter(job, rank, IN_BACKGROUND);
    ebb_checkpoint_options options = {.size = sizeof options, .no_wait = true};
    assert_ok(ebb_checkpoint_with(store, &options, NULL));
    job_train(store, CHECKPOINT_EVERY);
    assert_ok(ebb_wait_checkpoint(store, &step));
    job->returned = step;
    enter(job, rank, IN_RESTORE);
    assert_ok(ebb_restore(store, NULL, NULL, NULL));
    assert_contents(job_contents(store), job->at_checkpoint[step / CHECKPOINT_EVERY][rank]);
}

static void run_rank(trial *job, const ebb_comm *comm)
{
    int rank = comm->rank;
    ebb_store *store =
        open_store_with(AT(.path = job->path.chars, .comm = comm), CONFIG, job->action);
    uint64_t step = stats_of(store).step;
    assert_int_equal(step % CHECKPOINT_EVERY, 0);
    assert_in_range(step, job->returned, job->begun);
    compare_with_reference(job, store, rank);
    int64_t sum = (int64_t)step;
    assert_ok(ebb_all_reduce(store, &sum, 1));
    assert_int_equal(sum, step * (uint64_t)job->ranks);
    if (rank == 0) job->returned = step;

    while (step++ < STEPS) {
        enter(job, rank, stats_of(store).round_active ? IN_ROUND : IN_TRAINING);
        train_range(store, "wide", step * WIDE_BATCH % 1700 + (uint64_t)rank * 1000, WIDE_BATCH);
        job_train(store, 1);
        if (step % CHECKPOINT_EVERY) continue;
        enter(job, rank, IN_CHECKPOINT);
        job->begun = step;
        if (step % (3 * CHECKPOINT_EVERY) == 2 * CHECKPOINT_EVERY)
            checkpoint_in_background(job, store, rank);
        else
            job->returned = checkpoint(store);
        enter(job, rank, IN_TRAINING);
        if (job->is_reference || step == STEPS) compare_with_reference(job, store, rank);
    }
    ebb_table_stats wide = stats_of_table(store, "wide");
    if (job->is_reference)
        assert_true(strcmp(job->action, "drop") ? wide.disk_reads : wide.dropped);
    assert_ok(ebb_close(store, true));
}

static void start_ranks(trial *job, rank_group *group, pid_t *children)
{
    job->now = IN_OPEN;
    job->spells = 0;
    job->since = monotonic_seconds();
    for (int rank = 0; rank < job->ranks; rank++) {
        children[rank] = fork();
        assert_true(children[rank] >= 0);
        if (children[rank]) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        ebb_comm comm = group_comm(group, rank);
        run_rank(job, &comm);
        _exit(0);
    }
}

static bool has_ended(pid_t child)
{
    siginfo_t info = {0};
    assert_int_equal(waitid(P_PID, (id_t)child, &info, WEXITED | WNOHANG | WNOWAIT), 0);
    return info.si_pid != 0;
}

/* Returns whether a kill reached any. */
static bool reap(const trial *job, const pid_t *children)
{
    bool killed = false;
    for (int rank = 0; rank < job->ranks; rank++) {
        int how = 0;
        assert_int_equal(waitpid(children[rank], &how, 0), children[rank]);
        killed |= WIFSIGNALED(how);
        assert_true(WIFSIGNALED(how) ? WTERMSIG(how) == SIGKILL : WEXITSTATUS(how) == 0);
    }
    return killed;
}

static void run_to_the_end(trial *job)
{
    rank_group *group = group_create(job->ranks);
    pid_t children[MAX_RANKS] = {0};
    start_ranks(job, group, children);
    assert_false(reap(job, children));
    assert_int_equal(job->returned, STEPS);
    group_free(group);
}

static double random_share(uint64_t *seed)
{
    return (random_float(seed) + 1) / 2;
}

/* Lets the job get some way, then aims at a random part of a phase. One rank dies first, and the
 * others go on for a moment. Returns the phase that it hit, or PHASES if the job had ended. */
static phase run_until_killed(trial *job, phase aim, uint64_t *seed)
{
    rank_group *group = group_create(job->ranks);
    pid_t children[MAX_RANKS] = {0};
    uint64_t spells = aim == IN_OPEN ? 0 : random_below(seed, 12);
    start_ranks(job, group, children);
    while ((job->spells < spells || job->now != aim) && aim != IN_OPEN && !has_ended(children[0]))
        sleep_seconds(1e-4);
    sleep_seconds(random_share(seed) * job->seconds_in[aim] / (double)job->spells_in[aim]);
    phase hit = job->now;
    uint64_t first = random_below(seed, (uint64_t)job->ranks);
    for (int i = 0; i < job->ranks; i++) {
        assert_int_equal(kill(children[(first + (uint64_t)i) % (uint64_t)job->ranks], SIGKILL), 0);
        if (i == 0) sleep_seconds(random_share(seed) * 0.005);
    }
    bool killed = reap(job, children);
    group_free(group);
    return killed ? hit : PHASES;
}

static void start_afresh(trial *job)
{
    assert_ok(folder_remove(job->path.chars));
    job->begun = job->returned = 0;
}

static void survives_kills(const char *folder, int ranks, const char *action)
{
    static const phase aims[] = {IN_BACKGROUND, IN_CHECKPOINT, IN_ROUND,    IN_RESTORE,
                                 IN_CHECKPOINT, IN_BACKGROUND, IN_TRAINING, IN_OPEN};
    trial *job = shared_create(sizeof *job);
    job->action = action;
    job->ranks = ranks;
    job->path = path_of("%s/store", folder);
    job->is_reference = true;
    run_to_the_end(job);
    job->is_reference = false;
    start_afresh(job);

    uint64_t seed = hash_of_string(sampling_seed() + (uint64_t)ranks, action);
    unsigned hits[PHASES + 1] = {0};
    unsigned wanted = long_tests() ? 200 : SANITIZED ? 3 : 10;
    for (unsigned runs = 0; runs - hits[PHASES] < wanted; runs++) {
        hits[run_until_killed(job, aims[runs % COUNT_OF(aims)], &seed)]++;
        if (job->returned < STEPS) continue;
        run_to_the_end(job);
        start_afresh(job);
    }
    run_to_the_end(job);
    print_message("kills: %u in open, %u in training, %u in rounds, %u in checkpoints, %u in "
                  "background ones, %u in restores\n",
                  hits[IN_OPEN], hits[IN_TRAINING], hits[IN_ROUND], hits[IN_CHECKPOINT],
                  hits[IN_BACKGROUND], hits[IN_RESTORE]);
    assert_int_equal(count_entries(path_of("%s/scratch", job->path.chars).chars), 0);
    shared_free(job, sizeof *job);
}

static void one_rank_that_spills(void **state)
{
    survives_kills(*state, 1, "spill");
}

static void one_rank_that_drops(void **state)
{
    survives_kills(*state, 1, "drop");
}

static void three_ranks_that_spill(void **state)
{
    survives_kills(*state, 3, "spill");
}

static void three_ranks_that_drop(void **state)
{
    survives_kills(*state, 3, "drop");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(one_rank_that_spills),
        FOLDER_TEST(one_rank_that_drops),
        FOLDER_TEST(three_ranks_that_spill),
        FOLDER_TEST(three_ranks_that_drop),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
