/* Usage: test_small [TEST]
 * Inputs that are small enough for compute-sanitizer, against the CPU. */
#include "tests/tbe/cuda/trainer.h"

static void train_once(trainer *self)
{
    trainer_run(self, &(batch_recipe){.samples = 4, .longest_bag = 3, .id_count = 10}, 1);
    trainer_note_rows(self, 0, 10);
}

static void one_tiny_step(void **state)
{
    (void)state;
    assert_matches_cpu("tables: [{name: t, dim: 8}]", train_once, (const char *[]){"1MiB", NULL});
}

static void make_each_call(trainer *self)
{
    batch_recipe recipe = {.samples = 20, .longest_bag = 4, .id_count = 200};
    for (int step = 0; step < 4; step++) {
        recipe.weights = recipe.scores = recipe.misaligned = step % 2;
        drawn_batch batches[3];
        trainer_draw(self, &recipe, 0, &batches[2]);
        assert_ok(ebb_prefetch(self->store, &batches[2].input));
        trainer_forward(self, &recipe, &batches[0]);
        recipe.no_touch = true;
        trainer_forward(self, &recipe, &batches[1]);
        recipe.no_touch = false;
        assert_ok(ebb_erase(self->store, "a", (const uint64_t[]){1, 2, 3, 4, 5}, 5));
        ebb_gradient gradients[] = {batches[0].gradient, batches[1].gradient};
        trainer_note_norm(self, gradients, 2);
        assert_ok(ebb_backward(self->store, gradients, 2, 1));
        assert_ok(ebb_lookup(self->store, &batches[2].input, &batches[2].output));
        assert_ok(ebb_step(self->store, NULL, NULL));
        trainer_settle(self);
    }
    trainer_run(self, &(batch_recipe){30, 24, .id_count = 9, .hot_percent = 90}, 1);
    assert_ok(ebb_evict(self->store));
    assert_true(trainer_table_stats(self, "a").spilled > 0);
    trainer_note_rows(self, 0, recipe.id_count);
}

/* With room for all rows, and for fewer than a batch uses. */
static void each_call(void **state)
{
    (void)state;
    assert_matches_cpu(
        "optimizer: {eps: 0.1}\n"
        "eviction: {check_interval: 2, spread: 2, triggers: {ID_COUNT: {above: 60}}}\n"
        "tables:\n"
        "  - {name: a, dim: 13, features: [x, {name: y, pooling: none}]}\n"
        "  - {name: b, dim: 130, optimizer: {type: adam}, pooling: mean}\n",
        make_each_call, (const char *[]){"1MiB", "60KiB", NULL});
}

int main(int argc, char **argv)
{
    require_gpu();
    const struct CMUnitTest tests[] = {cmocka_unit_test(one_tiny_step),
                                       cmocka_unit_test(each_call)};
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
