/* Batches of a million ids against the CPU, with several host threads. The emulation takes a
 * fiftieth of that, unless EBBKV_LONG_TESTS=1. */
#include "tests/support/process.h"
#include "tests/tbe/cuda/trainer.h"

#include <stdio.h>

static uint32_t batch_ids = 1000000;

static void train_and_evict(trainer *self)
{
    /* Four features, with two ids a bag on average. */
    batch_recipe recipe = {.samples = batch_ids / 8, .longest_bag = 4, .id_count = batch_ids / 2};
    for (int step = 0; step < 3; step++) {
        recipe.first_id = step * recipe.id_count / 4;
        recipe.weights = recipe.scores = step == 1;
        drawn_batch batch;
        trainer_forward(self, &recipe, &batch);
        if (step == 1) trainer_note_norm(self, &batch.gradient, 1);
        assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
        assert_ok(ebb_step(self->store, NULL, NULL));
        if (step == 1) assert_ok(ebb_evict(self->store));
        trainer_settle(self);
    }
    assert_true(trainer_table_stats(self, "a").disk_reads > 0);
    trainer_note_rows(self, 0, batch_ids * 3 / 4);
}

static void large_batches_match_the_cpu(void **state)
{
    (void)state;
    char config[512], roomy[32], tight[32];
    (void)snprintf(config, sizeof config,
                   "threads: 3\n"
                   "optimizer: {eps: 0.1}\n"
                   "eviction: {triggers: {ID_COUNT: {above: %u}}}\n"
                   "tables:\n"
                   "  - {name: a, dim: 16, features: [x, {name: y, pooling: none}]}\n"
                   "  - {name: b, dim: 16, optimizer: {type: adam}, pooling: mean}\n"
                   "  - {name: c, dim: 6, optimizer: {type: sgd}}\n",
                   batch_ids / 3);
    /* A row of each table takes 414 bytes. The tight cache about holds one batch. */
    (void)snprintf(roomy, sizeof roomy, "%uB", 414 * batch_ids);
    (void)snprintf(tight, sizeof tight, "%uB", 414 * batch_ids / 3);
    assert_matches_cpu(config, train_and_evict, (const char *[]){roomy, tight, NULL});
}

int main(void)
{
    require_gpu();
#ifdef CUDA_EMULATION
    if (!long_tests()) batch_ids /= 50;
#endif
    const struct CMUnitTest tests[] = {cmocka_unit_test(large_batches_match_the_cpu)};
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
