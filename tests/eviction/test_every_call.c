/* Every call of a store stays under a tight memory limit, on one rank and routed, with calls and
 * tables of the usual size and of ten times that. The judge is the kernel's VmHWM. Such tables take
 * minutes, so the large calls get tables of three times the size unless EBBKV_LONG_TESTS=1. */
#include "tests/support/mpi/world.h"

#include "kvstore/base/alloc.h"
#include "tests/eviction/policy_text.h"
#include "tests/support/process.h"

#include <stdio.h>
#include <string.h>

/* For each rank, at the usual size. The rows take about twice the room. */
enum { NARROW_ROWS = 400000, WIDE_ROWS = 40000, WIDE_DIM = 256, CALL_IDS = 100000, BAGS = 100 };
static const int64_t ROOM = 44 * MIB;

#define TABLES "tables: [{name: narrow, dim: 8}, {name: wide, dim: 256}]"

typedef struct job {
    ebb_store *store;
    char path[256];
    int64_t limit;
    uint64_t steps;
    size_t scale;  /* of the tables */
    size_t count;  /* of the ids in a call */
    size_t erased; /* narrow rows, on each rank */

    /* The caller's arrays, which are resident before the limit is set. */
    uint64_t *ids;
    int64_t offsets[BAGS + 1];
    float *floats, pooled[BAGS * WIDE_DIM];
    ebb_input input;
    ebb_output output;
} job;

static void expect_bounded(const job *self, const char *call)
{
    int64_t peak = status_bytes("VmHWM:");
    if (peak > self->limit)
        fail_msg("after %lu steps, %s took %.1f MiB, of a limit of %.1f. The last warning: %s",
                 (unsigned long)self->steps, call, (double)peak / MIB, (double)self->limit / MIB,
                 logs_last(EBB_LOG_WARNING, ""));
}

#define BOUNDED(self, call)                                                                        \
    do {                                                                                           \
        assert_ok(call);                                                                           \
        expect_bounded(self, #call);                                                               \
    } while (0)

static void open_job(job *self, bool readonly)
{
    ebb_open_options options = {.comm = world, .path = self->path, .readonly = readonly};
    BOUNDED(self, try_open(&self->store, &options,
                           "{threads: 2, memory: {limit: %ld B}, " TABLES "}", (long)self->limit));
}

/* Ids that differ between ranks, from `first` on and `apart`. They wrap around at the table's end.
 */
static void set_batch(job *self, const char *const *table, size_t count, uint64_t first,
                      uint64_t apart)
{
    bool is_wide = strcmp(*table, "wide") == 0;
    uint64_t rows = self->scale * (is_wide ? WIDE_ROWS : NARROW_ROWS);
    for (size_t i = 0; i < count; i++)
        self->ids[i] = (first + i * apart) % rows * (uint64_t)ranks + (uint64_t)rank;
    for (size_t bag = 0; bag <= BAGS; bag++) self->offsets[bag] = (int64_t)(count * bag / BAGS);
    self->input = (ebb_input){sizeof(ebb_input), self->ids,        count, self->offsets, BAGS + 1,
                              .features = table, .num_features = 1};
    self->output =
        (ebb_output){sizeof(ebb_output), self->pooled, BAGS * (is_wide ? WIDE_DIM : 8), NULL};
}

static const char *const NARROW[] = {"narrow"}, *const WIDE[] = {"wide"};

static ebb_gradient forward(job *self)
{
    ebb_gradient gradient = {sizeof gradient, .pooled = self->pooled,
                             .pooled_len = self->output.pooled_len};
    BOUNDED(self, ebb_forward(self->store, &self->input, &self->output, &gradient.batch));
    return gradient;
}

static void train(job *self, const char *const *table, size_t count, uint64_t first)
{
    set_batch(self, table, count, first, 1);
    ebb_gradient gradient = forward(self);
    BOUNDED(self, ebb_backward(self->store, &gradient, 1, 1));
    BOUNDED(self, ebb_step(self->store, NULL, NULL));
    self->steps++;
}

static void fill(job *self)
{
    for (uint64_t step = 0; step < 100 * self->scale; step++) {
        train(self, NARROW, NARROW_ROWS / 100, step * NARROW_ROWS / 100);
        train(self, WIDE, WIDE_ROWS / 100, step * WIDE_ROWS / 100);
    }
    assert_true(stats_of_table(self->store, "wide").spilled > self->scale * WIDE_ROWS / 3);
}

/* So that each call meets a store whose memory is full. */
static void refill(job *self)
{
    for (uint64_t step = 0; step < 40; step++) train(self, WIDE, 1000, step * 1000);
}

static uint64_t rows_spilled(const job *self)
{
    return stats_of_table(self->store, "narrow").spilled +
           stats_of_table(self->store, "wide").spilled;
}

static void look_up(job *self)
{
    for (int is_wide = 0; is_wide < 2; is_wide++) {
        set_batch(self, is_wide ? WIDE : NARROW, self->count / (is_wide ? 5 : 1), 0, 3);
        BOUNDED(self, ebb_prefetch(self->store, &self->input));
        BOUNDED(self, ebb_lookup(self->store, &self->input, &self->output));
        /* All in one bag. */
        for (size_t bag = 1; bag < BAGS; bag++) self->offsets[bag] = 0;
        BOUNDED(self, ebb_lookup(self->store, &self->input, &self->output));
    }
}

static void read_rows(job *self)
{
    ebb_rows rows = {.size = sizeof rows, .counts = self->floats};
    set_batch(self, NARROW, self->count, 0, 3);
    BOUNDED(self, ebb_read(self->store, "narrow", self->ids, self->count, &rows));
    BOUNDED(self, ebb_owner(self->store, self->ids, self->count, (int32_t *)self->floats));
    size_t count;
    BOUNDED(self, ebb_items(self->store, "narrow", &(ebb_cursor){0}, self->count, self->ids, &rows,
                            &count));
    int64_t listed = (int64_t)count;
    MPI_Allreduce(MPI_IN_PLACE, &listed, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    size_t rows_left = self->scale * NARROW_ROWS - self->erased;
    assert_int_equal(listed, (size_t)ranks * MIN(self->count, rows_left));
    char *text;
    BOUNDED(self, ebb_stats_text(self->store, EBB_STATS_JSON, &text));
    ebb_free(text);
    BOUNDED(self, ebb_describe(self->store, &text));
    ebb_free(text);
}

/* Batches that take a good part of the room, two of them open at once. */
static void train_on_large_batches(job *self)
{
    ebb_gradient gradients[2];
    for (size_t i = 0; i < COUNT_OF(gradients); i++) {
        set_batch(self, i ? WIDE : NARROW, i ? 1500 : 15000, 7, 5);
        self->input.weights = memset(self->floats, 0, self->input.num_ids * sizeof(float));
        gradients[i] = forward(self);
    }
    double norm;
    BOUNDED(self, ebb_grad_norm(self->store, gradients, 2, &norm));
    gradients[1].weight_grads = self->floats;
    BOUNDED(self, ebb_weight_grads(self->store, &gradients[1]));
    BOUNDED(self, ebb_backward(self->store, gradients, 2, 1));
    BOUNDED(self, ebb_release(self->store, forward(self).batch));
    BOUNDED(self, ebb_set_lr(self->store, 0.1, NULL));
    BOUNDED(self, ebb_all_reduce(self->store, (int64_t[4]){0}, 4));
}

/* At the usual size these fit, once most rows have left. At ten times it they never can. */
static void make_calls_that_hold_their_rows(job *self)
{
    size_t count = self->count / (size_t)(ranks > 1 ? 2 : 1);
    for (int writes = 0; writes < 2; writes++) {
        refill(self);
        uint64_t spilled = rows_spilled(self), next = 0;
        set_batch(self, NARROW, count, 1, 2);
        if (writes) take_ids_of(self->store, rank, &next, self->ids, count);
        ebb_rows rows = {sizeof rows, .values = memset(self->floats, 0, count * 8 * sizeof(float))};
        ebb_batch batch;
        ebb_status result = writes ? ebb_write(self->store, "narrow", self->ids, count, &rows)
                                   : ebb_forward(self->store, &self->input, &self->output, &batch);
        expect_bounded(self, writes ? "a large write" : "a large forward");
        if (self->scale == 1) {
            assert_ok(result);
            if (!writes) assert_ok(ebb_release(self->store, batch));
        } else {
            assert_refused(result, EBB_NO_MEMORY, "The call is too large");
            assert_int_equal(rows_spilled(self), spilled);
        }
    }
    /* Few ids, whose rows are on disk. */
    set_batch(self, WIDE, WIDE_ROWS, 0, self->scale);
    assert_refused(ebb_forward(self->store, &self->input, &self->output, &(ebb_batch){0}),
                   EBB_NO_MEMORY, "The call is too large");
    expect_bounded(self, "a forward of wide rows");
}

static void erase_and_compact(job *self)
{
    refill(self);
    uint64_t next = 0;
    take_ids_of(self->store, rank, &next, self->ids, self->count);
    BOUNDED(self, ebb_erase(self->store, "narrow", self->ids, self->count));
    self->erased = self->count;
    assert_int_equal(count_found(self->store, "narrow", next - 1000, 1000), 0);
    refill(self);
    BOUNDED(self, ebb_compact(self->store));
}

static void save_and_restore(job *self)
{
    char copy[300];
    (void)snprintf(copy, sizeof copy, "%s/copy", self->path);
    refill(self);
    BOUNDED(self, ebb_checkpoint(self->store, NULL, NULL));
    refill(self);
    BOUNDED(self, ebb_checkpoint(self->store, copy, NULL));
    ebb_checkpoint_options in_background = {sizeof in_background, .no_wait = true};
    BOUNDED(self, ebb_checkpoint_with(self->store, &in_background, NULL));
    refill(self);
    BOUNDED(self, ebb_wait_checkpoint(self->store, NULL));
    BOUNDED(self, ebb_restore(self->store, NULL, copy, NULL));
    refill(self);
    BOUNDED(self, set_policy(self->store, "eviction: {order: lfu, expire: {min_count: 0.5}}"));
    BOUNDED(self, ebb_evict(self->store));
    BOUNDED(self, ebb_close(self->store, true));
}

static void serve(job *self)
{
    uint64_t steps[2];
    size_t count;
    open_job(self, true);
    look_up(self);
    read_rows(self);
    BOUNDED(self, ebb_checkpoints(self->store, steps, COUNT_OF(steps), &count));
    ebb_refresh_options to_oldest = {sizeof to_oldest, &steps[0]};
    BOUNDED(self, ebb_refresh_with(self->store, &to_oldest, NULL));
    look_up(self);
    BOUNDED(self, ebb_close(self->store, false));
}

static void *resident_array(size_t bytes)
{
    return memset(ballast_create(bytes), 0, bytes);
}

static void run_job(size_t call_scale, size_t scale)
{
    static job the_job;
    job *self = &the_job;
    *self = (job){.scale = scale, .count = call_scale * CALL_IDS};
    char *folder = rank ? NULL : temp_folder_create();
    if (folder) (void)snprintf(self->path, sizeof self->path, "%s", folder);
    MPI_Bcast(self->path, sizeof self->path, MPI_CHAR, 0, MPI_COMM_WORLD);
    self->ids = resident_array(self->count * sizeof *self->ids);
    self->floats = resident_array(self->count * 8 * sizeof(float));
    alloc_purge();
    take_peak_resident_bytes();
    /* Whatever else leaves, the disk tier keeps 2 bytes in memory for each row. */
    self->limit = resident_bytes() + ROOM + 2 * (int64_t)(scale - 1) * (NARROW_ROWS + WIDE_ROWS);

    open_job(self, false);
    fill(self);
    look_up(self);
    read_rows(self);
    train_on_large_batches(self);
    make_calls_that_hold_their_rows(self);
    erase_and_compact(self);
    save_and_restore(self);
    open_job(self, false);
    refill(self);
    BOUNDED(self, ebb_close(self->store, false));
    serve(self);

    print_message("rank %d: at most %.3f of the limit\n", rank,
                  (double)status_bytes("VmHWM:") / (double)self->limit);
    assert_true(status_bytes("VmHWM:") > self->limit - ROOM / 2);
    ballast_free(self->ids, self->count * sizeof *self->ids);
    ballast_free(self->floats, self->count * 8 * sizeof(float));
    MPI_Barrier(MPI_COMM_WORLD);
    if (folder) temp_folder_remove(folder);
}

static void at_the_usual_size(void **state)
{
    (void)state;
    run_job(1, 1);
}

static void at_ten_times_that(void **state)
{
    (void)state;
    run_job(10, long_tests() ? 10 : 3);
}

int main(int argc, char **argv)
{
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {ON_ALL_RANKS(at_the_usual_size),
                                       ON_ALL_RANKS(at_ten_times_that)};
    return SANITIZED ? SKIPPED : run_in_world(tests);
}
