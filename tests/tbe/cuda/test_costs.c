/* What calls cost, as the emulation counts it. */
#include "kvstore/base/text.h"
#include "tests/tbe/cuda/trainer.h"

#include <stdio.h>

static const batch_recipe USUAL = {.samples = 50, .longest_bag = 6, .id_count = 200};

enum { ROW_BYTES = 64 * sizeof(float) };

static emulation_counters seen_since(emulation_counters start)
{
    return (emulation_counters){.bytes_to_device =
                                    emulation_seen.bytes_to_device - start.bytes_to_device,
                                .bytes_to_host = emulation_seen.bytes_to_host - start.bytes_to_host,
                                .host_syncs = emulation_seen.host_syncs - start.host_syncs,
                                .launches = emulation_seen.launches - start.launches,
                                .copies = emulation_seen.copies - start.copies,
                                .lazy_loads = emulation_seen.lazy_loads - start.lazy_loads};
}

static void forward(trainer *self, drawn_batch *batch)
{
    assert_ok(ebb_forward(self->store, &batch->input, &batch->output, &batch->gradient.batch));
}

static emulation_counters step_on(trainer *self, drawn_batch *batch)
{
    emulation_counters start = emulation_seen;
    forward(self, batch);
    assert_ok(ebb_backward(self->store, &batch->gradient, 1, 1));
    assert_ok(ebb_step(self->store, NULL, NULL));
    return seen_since(start);
}

static void draw(trainer *self, const batch_recipe *recipe, drawn_batch *batch)
{
    trainer_draw(self, recipe, 0, batch);
    trainer_draw_gradient(self, 0, batch);
}

/* It must come first, while the process has loaded no kernel. */
static void no_kernel_loads_after_open(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, "tables: [{name: a, dim: 4}]", "16KiB");
    emulation_counters start = emulation_seen;
    trainer_run(&self, &USUAL, 2);
    trainer_run(&self, &(batch_recipe){2000, 4, .id_count = 5000, .weights = true}, 1);
    trainer_note_rows(&self, 0, 10);
    assert_int_equal(seen_since(start).lazy_loads, 0);
    trainer_discard(&self);
}

static void a_batch_that_hits_moves_no_row_and_waits_once(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, "tables: [{name: a, dim: 64}, {name: b, dim: 64, pooling: none}]", "1MiB");
    batch_recipe recipe = USUAL;
    recipe.weights = recipe.scores = true;
    drawn_batch batch;
    draw(&self, &recipe, &batch);
    emulation_counters first = step_on(&self, &batch);
    uint64_t rows = trainer_table_stats(&self, "a").inserts;
    uint64_t all_rows = rows + trainer_table_stats(&self, "b").inserts;
    /* New rows are made on the GPU. */
    assert_in_range(first.bytes_to_device, 1, all_rows * ROW_BYTES / 4);

    for (int step = 1; step <= 150; step++) {
        emulation_counters hit = step_on(&self, &batch);
        assert_in_range(hit.bytes_to_device, 0, 2 * 128);
        assert_in_range(hit.bytes_to_host, 0, 2 * 16);
        assert_int_equal(hit.host_syncs, 1);
        assert_in_range(hit.launches, 1, 20);
    }
    ebb_table_stats stats = trainer_table_stats(&self, "a");
    assert_int_equal(stats.device_hits, 150 * rows);
    assert_int_equal(stats.memory_hits + stats.inserts, rows);

    emulation_counters start = emulation_seen;
    ebb_gradient both[2];
    for (int i = 0; i < 2; i++) {
        forward(&self, &batch);
        both[i] = batch.gradient;
    }
    assert_ok(ebb_backward(self.store, both, 2, 1));
    assert_ok(ebb_lookup(self.store, &batch.input, &batch.output));
    assert_int_equal(seen_since(start).host_syncs, 3);
    trainer_discard(&self);
}

static emulation_counters cached_step(int features, int unpooled_every)
{
    text layer = {0};
    text_append(&layer, "tables:\n");
    for (int i = 0; i < features; i++)
        text_append(&layer, "- {name: t%d, dim: 4, pooling: %s}\n", i,
                    i % unpooled_every ? "sum" : "none");
    char *config;
    assert_ok(text_finish(&layer, &config));
    trainer self;
    trainer_open(&self, config, "4MiB");
    free(config);
    drawn_batch batch;
    draw(&self, &(batch_recipe){.samples = 20000 / features, .longest_bag = 2, .id_count = 20},
         &batch);
    step_on(&self, &batch);
    emulation_counters step = step_on(&self, &batch);
    print_message("%d features: %d launches, %d copies and memsets, %d sync\n", features,
                  (int)step.launches, (int)step.copies, (int)step.host_syncs);
    trainer_discard(&self);
    return step;
}

static void features_share_their_launches(void **state)
{
    (void)state;
    for (int unpooled_every = 1; unpooled_every <= 2; unpooled_every++) {
        emulation_counters few = cached_step(10, unpooled_every);
        emulation_counters many = cached_step(1000, unpooled_every);
        assert_in_range(many.launches, few.launches, 20);
        assert_int_equal(many.copies, few.copies);
        assert_true(few.host_syncs == 1 && many.host_syncs == 1);
    }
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
        batch.input.prefetched = prefetches;
        emulation_counters step = step_on(&self, &batch);
        uint64_t misses = trainer_table_stats(&self, "a").memory_hits - hits;
        assert_true((misses == 0) == prefetches);
        /* A miss and its victim each cost one record, and a few bytes to name it. */
        assert_in_range(step.bytes_to_device, misses * ROW_BYTES, misses * (ROW_BYTES + 64) + 128);
        assert_in_range(step.bytes_to_host, misses * ROW_BYTES, misses * (ROW_BYTES + 64) + 128);
        assert_in_range(step.host_syncs, 0, prefetches ? 0 : 3);
    }
    trainer_discard(&self);
}

/* The calls in the order of TorchRec's pipeline. Gives the costliest step after the first two, with
 * the syncs of its forward pass in *forward_syncs. */
static emulation_counters piped_step(const batch_recipe *recipe, const char *cache, int steps,
                                     bool is_vouched_for, uint64_t *forward_syncs)
{
    enum { BATCHES = 6 };
    static drawn_batch batches[BATCHES];
    trainer self;
    trainer_open(&self, "tables: [{name: a, dim: 16}, {name: b, dim: 16, pooling: none}]", cache);
    trainer_run(&self, recipe, 4);
    for (int i = 0; i < BATCHES; i++) draw(&self, recipe, &batches[i]);
    char *dense_is_done;
    assert_cuda(cudaMallocHost((void **)&dense_is_done, (size_t)steps));
    const char *one = trainer_lend(&self, "\1", 1, NULL);
    assert_cuda(cudaDeviceSynchronize());
    emulation_counters most = {0};
    *forward_syncs = 0;
    for (int step = 0; step < steps; step++) {
        drawn_batch *batch = &batches[step % BATCHES];
        ebb_input next = batches[(step + 1) % BATCHES].input;
        next.stream = self.streams[1];
        emulation_counters start = emulation_seen;
        assert_ok(ebb_prefetch(self.store, &next));
        batch->input.prefetched = is_vouched_for;
        uint64_t syncs = emulation_seen.host_syncs;
        forward(&self, batch);
        syncs = emulation_seen.host_syncs - syncs;
        dense_is_done[step] = 0;
        assert_cuda(
            cudaMemcpyAsync(&dense_is_done[step], one, 1, cudaMemcpyDeviceToHost, self.streams[0]));
        assert_ok(ebb_backward(self.store, &batch->gradient, 1, 1));
        assert_ok(ebb_step(self.store, NULL, NULL));
        if (step < 2) continue;
        /* The next batch has come in without waiting for this one's dense model. */
        assert_false(dense_is_done[step]);
        most.launches = MAX(most.launches, seen_since(start).launches);
        most.host_syncs = MAX(most.host_syncs, seen_since(start).host_syncs);
        *forward_syncs = MAX(*forward_syncs, syncs);
    }
    print_message("piped in %s: %d launches, %d syncs, of which %d in forward\n", cache,
                  (int)most.launches, (int)most.host_syncs, (int)*forward_syncs);
    trainer_discard(&self);
    assert_cuda(cudaFreeHost(dense_is_done));
    return most;
}

static void a_prefetched_batch_is_resolved_once(void **state)
{
    (void)state;
    batch_recipe all_cached = {.samples = 3000, .longest_bag = 4, .id_count = 300};
    uint64_t forward_syncs;
    for (int is_vouched_for = 0; is_vouched_for < 2; is_vouched_for++) {
        emulation_counters step =
            piped_step(&all_cached, "1MiB", 5, is_vouched_for, &forward_syncs);
        assert_in_range(step.launches, 1, 18);
        assert_int_equal(step.host_syncs, 1);
        assert_int_equal(forward_syncs, !is_vouched_for);
    }
}

static void its_forward_pass_does_not_wait_even_with_misses(void **state)
{
    (void)state;
    uint64_t forward_syncs;
    /* New ids at first, and then victims that come back. */
    batch_recipe wide = {.samples = 15, .longest_bag = 2, .id_count = 1000000};
    assert_int_equal(piped_step(&wide, "14KiB", 40, true, &forward_syncs).host_syncs, 3);
    assert_int_equal(forward_syncs, 0);
}

/* Two waits find the misses. The next step has a third, for this one's victims. */
static void a_step_does_not_wait_for_its_victims(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, "tables: [{name: a, dim: 64}]", "160KiB");
    batch_recipe recipe = {.samples = 50, .longest_bag = 6, .id_count = 1000000};
    trainer_run(&self, &recipe, 20);
    trainer_note_rows(&self, 0, 1); /* takes in the last victims */
    recipe.samples = 40;
    for (int step = 0; step < 3; step++) {
        drawn_batch batch;
        draw(&self, &recipe, &batch);
        emulation_counters seen = step_on(&self, &batch);
        assert_true(seen.bytes_to_host > batch.input.num_ids * ROW_BYTES / 2);
        assert_int_equal(seen.host_syncs, step == 0 ? 2 : 3);
    }
    trainer_discard(&self);
}

/* A round of four steps, which spills a tenth of the rows. All of them are cached, and dirty. */
static emulation_counters round_over(uint64_t rows, uint32_t dim, const char *cache)
{
    char config[256];
    (void)snprintf(config, sizeof config,
                   "tables: [{name: a, dim: %u}, {name: b, dim: 4}]\n"
                   "eviction: {check_interval: 2, check_lag: 0, spread: 4,\n"
                   "           triggers: {ID_COUNT: {above: %d, target: %d}}}",
                   dim, (int)(rows * 19 / 20), (int)(rows * 9 / 10));
    trainer self;
    trainer_open(&self, config, cache);
    trainer_run(&self, &(batch_recipe){(uint32_t)rows / 20, 40, .id_count = UINT32_MAX}, 1);
    emulation_counters start = emulation_seen;
    for (int step = 0; step < 5; step++) assert_ok(ebb_step(self.store, NULL, NULL));
    emulation_counters seen = seen_since(start);
    ebb_table_stats stats = trainer_table_stats(&self, "a");
    print_message("%d rows in %s: %d syncs\n", (int)stats.inserts, cache, (int)seen.host_syncs);
    assert_in_range(stats.spilled, rows / 40, rows / 4);
    /* The rows that leave and the others' usage, but not the whole cache. */
    assert_in_range(seen.bytes_to_host, stats.spilled * dim * 4,
                    stats.spilled * 3 / 2 * (dim * 4 + 64) + stats.inserts * 2 * 2 * 40);
    trainer_discard(&self);
    return seen;
}

static void a_rounds_syncs_do_not_grow_with_the_cache(void **state)
{
    (void)state;
    emulation_counters small = round_over(2000, 256, "8MiB");
    emulation_counters large = round_over(40000, 16, "24MiB");
    assert_in_range(small.host_syncs, 1, 2 * (1 + 4));
    assert_int_equal(large.host_syncs, small.host_syncs);
    assert_int_equal(large.launches, small.launches);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_kernel_loads_after_open),
        cmocka_unit_test(a_batch_that_hits_moves_no_row_and_waits_once),
        cmocka_unit_test(features_share_their_launches),
        cmocka_unit_test(prefetch_takes_the_misses_off_the_step),
        cmocka_unit_test(a_prefetched_batch_is_resolved_once),
        cmocka_unit_test(its_forward_pass_does_not_wait_even_with_misses),
        cmocka_unit_test(a_step_does_not_wait_for_its_victims),
        cmocka_unit_test(a_rounds_syncs_do_not_grow_with_the_cache),
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
