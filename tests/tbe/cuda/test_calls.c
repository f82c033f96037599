/* What calls on a GPU cost, and how they fail. */
#include "tests/tbe/cuda/trainer.h"

#include <math.h>
#include <string.h>

static const char CONFIG[] = "tables: [{name: a, dim: 64}, {name: b, dim: 64, pooling: none}]";
static const batch_recipe USUAL = {.samples = 50, .longest_bag = 6, .id_count = 200};

enum { ROW_BYTES = 64 * sizeof(float) };

static void finish(trainer *self)
{
    trainer_close(self, false);
    trace_free(&self->results);
}

static trace rows_of(trainer *self)
{
    trainer_settle(self);
    trace_free(&self->results);
    trainer_note_rows(self, 0, USUAL.id_count);
    trace rows = self->results;
    self->results = (trace){0};
    return rows;
}

/* Frees `before`. */
static void assert_rows_unchanged(trainer *self, trace *before)
{
    trace after = rows_of(self);
    assert_true(traces_are_identical(before, &after));
    trace_free(before);
    trace_free(&after);
}

/* Overwrites part of a lent array. */
static void poke(const void *address, const void *value, size_t bytes)
{
    assert_cuda(cudaDeviceSynchronize());
    assert_cuda(cudaMemcpy((void *)address, value, bytes, cudaMemcpyHostToDevice));
    assert_cuda(cudaDeviceSynchronize());
}

static ebb_status forward(trainer *self, drawn_batch *batch)
{
    return ebb_forward(self->store, &batch->input, &batch->output, &batch->gradient.batch);
}

static void what_only_the_cpu_does_is_refused(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    drawn_batch batch;
    trainer_forward(&self, &USUAL, &batch);
    double norm;
    assert_refused(ebb_grad_norm(self.store, &batch.gradient, 1, &norm), EBB_INVALID_ARGUMENT,
                   "`device: cpu`");
    batch.input.no_touch = true;
    assert_refused(forward(&self, &batch), EBB_INVALID_ARGUMENT, "`device: cpu`");
    finish(&self);
}

static void a_restore_replaces_the_cached_rows(void **state)
{
    (void)state;
    char *folder = temp_folder_create();
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    trainer_run(&self, &USUAL, 2);
    assert_ok(ebb_checkpoint(self.store, folder, NULL));
    trace saved = rows_of(&self);
    trainer_run(&self, &USUAL, 2);
    assert_ok(ebb_restore(self.store, NULL, folder, NULL));
    assert_rows_unchanged(&self, &saved);
    trainer_run(&self, &USUAL, 2);
    finish(&self);
    temp_folder_remove(folder);
}

static void bad_offsets_are_refused_by_position(void **state)
{
    (void)state;
    static const struct {
        size_t position;
        int64_t value;
        const char *message;
    } cases[] = {{0, 1, "offsets[0]"},          {40, -5, "offsets[40]"},
                 {70, 3, "offsets[70]"},        {20, INT64_MAX, "offsets[2"},
                 {100, 100000, "offsets[100]"}, {50, INT64_MIN, "offsets[50]"}};
    trainer self;
    trainer_open(&self, CONFIG, "40KiB");
    trainer_run(&self, &USUAL, 2);
    trace before = rows_of(&self);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        drawn_batch batch;
        trainer_draw(&self, &USUAL, 0, &batch);
        poke(batch.input.offsets + cases[i].position, &cases[i].value, sizeof(int64_t));
        assert_refused(forward(&self, &batch), EBB_INVALID_ARGUMENT, cases[i].message);
        assert_refused(ebb_lookup(self.store, &batch.input, &batch.output), EBB_INVALID_ARGUMENT,
                       cases[i].message);
        assert_refused(ebb_prefetch(self.store, &batch.input), EBB_INVALID_ARGUMENT,
                       cases[i].message);
        batch.input.num_offsets = 1;
        batch.output.pooled_len = 0;
        assert_refused(forward(&self, &batch), EBB_INVALID_ARGUMENT, "offsets[0]");
    }
    assert_rows_unchanged(&self, &before);
    finish(&self);
}

static void bad_arrays_are_refused(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    trainer_run(&self, &USUAL, 1);
    trace before = rows_of(&self);
    batch_recipe recipe = USUAL;
    recipe.scores = true;
    drawn_batch batch;
    trainer_draw(&self, &recipe, 0, &batch);

    static const uint64_t host_ids[1000];
    ebb_input input = batch.input;
    input.ids = host_ids;
    assert_refused(ebb_lookup(self.store, &input, &batch.output), EBB_INVALID_ARGUMENT,
                   "`ids` is in host memory");
    float *rows = batch.rows[1];
    batch.rows[1] = NULL;
    assert_refused(forward(&self, &batch), EBB_INVALID_ARGUMENT, "\"b\" has `pooling: none`");
    batch.rows[1] = rows;
    poke(batch.input.scores + 9, &(float){INFINITY}, sizeof(float));
    assert_refused(forward(&self, &batch), EBB_INVALID_ARGUMENT, "scores[9]");
    assert_rows_unchanged(&self, &before);
    finish(&self);
}

static void a_gradient_that_is_not_finite_is_skipped_and_reported_later(void **state)
{
    (void)state;
    for (int unpooled = 0; unpooled < 2; unpooled++) {
        trainer self;
        trainer_open(&self, CONFIG, unpooled ? "1MiB" : "16KiB");
        drawn_batch batch;
        trainer_forward(&self, &USUAL, &batch);
        trainer_note_rows(&self, 0, USUAL.id_count);
        trace before = self.results;
        self.results = (trace){0};
        poke(unpooled ? batch.row_grads[1] + batch.row_floats[1] - 1 : batch.gradient.pooled + 77,
             &(float){NAN}, sizeof(float));
        assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));
        assert_refused(forward(&self, &batch), EBB_NOT_FINITE, "its update was skipped");
        assert_rows_unchanged(&self, &before);

        trainer_forward(&self, &USUAL, &batch);
        poke(batch.gradient.pooled, &(float){-INFINITY}, sizeof(float));
        assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));
        finish(&self);
        assert_non_null(strstr(last_warning, "its update was skipped"));
    }
}

static void more_than_the_gpu_has_is_refused(void **state)
{
    (void)state;
    trainer self = {0};
    assert_refused(trainer_try_open(&self, CONFIG, "4000GiB", 0, NULL), EBB_NO_MEMORY,
                   "memory.device asks for 4096000.0 MiB, but the GPU has");
    assert_refused(trainer_try_open(&self, CONFIG, "1MiB", 99, NULL), EBB_DEVICE_ERROR,
                   "cuda:99 does not exist");
    trainer_open(&self, CONFIG, "0.1%");
    trainer_run(&self, &USUAL, 1);
    finish(&self);
}

static void a_batch_larger_than_the_cache_warns(void **state)
{
    (void)state;
    for (int fits = 0; fits < 2; fits++) {
        trainer self;
        trainer_open(&self, CONFIG, fits ? "1MiB" : "16KiB");
        last_warning[0] = '\0';
        trainer_run(&self, &USUAL, 1);
        assert_true((strstr(last_warning, "memory.device") == NULL) == fits);
        finish(&self);
    }
}

static void train_briefly(trainer *self)
{
    trainer_run(self, &(batch_recipe){.samples = 8, .longest_bag = 6, .id_count = 40}, 3);
    trainer_note_rows(self, 0, 40);
}

/* Rows scatter over it, so most lie beyond 2^32 bytes, and some beyond 2^31 floats. */
static void a_cache_of_ten_gibibytes(void **state)
{
    (void)state;
    size_t free_bytes, total_bytes;
    assert_cuda(cudaMemGetInfo(&free_bytes, &total_bytes));
    if (free_bytes < 11 * GIB) skip();
    assert_matches_cpu("tables: [{name: t, dim: 4096}]", train_briefly,
                       (const char *[]){"10GiB", NULL});
}

#ifdef CUDA_EMULATION
typedef struct traffic {
    uint64_t to_device, to_host, syncs;
} traffic;

static traffic traffic_since(emulation_counters start)
{
    return (traffic){emulation_seen.bytes_to_device - start.bytes_to_device,
                     emulation_seen.bytes_to_host - start.bytes_to_host,
                     emulation_seen.host_syncs - start.host_syncs};
}

static traffic step_on(trainer *self, drawn_batch *batch)
{
    emulation_counters start = emulation_seen;
    assert_ok(forward(self, batch));
    assert_ok(ebb_backward(self->store, &batch->gradient, 1, 1));
    assert_ok(ebb_step(self->store, NULL, NULL));
    return traffic_since(start);
}

static void draw(trainer *self, const batch_recipe *recipe, drawn_batch *batch)
{
    trainer_draw(self, recipe, 0, batch);
    trainer_draw_gradient(self, 0, batch);
}

static void a_batch_that_hits_moves_no_row_and_waits_once(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    batch_recipe recipe = USUAL;
    recipe.weights = recipe.scores = true;
    drawn_batch batch;
    draw(&self, &recipe, &batch);
    traffic first = step_on(&self, &batch);
    uint64_t rows = trainer_table_stats(&self, "a").inserts;
    uint64_t all_rows = rows + trainer_table_stats(&self, "b").inserts;
    /* New rows are made on the GPU. */
    assert_in_range(first.to_device, 1, all_rows * ROW_BYTES / 4);

    for (int step = 1; step <= 150; step++) {
        traffic hit = step_on(&self, &batch);
        assert_int_equal(hit.to_device, 0);
        assert_in_range(hit.to_host, 0, ROW_BYTES / 2);
        assert_int_equal(hit.syncs, 1);
    }
    ebb_table_stats stats = trainer_table_stats(&self, "a");
    assert_int_equal(stats.device_hits, 150 * rows);
    assert_int_equal(stats.memory_hits + stats.inserts, rows);

    emulation_counters start = emulation_seen;
    ebb_gradient both[2];
    for (int i = 0; i < 2; i++) {
        assert_ok(forward(&self, &batch));
        both[i] = batch.gradient;
    }
    assert_ok(ebb_backward(self.store, both, 2, 1));
    assert_ok(ebb_lookup(self.store, &batch.input, &batch.output));
    assert_int_equal(traffic_since(start).syncs, 3);
    assert_int_equal(traffic_since(start).to_device, 0);
    finish(&self);
}

static void prefetch_takes_the_misses_off_the_step(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, "tables: [{name: a, dim: 64}]", "160KiB");
    drawn_batch batch;
    for (int prefetches = 0; prefetches < 2; prefetches++) {
        draw(&self, &USUAL, &batch);
        step_on(&self, &batch);
        drawn_batch others;
        draw(&self, &(batch_recipe){500, 6, .first_id = 1000, .id_count = 100000}, &others);
        step_on(&self, &others);

        uint64_t hits = trainer_table_stats(&self, "a").memory_hits;
        if (prefetches) assert_ok(ebb_prefetch(self.store, &batch.input));
        traffic step = step_on(&self, &batch);
        uint64_t misses = trainer_table_stats(&self, "a").memory_hits - hits;
        assert_true((misses == 0) == prefetches);
        /* A miss and its victim each cost one record, and a few bytes to name it. */
        assert_in_range(step.to_device, misses * ROW_BYTES, misses * (ROW_BYTES + 64));
        assert_in_range(step.to_host, 0, misses * (ROW_BYTES + 64) + ROW_BYTES / 2);
        assert_int_equal(step.syncs, prefetches ? 1 : 2);
    }
    finish(&self);
}

/* A round's step writes back the rows that leave and others' usage, but not the whole cache. */
static void a_round_moves_only_the_rows_that_leave(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self,
                 "tables: [{name: a, dim: 256}]\n"
                 "eviction: {check_interval: 5, check_lag: 0, spread: 4,\n"
                 "           triggers: {ID_COUNT: {above: 2000, target: 1900}}}",
                 "8MiB");
    trainer_run(&self, &(batch_recipe){.samples = 190, .longest_bag = 6, .id_count = 1000000}, 4);
    emulation_counters start = emulation_seen;
    for (int step = 0; step < 4; step++) assert_ok(ebb_step(self.store, NULL, NULL));
    ebb_table_stats stats = trainer_table_stats(&self, "a");
    assert_in_range(stats.spilled, 100, stats.inserts / 4);
    assert_in_range(traffic_since(start).to_host, stats.spilled * 1024,
                    stats.spilled * 1056 + stats.inserts * 64);
    finish(&self);
}

/* Repeats a call if it runs out of memory. */
#define UNTIL_DONE(call, countdown)                                                                \
    do {                                                                                           \
        emulation_planted.fail_allocation = (countdown);                                           \
        ebb_status result = (call);                                                                \
        (countdown) = emulation_planted.fail_allocation;                                           \
        emulation_planted.fail_allocation = 0;                                                     \
        if (result == EBB_OK) break;                                                               \
        assert_int_equal(result, EBB_NO_MEMORY);                                                   \
        assert_ok(call);                                                                           \
    } while (0)

static trace train_with_a_failure(int *countdown)
{
    trainer self = {0};
    UNTIL_DONE(trainer_try_open(&self, "tables: [{name: a, dim: 8}]", "4KiB", 0, NULL), *countdown);
    batch_recipe recipe = {.longest_bag = 4, .id_count = 100, .weights = true};
    for (recipe.samples = 5; recipe.samples <= 45; recipe.samples += 20) {
        drawn_batch batch;
        draw(&self, &recipe, &batch);
        UNTIL_DONE(forward(&self, &batch), *countdown);
        UNTIL_DONE(ebb_erase(self.store, "a", (const uint64_t[]){1, 2, 3}, 3), *countdown);
        UNTIL_DONE(ebb_backward(self.store, &batch.gradient, 1, 1), *countdown);
    }
    trainer_note_rows(&self, 0, recipe.id_count);
    trainer_close(&self, false);
    return self.results;
}

static void any_allocation_may_fail(void **state)
{
    (void)state;
    uint64_t live = emulation_seen.allocations;
    int left = 0, failures = 0;
    trace expected = train_with_a_failure(&left);
    while (left == 0) {
        left = ++failures;
        trace got = train_with_a_failure(&left);
        assert_true(traces_are_identical(&expected, &got));
        assert_int_equal(emulation_seen.allocations, live);
        trace_free(&got);
    }
    assert_true(failures > 40);
    trace_free(&expected);
}
#endif

int main(void)
{
    require_gpus(1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_offsets_are_refused_by_position),
        cmocka_unit_test(bad_arrays_are_refused),
        cmocka_unit_test(what_only_the_cpu_does_is_refused),
        cmocka_unit_test(a_restore_replaces_the_cached_rows),
        cmocka_unit_test(a_gradient_that_is_not_finite_is_skipped_and_reported_later),
        cmocka_unit_test(more_than_the_gpu_has_is_refused),
        cmocka_unit_test(a_batch_larger_than_the_cache_warns),
#ifdef CUDA_EMULATION
        cmocka_unit_test(a_batch_that_hits_moves_no_row_and_waits_once),
        cmocka_unit_test(prefetch_takes_the_misses_off_the_step),
        cmocka_unit_test(a_round_moves_only_the_rows_that_leave),
        cmocka_unit_test(any_allocation_may_fail),
#endif
        cmocka_unit_test(a_cache_of_ten_gibibytes),
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
