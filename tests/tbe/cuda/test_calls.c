/* How calls on a GPU fail. */
#include "tests/tbe/cuda/trainer.h"

#include <math.h>
#include <string.h>

static const char CONFIG[] = "tables: [{name: a, dim: 64}, {name: b, dim: 64, pooling: none}]";
static const batch_recipe USUAL = {.samples = 50, .longest_bag = 6, .id_count = 200};

/* Frees `before`. */
static void assert_rows_unchanged(trainer *self, trace *before)
{
    trace after = trainer_rows(self, USUAL.id_count);
    assert_true(traces_are_identical(before, &after));
    trace_free(before);
    trace_free(&after);
}

static ebb_status forward(trainer *self, drawn_batch *batch)
{
    return ebb_forward(self->store, &batch->input, &batch->output, &batch->gradient.batch);
}

static void a_norm_reports_at_once_that_it_is_not_finite(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    drawn_batch batch;
    trainer_forward(&self, &USUAL, &batch);
    poke(batch.row_grads[1] + 5, &(float){NAN}, sizeof(float));
    double norm;
    assert_refused(ebb_grad_norm(self.store, &batch.gradient, 1, &norm), EBB_NOT_FINITE,
                   "not finite");
    trainer_draw_gradient(&self, 0, &batch);
    assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));
    trainer_run(&self, &USUAL, 1);
    trainer_discard(&self);
}

static void a_restore_replaces_the_cached_rows(void **state)
{
    (void)state;
    char *folder = temp_folder_create();
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    trainer_run(&self, &USUAL, 2);
    assert_ok(ebb_checkpoint(self.store, folder, NULL));
    trace saved = trainer_rows(&self, USUAL.id_count);
    trainer_run(&self, &USUAL, 2);
    assert_ok(ebb_restore(self.store, NULL, folder, NULL));
    assert_rows_unchanged(&self, &saved);
    trainer_run(&self, &USUAL, 2);
    trainer_discard(&self);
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
    trace before = trainer_rows(&self, USUAL.id_count);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        drawn_batch batch;
        trainer_draw(&self, &USUAL, 0, &batch);
        poke(batch.input.offsets + cases[i].position, &cases[i].value, sizeof(int64_t));
        assert_refused(forward(&self, &batch), EBB_INVALID_ARGUMENT, cases[i].message);
        assert_refused(ebb_lookup(self.store, &batch.input, &batch.output), EBB_INVALID_ARGUMENT,
                       cases[i].message);
        batch.input.num_offsets = 1;
        batch.output.pooled_len = 0;
        assert_refused(forward(&self, &batch), EBB_INVALID_ARGUMENT, "offsets[0]");
    }
    assert_rows_unchanged(&self, &before);
    trainer_discard(&self);
}

static void bad_arrays_are_refused(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    trainer_run(&self, &USUAL, 1);
    trace before = trainer_rows(&self, USUAL.id_count);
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
    trainer_discard(&self);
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
        trainer_discard(&self);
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
    trainer_discard(&self);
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
        trainer_discard(&self);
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
        trainer_draw(&self, &recipe, 0, &batch);
        trainer_draw_gradient(&self, 0, &batch);
        batch.input.prefetched = recipe.samples == 25;
        if (batch.input.prefetched) UNTIL_DONE(ebb_prefetch(self.store, &batch.input), *countdown);
        UNTIL_DONE(forward(&self, &batch), *countdown);
        UNTIL_DONE(ebb_erase(self.store, "a", (const uint64_t[]){1, 2, 3}, 3), *countdown);
        UNTIL_DONE(ebb_grad_norm(self.store, &batch.gradient, 1, &(double){0}), *countdown);
        UNTIL_DONE(ebb_backward(self.store, &batch.gradient, 1, 1), *countdown);
    }
    trainer_note_rows(&self, 0, recipe.id_count);
    trainer_close(&self, false);
    return self.results;
}

static void a_capturing_stream_is_refused(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, CONFIG, "1MiB");
    drawn_batch batch;
    trainer_draw(&self, &USUAL, 0, &batch);
    assert_ok(forward(&self, &batch));
    trainer_draw_gradient(&self, 0, &batch);
    emulation_counters before = emulation_seen;
    emulation_planted.capturing = self.streams[0];
    assert_refused(ebb_prefetch(self.store, &batch.input), EBB_INVALID_ARGUMENT, "CUDA graph");
    assert_refused(ebb_lookup(self.store, &batch.input, &batch.output), EBB_INVALID_ARGUMENT,
                   "CUDA graph");
    assert_refused(ebb_backward(self.store, &batch.gradient, 1, 1), EBB_INVALID_ARGUMENT,
                   "CUDA graph");
    emulation_planted.capturing = NULL;
    assert_true(emulation_seen.launches == before.launches &&
                emulation_seen.copies == before.copies);
    assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));
    trainer_discard(&self);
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
    require_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_offsets_are_refused_by_position),
        cmocka_unit_test(bad_arrays_are_refused),
        cmocka_unit_test(a_norm_reports_at_once_that_it_is_not_finite),
        cmocka_unit_test(a_restore_replaces_the_cached_rows),
        cmocka_unit_test(a_gradient_that_is_not_finite_is_skipped_and_reported_later),
        cmocka_unit_test(more_than_the_gpu_has_is_refused),
        cmocka_unit_test(a_batch_larger_than_the_cache_warns),
#ifdef CUDA_EMULATION
        cmocka_unit_test(a_capturing_stream_is_refused),
        cmocka_unit_test(any_allocation_may_fail),
#endif
        cmocka_unit_test(a_cache_of_ten_gibibytes),
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
