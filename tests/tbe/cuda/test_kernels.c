/* The GPU's arithmetic against the CPU's, and with caches of every size against itself. */
#include "kvstore/base/text.h"
#include "tests/tbe/cuda/trainer.h"

#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const OPTIMIZERS[] = {
    "sgd", "adagrad", "rowwise_adagrad", "adam", "partial_rowwise_adam", "ftrl"};

/* A larger eps than usual keeps a gradient that nearly cancels from magnifying its rounding. */
static void append_table(text *config, int dim, const char *type, size_t method)
{
    size_t id = config->length;
    text_append(
        config,
        "  - {name: t%zu, dim: %d, dtype: %s, init: %s,\n"
        "     optimizer: {type: %s, lr: 0.05, eps: 0.1, weight_decay: 0.1,\n"
        "                 initial_accumulator: 0.02, l1: 0.3, l2: 0.2, beta: 0.1},\n"
        "     features: [s%zu, {name: m%zu, pooling: mean}, {name: n%zu, pooling: none}]}\n",
        id, dim, type,
        method % 2 ? "{type: normal, std: 0.3}" : "{type: uniform, low: -0.5, high: 0.5}",
        OPTIMIZERS[method], id, id, id);
}

static void train_and_serve(trainer *self)
{
    /* Ids wrap around, through -2, -1 and 0. */
    batch_recipe recipe = {.samples = 5, .longest_bag = 3, .first_id = -20, .id_count = 40};
    for (int round = 0; round < 4; round++) {
        recipe.weights = round & 1;
        recipe.scores = recipe.misaligned = round & 2;
        trainer_run(self, &recipe, 1);
    }
    recipe.id_count = 60;
    drawn_batch batch;
    trainer_draw(self, &recipe, 0, &batch);
    assert_ok(ebb_lookup(self->store, &batch.input, &batch.output));
    trainer_settle(self);
    trainer_note_rows(self, recipe.first_id, recipe.id_count);
}

static void every_pooling_optimizer_dtype_and_dim(void **state)
{
    (void)state;
    static const int dims[] = {1, 13, 64, 130, 1024};
    static const char *const types[] = {"fp32", "fp16", "bf16"};
    for (size_t i = 0; i < COUNT_OF(dims) * COUNT_OF(types); i++) {
        int dim = dims[i / COUNT_OF(types)];
        text layer = {0};
        text_append(&layer, "tables:\n");
        for (size_t method = 0; method < COUNT_OF(OPTIMIZERS); method++)
            append_table(&layer, dim, types[i % COUNT_OF(types)], method);
        /* Room for everything, for about 32 of each table's 40 rows, and for none. */
        char *config, tight[32];
        assert_ok(text_finish(&layer, &config));
        (void)snprintf(tight, sizeof tight, "%dB", 34 * (6 * 80 + 12 * 4 * dim));
        assert_matches_cpu(config, train_and_serve, (const char *[]){"16MiB", tight, "1B", NULL});
        free(config);
    }
}

static void tables_of_mixed_dims(void **state)
{
    (void)state;
    static const int dims[] = {3, 8, 130, 8, 4096};
    text layer = {0};
    text_append(&layer, "tables:\n");
    for (size_t i = 0; i < COUNT_OF(dims); i++) append_table(&layer, dims[i], "fp32", 3);
    char *config;
    assert_ok(text_finish(&layer, &config));
    assert_matches_cpu(config, train_and_serve, (const char *[]){"16MiB", "1.7MiB", NULL});
    free(config);
}

static const char HOT_CONFIG[] =
    "optimizer: {lr: 0.05, eps: 0.1}\n"
    "tables: [{name: narrow, dim: 5, optimizer: {type: adam}}, {name: wide, dim: 130}]";

/* About 900 occurrences of one id in each table: three chunks, and a rest. */
static void train_on_a_hot_id(trainer *self)
{
    batch_recipe recipe = {.samples = 100,
                           .longest_bag = 20,
                           .id_count = 50,
                           .hot_percent = 90,
                           .weights = true,
                           .scores = true};
    trainer_run(self, &recipe, 2);
    trainer_note_rows(self, 0, 50);
}

static void a_hot_id_is_summed_in_parts(void **state)
{
    (void)state;
    assert_matches_cpu(HOT_CONFIG, train_on_a_hot_id, (const char *[]){"1MiB", "1B", NULL});
    assert_matches_cpu("tables: [{name: single, dim: 1}]", train_on_a_hot_id,
                       (const char *[]){"1MiB", NULL});
}

static void train_on_nothing(trainer *self)
{
    trainer_run(self, &(batch_recipe){.samples = 0, .weights = true}, 1);
    trainer_run(self, &(batch_recipe){.samples = 7, .longest_bag = 0}, 1);
}

static void empty_batches_and_bags(void **state)
{
    (void)state;
    assert_matches_cpu("tables: [{name: t, dim: 6, features: [a, {name: b, pooling: mean}, "
                       "{name: c, pooling: none}]}]",
                       train_on_nothing, (const char *[]){"1MiB", NULL});
}

static void first_outputs(trainer *self)
{
    drawn_batch batch;
    trainer_forward(self, &(batch_recipe){.samples = 50, .longest_bag = 2, .id_count = 1000},
                    &batch);
}

static void new_rows_have_the_bits_of_the_cpu(void **state)
{
    (void)state;
    const char *config = "tables:\n"
                         "  - {name: a, dim: 37, pooling: none}\n"
                         "  - {name: b, dim: 37, pooling: none, init: {type: normal}}\n"
                         "  - {name: c, dim: 37, pooling: none, dtype: fp16}\n"
                         "  - {name: d, dim: 37, pooling: none, dtype: bf16}\n";
    trace cpu = trace_of(config, first_outputs, ON_CPU);
    trace gpu = trace_of(config, first_outputs, "1MiB");
    assert_true(traces_are_identical(&cpu, &gpu));
    trace_free(&cpu);
    trace_free(&gpu);
}

/* New rows, written ones, and rows that the cache has given back. */
static void serve_quantized(trainer *self)
{
    batch_recipe recipe = {.samples = 20, .longest_bag = 3, .id_count = 60};
    float values[37];
    for (int round = 0; round < 3; round++) {
        drawn_batch batch;
        recipe.weights = round & 1;
        trainer_forward(self, &recipe, &batch);
        assert_int_equal(ebb_backward(self->store, &batch.gradient, 1, 1), EBB_INVALID_ARGUMENT);
        assert_ok(ebb_release(self->store, batch.gradient.batch));
        for (size_t i = 0; i < COUNT_OF(values); i++) values[i] = random_float(&self->seed);
        assert_ok(ebb_write(self->store, "a", &(uint64_t){round}, 1,
                            &(ebb_rows){sizeof(ebb_rows), .values = values}));
        assert_ok(ebb_lookup(self->store, &batch.input, &batch.output));
        trainer_settle(self);
    }
    trainer_note_rows(self, 0, recipe.id_count);
}

static void quantized_rows_are_served_as_on_the_cpu(void **state)
{
    (void)state;
    assert_matches_cpu(
        "optimizer: none\n"
        "tables:\n"
        "  - {name: a, dim: 37, dtype: int8, features: [w, {name: x, pooling: none}]}\n"
        "  - {name: b, dim: 37, dtype: int4, features: [y, {name: z, pooling: none}]}\n"
        "  - {name: c, dim: 60, dtype: int8, pooling: mean}\n"
        "  - {name: d, dim: 1, dtype: int4}\n",
        serve_quantized, (const char *[]){"1MiB", "12KiB", "1B", NULL});
}

/* With one row, both engines' samples are the same. */
static void watch_one_row(trainer *self)
{
    batch_recipe recipe = {.samples = 8, .longest_bag = 2, .id_count = 1};
    trainer_run(self, &recipe, 6);
    drawn_batch batch;
    trainer_forward(self, &recipe, &batch);
    ebb_table_stats stats = trainer_table_stats(self, "t");
    assert_true(stats.update_norm > 0.01 && stats.zero_reads > 0);
    trainer_settle(self);
    trace_add(&self->results, (float[]){(float)stats.update_norm, (float)stats.zero_reads}, 2);
}

static void the_statistics_of_learning_are_the_cpu_s(void **state)
{
    (void)state;
    assert_matches_cpu("{optimizer: {type: sgd, lr: 0.1}, eviction: {admit_after: 20},"
                       " tables: [{name: other, dim: 3}, {name: t, dim: 131}]}",
                       watch_one_row, (const char *[]){"1MiB", "1B", NULL});
}

#ifdef CUDA_EMULATION
/* In a child, since a kernel that runs too early may crash. */
static void assert_fault_shows(int *fault)
{
    pid_t child = fork();
    if (child == 0) {
        setenv("CMOCKA_TEST_ABORT", "1", 1);
        (void)signal(SIGSEGV, SIG_DFL);
        (void)setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        close(STDOUT_FILENO);
        close(STDERR_FILENO);
        if (fault) *fault = 1;
        a_hot_id_is_summed_in_parts(NULL);
        _exit(0);
    }
    int result;
    assert_int_equal(waitpid(child, &result, 0), child);
    assert_true((result != 0) == (fault != NULL));
}

static void planted_faults_fail_a_test(void **state)
{
    (void)state;
    assert_fault_shows(NULL);
    assert_fault_shows(&emulation_planted.no_barriers);
    assert_fault_shows(&emulation_planted.no_stream_waits);
}
#endif

int main(void)
{
    require_gpu();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(new_rows_have_the_bits_of_the_cpu),
        cmocka_unit_test(quantized_rows_are_served_as_on_the_cpu),
        cmocka_unit_test(the_statistics_of_learning_are_the_cpu_s),
        cmocka_unit_test(empty_batches_and_bags),
        cmocka_unit_test(a_hot_id_is_summed_in_parts),
        cmocka_unit_test(tables_of_mixed_dims),
        cmocka_unit_test(every_pooling_optimizer_dtype_and_dim),
#ifdef CUDA_EMULATION
        cmocka_unit_test(planted_faults_fail_a_test),
#endif
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
