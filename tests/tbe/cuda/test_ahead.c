/* Prefetching on a GPU never changes a result, whatever comes between it and its forward pass. */
#include "kvstore/base/text.h"
#include "tests/tbe/cuda/trainer.h"

#include <math.h>
#include <string.h>

#define TABLES "tables: [{name: a, dim: 8}, {name: b, dim: 6, optimizer: {type: adam, eps: 0.1}}]\n"

enum { IDS = 1000, STEPS = 16 };

static const batch_recipe USUAL = {.samples = 30, .longest_bag = 4, .id_count = IDS};

static void forward(trainer *self, drawn_batch *batch)
{
    assert_ok(ebb_forward(self->store, &batch->input, &batch->output, &batch->gradient.batch));
}

static void interfere(trainer *self, drawn_batch *other)
{
    uint64_t ids[100];
    for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = random_below(&self->seed, IDS);
    switch (random_below(&self->seed, 12)) {
    case 0:
        assert_ok(ebb_erase(self->store, "a", ids, COUNT_OF(ids)));
        break;
    case 1:
        assert_ok(ebb_lookup(self->store, &other->input, &other->output));
        break;
    case 2:
        trainer_note_rows(self, ids[0], 100);
        break;
    case 3:
        assert_ok(ebb_prefetch(self->store, &other->input));
        break;
    default:
        break;
    }
}

/* How the next script runs. */
static struct pipeline {
    uint32_t samples;
    size_t depth; /* batches from a prefetch to its forward pass */
    bool is_vouched_for, has_values, interferes;
} pipeline;

/* The host waits for the GPU only where the store does, so updates are still pending when the next
 * batch's misses come in. */
static void run_pipeline(trainer *self)
{
    static drawn_batch batches[STEPS + 2], other;
    batch_recipe recipe = USUAL;
    recipe.samples = pipeline.samples;
    recipe.weights = recipe.scores = pipeline.has_values;
    trainer_draw(self, &recipe, 1, &other);
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        trainer_draw(self, &recipe, 0, &batches[i]);
        trainer_draw_gradient(self, 0, &batches[i]);
    }
    if (self->gpu >= 0) assert_cuda(cudaDeviceSynchronize());
    for (size_t i = 0; i < STEPS; i++) {
        ebb_input next = batches[i + pipeline.depth].input;
        next.stream = self->streams[1];
        assert_ok(ebb_prefetch(self->store, &next));
        if (pipeline.interferes) interfere(self, &other);
        batches[i].input.prefetched = pipeline.is_vouched_for;
        forward(self, &batches[i]);
        if (pipeline.interferes) interfere(self, &other);
        assert_ok(ebb_backward(self->store, &batches[i].gradient, 1, 1));
        assert_ok(ebb_step(self->store, NULL, NULL));
    }
    trainer_settle(self);
    trainer_note_rows(self, 0, IDS);
}

static void a_pipeline_matches_the_cpu(void **state)
{
    (void)state;
    /* Room for all rows, for three batches, for about one, and for less. */
    static const char *const caches[] = {"1MiB", "48KiB", "20KiB", "8KiB", NULL};
    static const char *const configs[] = {
        TABLES, TABLES "eviction: {admit_after: 2, check_interval: 4, spread: 1,\n"
                       "           triggers: {ID_COUNT: {above: 150}}}"};
    for (unsigned way = 0; way < 8; way++) {
        pipeline.samples = USUAL.samples;
        pipeline.interferes = way & 1;
        pipeline.has_values = way & 2;
        pipeline.depth = way == 3 ? 0 : 1 + (way == 5);
        pipeline.is_vouched_for = way != 2 && way != 7;
        assert_matches_cpu(configs[way / 4], run_pipeline, caches);
    }
}

/* What the host writes for each table outgrows its staging memory, though no call waits for all. */
static void many_tables_match_the_cpu(void **state)
{
    (void)state;
    text layer = {0};
    text_append(&layer, "tables:\n");
    for (int i = 0; i < 500; i++) text_append(&layer, "- {name: t%d, dim: 1}\n", i);
    char *config;
    assert_ok(text_finish(&layer, &config));
    pipeline = (struct pipeline){.samples = 1, .depth = 1, .is_vouched_for = true};
    assert_matches_cpu(config, run_pipeline, (const char *[]){"4MiB", NULL});
    free(config);
}

static void copy_ids(trainer *self, const uint64_t *to, const ebb_input *from)
{
    size_t bytes = from->num_ids * sizeof *to;
    if (self->gpu < 0)
        memcpy((void *)to, from->ids, bytes);
    else
        assert_cuda(
            cudaMemcpyAsync((void *)to, from->ids, bytes, cudaMemcpyDeviceToDevice, from->stream));
}

/* The same bags each time, with other ids. */
static void draw_from(trainer *self, uint64_t first_id, drawn_batch *batch)
{
    self->seed = 7;
    trainer_draw(self, &(batch_recipe){30, 4, .first_id = first_id, .id_count = 300}, 0, batch);
    trainer_draw_gradient(self, 0, batch);
}

/* One array of ids serves every call, and is filled again as soon as its stream allows. */
static void refill_one_array(trainer *self)
{
    static drawn_batch batches[6], shared;
    draw_from(self, 0, &shared);
    for (size_t i = 0; i < COUNT_OF(batches); i++) draw_from(self, 100 * i, &batches[i]);
    for (size_t i = 0; i + 1 < COUNT_OF(batches); i++) {
        copy_ids(self, shared.input.ids, &batches[i + 1].input);
        assert_ok(ebb_prefetch(self->store, &shared.input));
        copy_ids(self, shared.input.ids, &batches[i].input);
        batches[i].input.ids = shared.input.ids;
        batches[i].input.offsets = shared.input.offsets;
        forward(self, &batches[i]);
        assert_ok(ebb_backward(self->store, &batches[i].gradient, 1, 1));
        assert_ok(ebb_step(self->store, NULL, NULL));
    }
    trainer_settle(self);
    trainer_note_rows(self, 0, IDS);
}

/* The first ids are prefetched, and then skipped. The second are trained on twice. */
static void skip_a_batch(trainer *self)
{
    static drawn_batch batch, second;
    draw_from(self, 0, &batch);
    draw_from(self, 500, &second);
    assert_ok(ebb_prefetch(self->store, &batch.input));
    copy_ids(self, batch.input.ids, &second.input);
    assert_ok(ebb_prefetch(self->store, &batch.input));
    batch.input.prefetched = true;
    for (int i = 0; i < 2; i++) {
        forward(self, &batch);
        assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
        assert_ok(ebb_step(self->store, NULL, NULL));
    }
    trainer_settle(self);
    trainer_note_rows(self, 0, IDS);
}

static void an_array_may_be_filled_again(void **state)
{
    (void)state;
    assert_matches_cpu(TABLES, refill_one_array, (const char *[]){"1MiB", NULL});
    assert_matches_cpu(TABLES, skip_a_batch, (const char *[]){"1MiB", NULL});
}

static void the_forward_pass_refuses_what_a_prefetch_took(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, TABLES, "1MiB");
    batch_recipe recipe = USUAL;
    recipe.weights = true;
    for (int bad_offsets = 0; bad_offsets < 2; bad_offsets++) {
        drawn_batch batch;
        trainer_draw(&self, &recipe, 0, &batch);
        if (bad_offsets)
            poke(batch.input.offsets + 3, &(int64_t){-1}, sizeof(int64_t));
        else
            poke(batch.input.weights + 3, &(float){NAN}, sizeof(float));
        assert_ok(ebb_prefetch(self.store, &batch.input));
        batch.input.prefetched = true;
        assert_refused(ebb_forward(self.store, &batch.input, &batch.output, &batch.gradient.batch),
                       EBB_INVALID_ARGUMENT, bad_offsets ? "offsets[3]" : "weights[3]");
    }
    assert_int_equal(trainer_table_stats(&self, "a").rows_in_memory, 0);
    trainer_discard(&self);
}

static void a_skipped_update_is_reported_two_steps_later_at_most(void **state)
{
    (void)state;
    static drawn_batch batches[5];
    trainer self;
    trainer_open(&self, TABLES, "1MiB");
    for (size_t i = 0; i < COUNT_OF(batches); i++) {
        trainer_draw(&self, &USUAL, 0, &batches[i]);
        trainer_draw_gradient(&self, 0, &batches[i]);
        batches[i].input.prefetched = true;
    }
    poke(batches[1].gradient.pooled, &(float){NAN}, sizeof(float));
    int reports = 0;
    for (drawn_batch *batch = batches; batch + 1 < batches + COUNT_OF(batches); batch++) {
        assert_ok(ebb_prefetch(self.store, &batch[1].input));
        ebb_status result =
            ebb_forward(self.store, &batch->input, &batch->output, &batch->gradient.batch);
        reports += result == EBB_NOT_FINITE;
        if (result != EBB_OK) forward(&self, batch);
        assert_ok(ebb_backward(self.store, &batch->gradient, 1, 1));
        assert_ok(ebb_step(self.store, NULL, NULL));
    }
    assert_int_equal(reports, 1);
    trainer_discard(&self);
}

int main(void)
{
    require_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_pipeline_matches_the_cpu),
        cmocka_unit_test(many_tables_match_the_cpu),
        cmocka_unit_test(an_array_may_be_filled_again),
        cmocka_unit_test(the_forward_pass_refuses_what_a_prefetch_took),
        cmocka_unit_test(a_skipped_update_is_reported_two_steps_later_at_most),
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
