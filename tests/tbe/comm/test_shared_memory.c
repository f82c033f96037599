/* Three processes of one host, under a trainer's own communicator. */
#include "tbe/comm/shared_file.h"
#include "tbe/store/store.h"
#include "tests/support/process.h"
#include "tests/support/stores.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 3, DIM = 64, IDS = 3000, BATCH = 2400, NOBODY = -1, EVERYBODY = -2 };

#define SGD "gradient_reduce: sum, optimizer: {type: sgd, lr: 1}, threads: 1"
#define TABLE "{name: t, dim: 64, init: zeros}"
#define ONE_TABLE "tables: [" TABLE "]"

/* ---- A rank ---- */

static ebb_comm comm;
static __typeof__(comm.all_to_all) carry;
static uint64_t most_sent[RANKS];
static int exchanges_to_live = -1;
static _Atomic int *is_dying; /* shared by the ranks */

static int watch(void *context, int channel, const void *send, const uint64_t *send_bytes,
                 void *receive, const uint64_t *receive_bytes)
{
    if (exchanges_to_live-- == 0) {
        *is_dying = 1;
        (void)raise(SIGKILL);
    }
    for (int r = 0; r < RANKS; r++) most_sent[r] = MAX(most_sent[r], send_bytes[r]);
    return carry(context, channel, send, send_bytes, receive, receive_bytes);
}

#define open_rank(...) open_store_with(&(ebb_open_options){.comm = &comm}, __VA_ARGS__)

/* Every rank must return from `body`, but for `victim`, which must be killed. */
static void run_job(void (*body)(int setting), int setting, int victim)
{
    rank_group *group = group_create(RANKS);
    pid_t processes[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        if ((processes[rank] = fork())) continue;
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        comm = group_comm(group, rank);
        carry = comm.all_to_all;
        comm.all_to_all = watch;
        body(setting);
        _exit(0);
    }
    int endings[RANKS];
    for (int rank = 0; rank < RANKS; rank++) waitpid(processes[rank], &endings[rank], 0);
    for (int rank = 0; rank < RANKS; rank++)
        assert_int_equal(endings[rank], rank == victim ? SIGKILL : 0);
    group_free(group);
}

static size_t shared_bytes_mapped(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    size_t bytes = 0;
    for (char line[1024], *rest; fgets(line, sizeof line, maps);) {
        size_t start = strtoul(line, &rest, 16);
        if (strstr(line, "/memfd:ebbkv-")) bytes += strtoul(rest + 1, NULL, 16) - start;
    }
    (void)fclose(maps);
    return bytes;
}

static bool has_shared_descriptor(void)
{
    DIR *folder = opendir("/proc/self/fd");
    bool found = false;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        char target[256] = "";
        (void)!readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1);
        found |= strstr(target, "/memfd:ebbkv-") != NULL;
    }
    closedir(folder);
    return found;
}

/* ---- Results ---- */

typedef struct rank_batch {
    uint64_t ids[BATCH];
    int64_t offsets[BATCH + 1];
    size_t bags;
    float weights[BATCH]; /* powers of two, so that a fused multiply-add rounds as two steps do */
    float gradient[BATCH][DIM];
} rank_batch;

static void draw(rank_batch *batch, uint64_t seed, size_t count, size_t bags, bool weighted)
{
    batch->bags = bags;
    for (size_t i = 0; i < count; i++) {
        batch->ids[i] = random_below(&seed, IDS);
        batch->weights[i] = weighted ? (float)(1U << random_below(&seed, 3)) : 1;
    }
    for (size_t bag = 0; bag <= bags; bag++) batch->offsets[bag] = (int64_t)(count * bag / bags);
    for (size_t bag = 0; bag < bags; bag++)
        for (size_t d = 0; d < DIM; d++) batch->gradient[bag][d] = random_float(&seed);
}

static void add_row(float *to, const float *row, float factor)
{
    for (size_t d = 0; d < DIM; d++) to[d] += factor * row[d];
}

static float model[IDS][DIM];

/* Each rank adds its gradients in input order, and those sums are added in rank order. */
static void update_model(const rank_batch *batches)
{
    static float total[IDS][DIM], sums[IDS][DIM];
    memset(total, 0, sizeof total);
    for (const rank_batch *batch = batches; batch < batches + RANKS; batch++) {
        memset(sums, 0, sizeof sums);
        for (size_t bag = 0; bag < batch->bags; bag++)
            for (int64_t i = batch->offsets[bag]; i < batch->offsets[bag + 1]; i++)
                add_row(sums[batch->ids[i]], batch->gradient[bag], batch->weights[i]);
        for (size_t id = 0; id < IDS; id++) add_row(total[id], sums[id], 1);
    }
    for (size_t id = 0; id < IDS; id++) add_row(model[id], total[id], -1);
}

static void assert_pooled(const rank_batch *batch, float (*pooled)[DIM])
{
    for (size_t bag = 0; bag < batch->bags; bag++) {
        float expected[DIM] = {0};
        for (int64_t i = batch->offsets[bag]; i < batch->offsets[bag + 1]; i++)
            add_row(expected, model[batch->ids[i]], batch->weights[i]);
        assert_memory_equal(pooled[bag], expected, sizeof expected);
    }
}

/* The batches grow, which replaces the shared files. */
static void train_beside_model(ebb_store *store, int step)
{
    static rank_batch batches[RANKS];
    static float pooled[BATCH][DIM];
    for (int r = 0; r < RANKS; r++) {
        size_t count = (size_t)MIN(300 * (1 + step + r), BATCH);
        draw(&batches[r], (uint64_t)step * RANKS + (uint64_t)r, count, step % 3 == 2 ? count : 8,
             step % 2);
    }
    const rank_batch *own = &batches[comm.rank];
    ebb_input input = {sizeof input,
                       own->ids,
                       (size_t)own->offsets[own->bags],
                       own->offsets,
                       .num_offsets = own->bags + 1,
                       .features = (const char *[]){"t"},
                       .num_features = 1};
    if (step % 2) input.weights = own->weights;
    ebb_output output = {sizeof output, pooled[0], .pooled_len = own->bags * DIM};
    ebb_gradient gradient = {sizeof gradient, .pooled = own->gradient[0],
                             .pooled_len = own->bags * DIM};
    assert_ok(ebb_forward(store, &input, &output, &gradient.batch));
    assert_pooled(own, pooled);
    if (step % 4 == 3) {
        assert_ok(ebb_lookup(store, &input, &output));
        assert_pooled(own, pooled);
    }
    assert_ok(ebb_backward(store, &gradient, 1, 1));
    update_model(batches);
}

/* A limit on the size of files keeps a rank from sharing, as another host or container would. */
static void train_with_outsider(int outsider)
{
    bool is_outside = outsider == EVERYBODY || outsider == comm.rank;
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    if (is_outside) setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, limit.rlim_max});
    ebb_store *store = open_rank("{" SGD ", " ONE_TABLE "}");
    for (int step = 0; step < 9; step++) train_beside_model(store, step);
    /* A rank asks each other for over 500 rows. Their ids take a sixteenth of that. */
    for (int r = 0; r < RANKS; r++)
        if (r != comm.rank)
            assert_int_equal(most_sent[r] > sizeof(float) * DIM * 500 / 4,
                             is_outside || r == outsider);
    assert_int_equal(shared_bytes_mapped() > 0, !is_outside);
    close_store(store);
}

static void rows_bypass_the_communicator_where_they_can_and_keep_their_bits(void **state)
{
    (void)state;
    const int outsiders[] = {NOBODY, 1, 2, EVERYBODY};
    for (size_t i = 0; i < COUNT_OF(outsiders); i++)
        run_job(train_with_outsider, outsiders[i], NOBODY);
}

/* ---- Memory ---- */

static void watch_the_memory(int unused)
{
    (void)unused;
    ebb_store *store = open_rank("{" SGD ", " ONE_TABLE "}");
    simple_call call = call_of_range(store, "t", 0, 12000);
    uint64_t before = stats_of(store).store_bytes;
    assert_ok(ebb_lookup(store, &call.input, &call.output));
    /* A third of the rows are asked of each other rank, and as many are served to it. */
    size_t shared = shared_bytes_mapped(), rows = sizeof(float) * DIM * 4 * 4000;
    assert_in_range(shared, rows, rows + rows / 4);
    assert_true(stats_of(store).store_bytes >= before + shared);
    assert_true(status_bytes("RssShmem:") >= (int64_t)shared);
    assert_false(has_shared_descriptor());

    int ending;
    pid_t child = fork();
    if (!child) _exit(shared_bytes_mapped() > 0);
    waitpid(child, &ending, 0);
    assert_int_equal(ending, 0);

    assert_ok(ebb_evict(store));
    assert_int_equal(shared_bytes_mapped(), 0);
    assert_ok(call_train(&call, store));
    assert_true(shared_bytes_mapped() > 0);
    call_free(&call);
    close_store(store);
    assert_int_equal(shared_bytes_mapped(), 0);
}

static void shared_memory_is_counted_private_and_given_back(void **state)
{
    (void)state;
    run_job(watch_the_memory, 0, NOBODY);
}

/* The last rank has little room. The first asks it for more rows than that, each of 4 KiB. */
static void ask_too_much(int unused)
{
    (void)unused;
    int64_t limit = resident_bytes() + (int64_t)(comm.rank == RANKS - 1 ? 48 * MIB : 2 * GIB);
    ebb_store *store = open_rank("{" SGD ", memory: {limit: %lldB}, tables: [" TABLE ", "
                                 "{name: wide, dim: 1024}]}",
                                 (long long)limit);
    train_beside_model(store, 0);
    size_t count = comm.rank ? 0 : 36000;
    float pooled[1024];
    ebb_input input = {sizeof input,
                       id_range(0, count),
                       count,
                       (int64_t[]){0, (int64_t)count},
                       2,
                       .features = (const char *[]){"wide"},
                       .num_features = 1};
    ebb_output output = {sizeof output, pooled, .pooled_len = COUNT_OF(pooled)};
    (void)take_peak_resident_bytes();
    assert_refused(ebb_forward(store, &input, &output, &(ebb_batch){0}), EBB_NO_MEMORY,
                   "The call is too large");
    assert_true(take_peak_resident_bytes() < limit);
    assert_int_equal(shared_bytes_mapped(), 0);
    for (int step = 1; step < 3; step++) train_beside_model(store, step);
    assert_true(shared_bytes_mapped() > 0);
}

static void a_call_that_would_pass_one_rank_s_limit_is_refused_on_all(void **state)
{
    (void)state;
    if (SANITIZED) skip();
    run_job(ask_too_much, 0, NOBODY);
}

/* ---- Lost ranks and strangers ---- */

/* A short timeout could end a wait for a rank that is only slow, so it is cut after the kill. */
static int cut_timeout_if_lost(void *context)
{
    if (*is_dying) (*(ebb_store **)context)->comm.timeout_seconds = 0.01;
    return false;
}

static void lose_a_rank(int exchanges)
{
    ebb_store *store;
    ebb_open_options options = {
        .comm = &comm, .interrupted = cut_timeout_if_lost, .interrupted_context = &store};
    store = open_store_with(&options, "{" SGD ", " ONE_TABLE "}");
    train_range(store, "t", 0, 100);
    if (comm.rank == 1) exchanges_to_live = exchanges;
    simple_call call = call_of_range(store, "t", 0, 1000);
    assert_refused(call_train(&call, store), EBB_TIMEOUT, "another rank is dead");
    close_store(store);
    assert_int_equal(shared_bytes_mapped(), 0);
    assert_false(has_shared_descriptor());
}

/* Three exchanges deliver the ids, three replace the files, and three more end the step. */
static void a_kill_at_any_exchange_ends_the_wait_and_leaves_nothing(void **state)
{
    (void)state;
    for (int exchanges = 0; exchanges < 9; exchanges++) {
        *is_dying = 0;
        run_job(lose_a_rank, exchanges, 1);
    }
}

static void a_file_opens_only_by_its_token_and_while_its_maker_offers_it(void **state)
{
    (void)state;
    shared_file file = shared_file_create(8192), another_s = file;
    another_s.token[1]++;
    assert_int_equal(shared_file_open(&another_s, 0, 4096), NO_DESCRIPTOR);
    int opened = shared_file_open(&file, 4096, 4096);
    assert_int_equal(lseek(opened, 0, SEEK_END), 8192);
    close(opened);
    close(file.descriptor);
    assert_int_equal(shared_file_open(&file, 0, 4096), NO_DESCRIPTOR);
}

int main(void)
{
    is_dying = shared_create(sizeof *is_dying);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_bypass_the_communicator_where_they_can_and_keep_their_bits),
        cmocka_unit_test(shared_memory_is_counted_private_and_given_back),
        cmocka_unit_test(a_call_that_would_pass_one_rank_s_limit_is_refused_on_all),
        cmocka_unit_test(a_kill_at_any_exchange_ends_the_wait_and_leaves_nothing),
        cmocka_unit_test(a_file_opens_only_by_its_token_and_while_its_maker_offers_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
