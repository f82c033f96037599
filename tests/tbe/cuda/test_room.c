/* Who gets the memory: tables in the GPU's cache, a save on a full card, and rows in the host's. */
#include "kvstore/base/text.h"
#include "tests/eviction/skewed.h"
#include "tests/tbe/cuda/trainer.h"

#include <stdio.h>

static ebb_store_stats store_stats(const trainer *self)
{
    ebb_store_stats stats = {.size = sizeof stats};
    assert_ok(ebb_stats(self->store, &stats));
    return stats;
}

/* A step on one bag of a table of dim 32. Its output joins the trace. */
static void train_on(trainer *self, const char *table, const uint64_t *ids, size_t count)
{
    float values[32];
    for (size_t i = 0; i < COUNT_OF(values); i++) values[i] = random_float(&self->seed);
    int64_t offsets[] = {0, (int64_t)count};
    ebb_input input = {.size = sizeof input,
                       .ids = trainer_lend(self, ids, count * sizeof *ids, NULL),
                       .num_ids = count,
                       .offsets = trainer_lend(self, offsets, sizeof offsets, NULL),
                       .num_offsets = 2,
                       .features = &table,
                       .num_features = 1};
    ebb_output output = {sizeof output, trainer_lend(self, values, sizeof values, NULL), 32, NULL};
    self->arrays[self->array_count - 1].result_floats = 32;
    ebb_gradient gradient = {.size = sizeof gradient,
                             .pooled = trainer_lend(self, values, sizeof values, NULL),
                             .pooled_len = 32};
    assert_ok(ebb_forward(self->store, &input, &output, &gradient.batch));
    assert_ok(ebb_backward(self->store, &gradient, 1, 1));
    assert_ok(ebb_step(self->store, NULL, NULL));
    trainer_settle(self);
}

/* ---- Shares of the cache ---- */

enum { ROWS = 2000, PASS_STEPS = 4 };

/* Uses each of the table's rows once, and gives the share of them that were cached. */
static double pass_over(trainer *self, const char *table)
{
    uint64_t ids[ROWS / PASS_STEPS], hits = trainer_table_stats(self, table).device_hits;
    for (size_t step = 0; step < PASS_STEPS; step++) {
        for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = step * COUNT_OF(ids) + i;
        train_on(self, table, ids, COUNT_OF(ids));
    }
    return (double)(trainer_table_stats(self, table).device_hits - hits) / ROWS;
}

/* `item` and `user` would each fill under half of the cache. Twelve idle tables have other sizes.
 */
static void open_beside_others(trainer *self, const char *cache, bool has_hints)
{
    text layer = {0};
    text_append(&layer, "tables:\n- {name: item, dim: 32, rows: %s}\n", has_hints ? "2k" : "auto");
    text_append(&layer, "- {name: user, dim: 32, optimizer: {type: adagrad}, rows: %s}\n",
                has_hints ? "10" : "auto");
    for (int i = 0; i < 12; i++)
        text_append(&layer, "- {name: t%d, dim: %d, rows: %s}\n", i, 72 + 8 * i,
                    has_hints ? "10" : "auto");
    char *config;
    assert_ok(text_finish(&layer, &config));
    trainer_open(self, config, cache);
    free(config);
}

static void a_hint_gives_a_table_its_room_at_once(void **state)
{
    (void)state;
    trainer self;
    open_beside_others(&self, "1400KiB", true);
    pass_over(&self, "item");
    assert_true(pass_over(&self, "item") == 1);
    ebb_store_stats stats = store_stats(&self);
    assert_int_equal(stats.device_bytes, 1400 * KIB);
    assert_int_equal(stats.device_used_bytes, ROWS * (32 * sizeof(float) + 42));
    assert_int_equal(stats.uncached_rows, 0);
    assert_ok(ebb_erase(self.store, "item", (const uint64_t[]){1, 2, ROWS}, 3));
    trainer_settle(&self);
    assert_int_equal(store_stats(&self).device_used_bytes, (ROWS - 2) * (32 * sizeof(float) + 42));
    trainer_discard(&self);
}

static trace follow_the_misses(const char *cache, bool has_hints)
{
    trainer self;
    open_beside_others(&self, cache, has_hints);
    const char *const tables[] = {"item", "user"};
    for (size_t t = 0; t < COUNT_OF(tables); t++) {
        for (int pass = 0; pass < 4; pass++) pass_over(&self, tables[t]);
        assert_true(pass_over(&self, tables[t]) > 0.95);
    }
    trainer_note_rows(&self, 0, ROWS);
    trainer_close(&self, false);
    return self.results;
}

static void the_cache_goes_to_the_tables_that_miss(void **state)
{
    (void)state;
    trace roomy = follow_the_misses("32MiB", false);
    for (int has_hints = 0; has_hints < 2; has_hints++) {
        trace tight = follow_the_misses("1400KiB", has_hints);
        assert_true(traces_are_identical(&roomy, &tight));
        trace_free(&tight);
    }
    trace_free(&roomy);
}

static void rows_that_find_no_room_are_counted(void **state)
{
    (void)state;
    trainer self;
    trainer_open(&self, "tables: [{name: t, dim: 32}]", "6KiB"); /* one set */
    pass_over(&self, "t");
    assert_int_equal(store_stats(&self).uncached_rows, ROWS - PASS_STEPS * 32);
    trainer_discard(&self);
}

/* ---- Writing back ---- */

/* More dirty rows, and more names, than one pass has room for. */
static void change_many_rows(trainer *self)
{
    enum { MANY = 12000 };
    char *folder = temp_folder_create();
    trainer_run(self, &(batch_recipe){.samples = 400, .longest_bag = 100, .id_count = MANY}, 1);
    assert_ok(ebb_checkpoint(self->store, folder, NULL));
    assert_ok(ebb_restore(self->store, NULL, folder, NULL));
    trainer_run(self, &(batch_recipe){.samples = 400, .longest_bag = 100, .id_count = MANY}, 1);
    trainer_note_rows(self, 0, MANY);
    temp_folder_remove(folder);
}

static void a_flush_may_take_several_passes(void **state)
{
    (void)state;
    assert_matches_cpu("{optimizer: {type: sgd}, tables: [{name: t, dim: 2}]}", change_many_rows,
                       (const char *[]){"1MiB", NULL});
}

#ifdef CUDA_EMULATION
/* PyTorch's allocator takes all that is free, and gives nothing back. */
static trace save_beside(bool fills_the_card)
{
    char *path = temp_folder_create();
    ebb_open_options options = {.size = sizeof options, .path = path};
    const char *config = "{eviction: {check_interval: 2, triggers: {ID_COUNT: {above: 1500}}},"
                         " tables: [{name: t, dim: 32}]}";
    trainer self = {0};
    assert_ok(trainer_try_open(&self, config, "16MiB", 0, &options));
    batch_recipe recipe = {.samples = 100, .longest_bag = 60, .id_count = ROWS};
    drawn_batch open;
    trainer_forward(&self, &recipe, &open);
    assert_ok(ebb_backward(self.store, &open.gradient, 1, 1));
    void *taken[64];
    size_t blocks = 0;
    for (size_t bytes = 8 * GIB; fills_the_card && bytes > 0; bytes /= 2)
        while (cudaMalloc(&taken[blocks], bytes) == cudaSuccess) blocks++;
    for (int step = 0; step < 4; step++) assert_ok(ebb_step(self.store, NULL, NULL));
    assert_true(trainer_table_stats(&self, "t").spilled > 0);
    assert_ok(ebb_checkpoint(self.store, NULL, NULL));
    assert_ok(ebb_erase(self.store, "t", (const uint64_t[]){1, 2, 3}, 3));
    trainer_close(&self, true);
    while (blocks > 0) assert_cuda(cudaFree(taken[--blocks]));
    assert_ok(trainer_try_open(&self, config, ON_CPU, 0, &options));
    trainer_note_rows(&self, 0, ROWS);
    trainer_close(&self, false);
    temp_folder_remove(path);
    return self.results;
}

static void a_full_card_stops_no_round_and_no_save(void **state)
{
    (void)state;
    trace roomy = save_beside(false), full = save_beside(true);
    assert_true(traces_are_identical(&roomy, &full));
    trace_free(&roomy);
    trace_free(&full);
}
#endif

/* ---- `order: auto` ---- */

static uint64_t disk_reads_under(const char *order, const char *cache, trace *results)
{
    enum { WARMUP_STEPS = 120, STEPS = 220 };
    char config[256];
    (void)snprintf(
        config, sizeof config,
        "{eviction: {check_interval: 2, order: %s, triggers: {" SEVENTH "}}, " TABLES "}", order);
    trainer self;
    trainer_open(&self, config, ON_CPU);
    char *folder = temp_folder_create();
    fill(self.store);
    assert_ok(ebb_checkpoint(self.store, folder, NULL));
    trainer_discard(&self);
    trainer_open(&self, config, cache);
    assert_ok(ebb_restore(self.store, NULL, folder, NULL));
    uint64_t seed = 1, ids[BATCH], reads = 0;
    for (int step = 0; step < STEPS; step++) {
        if (step == WARMUP_STEPS) reads = trainer_table_stats(&self, "t").disk_reads;
        for (size_t i = 0; i < BATCH; i++) ids[i] = popular_id(&seed);
        train_on(&self, "t", ids, BATCH);
    }
    reads = trainer_table_stats(&self, "t").disk_reads - reads;
    trainer_note_rows(&self, 0, IDS);
    trainer_close(&self, false);
    temp_folder_remove(folder);
    *results = self.results;
    return reads;
}

static void auto_reads_fewer_rows_than_lru(void **state)
{
    (void)state;
    trace expected, got;
    uint64_t by_lru = disk_reads_under("lru", "2MiB", &expected);
    /* All of the host's rows are cached, or a fifth of them. */
    const char *const caches[] = {"2MiB", "140KiB"};
    for (size_t i = 0; i < COUNT_OF(caches); i++) {
        uint64_t by_auto = disk_reads_under("auto", caches[i], &got);
        print_message("in %s: %.3f\n", caches[i], (double)by_auto / (double)by_lru);
        assert_in_range(by_auto, 1, 0.9 * (double)by_lru);
        assert_true(traces_are_identical(&expected, &got));
        trace_free(&got);
    }
    trace_free(&expected);
}

int main(void)
{
    require_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hint_gives_a_table_its_room_at_once),
        cmocka_unit_test(the_cache_goes_to_the_tables_that_miss),
        cmocka_unit_test(rows_that_find_no_room_are_counted),
        cmocka_unit_test(a_flush_may_take_several_passes),
#ifdef CUDA_EMULATION
        cmocka_unit_test(a_full_card_stops_no_round_and_no_save),
#endif
        cmocka_unit_test(auto_reads_fewer_rows_than_lru),
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
