/* The GPU's arithmetic against the CPU's, and with caches of every size against itself. */
#include "kvstore/base/text.h"
#include "tests/tbe/cuda/trainer.h"

#include <float.h>
#include <math.h>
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

/* Scales the gradient down to a norm of 1, as clipping does. */
static void train_clipped(trainer *self)
{
    batch_recipe recipe = {.samples = 12, .longest_bag = 3, .id_count = 20, .hot_percent = 30};
    for (int step = 0; step < 3; step++) {
        drawn_batch batch;
        double norm;
        trainer_forward(self, &recipe, &batch);
        assert_ok(ebb_grad_norm(self->store, &batch.gradient, 1, &norm));
        assert_true(norm > 2);
        trace_add(&self->results, &(float){(float)norm}, 1);
        assert_ok(ebb_backward(self->store, &batch.gradient, 1, (float)(1 / norm)));
        trainer_settle(self);
    }
    trainer_note_rows(self, 0, recipe.id_count);
}

/* A store with one optimizer, or only fp32, has an update kernel of its own. */
static void each_optimizer_alone_with_clipping(void **state)
{
    (void)state;
    for (size_t i = 0; i < 2 * COUNT_OF(OPTIMIZERS); i++) {
        text layer = {0};
        text_append(&layer, "tables:\n");
        append_table(&layer, 6, i % 2 ? "fp16" : "fp32", i / 2);
        append_table(&layer, 133, "fp32", i / 2);
        char *config;
        assert_ok(text_finish(&layer, &config));
        assert_matches_cpu(config, train_clipped, (const char *[]){"1MiB", "1B", NULL});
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

/* ---- Groups of chosen lengths, in a store with one unpooled feature ---- */

/* Id i occurs lengths[i] times, all in a row. */
static void draw_groups(trainer *self, const uint32_t *lengths, size_t count, drawn_batch *batch)
{
    uint64_t ids[4096];
    size_t total = 0;
    for (size_t id = 0; id < count; id++)
        for (uint32_t i = 0; i < lengths[id]; i++) ids[total++] = id;
    assert_true(total <= COUNT_OF(ids));
    ebb_table_info table = {.size = sizeof table};
    assert_ok(ebb_table_at(self->store, 0, &table));
    float *ones;
    assert_ok(ALLOC(ones, total * table.dim));
    for (size_t i = 0; i < total; i++) ones[i] = 1;
    cudaStream_t on = self->streams[0];
    *batch = (drawn_batch){.row_floats = {total * table.dim}};
    batch->input =
        (ebb_input){.size = sizeof(ebb_input),
                    .ids = trainer_lend(self, ids, total * sizeof *ids, on),
                    .num_ids = total,
                    .offsets = trainer_lend(self, (int64_t[]){0, (int64_t)total}, 16, on),
                    .num_offsets = 2,
                    .weights = trainer_lend(self, ones, total * sizeof *ones, on),
                    .stream = on};
    batch->rows[0] = trainer_lend(self, ones, batch->row_floats[0] * sizeof *ones, on);
    batch->output = (ebb_output){.size = sizeof(ebb_output), .rows = batch->rows};
    free(ones);
    assert_ok(ebb_forward(self->store, &batch->input, &batch->output, &batch->gradient.batch));
    trainer_draw_gradient(self, 0, batch);
}

/* On either side of where a group gains a piece or a chunk, for pieces of 8 and of 16 terms. */
static void train_on_every_length(trainer *self)
{
    static const uint32_t lengths[] = {1,  2,   8,   9,   10,  16,  17,  18,
                                       41, 256, 257, 258, 265, 273, 512, 1300};
    drawn_batch batch;
    draw_groups(self, lengths, COUNT_OF(lengths), &batch);
    trainer_note_norm(self, &batch.gradient, 1);
    assert_ok(ebb_backward(self->store, &batch.gradient, 1, 0.1F));
    trainer_settle(self);
    trainer_note_rows(self, 0, COUNT_OF(lengths));
}

static void groups_of_every_length(void **state)
{
    (void)state;
    const char *const caches[] = {"1MiB", "1B", NULL};
    assert_matches_cpu(
        "{optimizer: {type: sgd, lr: 1}, tables: [{name: t, dim: 3, pooling: none}]}",
        train_on_every_length, caches);
    assert_matches_cpu("{optimizer: {lr: 1}, tables: [{name: t, dim: 129, pooling: none}]}",
                       train_on_every_length, caches);
}

static void put_float(const float *device_address, float value)
{
    assert_cuda(cudaDeviceSynchronize());
    assert_cuda(cudaMemcpy((void *)device_address, &value, sizeof value, cudaMemcpyHostToDevice));
    assert_cuda(cudaDeviceSynchronize());
}

/* Id 0 has a chunk, a piece, two loose terms and a last one. Id 1 is not admitted. */
static void a_term_that_is_not_finite_is_found_in_any_part(void **state)
{
    (void)state;
    enum { DIM = 6 };
    static const uint32_t lengths[] = {267, 1, 2};
    static const size_t terms[] = {0, 255, 256, 263, 264, 266, 267, 269};
    for (size_t i = 0; i <= COUNT_OF(terms); i++) {
        trainer self;
        trainer_open(&self,
                     "{eviction: {admit_after: 2}, tables: [{name: t, dim: 6, pooling: none}]}",
                     "1MiB");
        drawn_batch batch;
        draw_groups(&self, lengths, COUNT_OF(lengths), &batch);
        trainer_note_rows(&self, 0, COUNT_OF(lengths));
        trace before = self.results;
        self.results = (trace){0};
        /* The last round only overflows the sums, which is no fault. */
        bool is_faulty = i < COUNT_OF(terms);
        const float *gradient = batch.row_grads[0];
        if (is_faulty) put_float(gradient + terms[i] * DIM + i % DIM, i % 2 ? NAN : -INFINITY);
        for (size_t term = 254; !is_faulty && term < 258; term++)
            put_float(gradient + term * DIM, FLT_MAX);
        put_float(batch.gradient.weight_grads, 77);

        double norm;
        if (is_faulty)
            assert_int_equal(ebb_grad_norm(self.store, &batch.gradient, 1, &norm), EBB_NOT_FINITE);
        assert_ok(ebb_backward(self.store, &batch.gradient, 1, 1));
        assert_int_equal(ebb_lookup(self.store, &batch.input, &batch.output),
                         is_faulty ? EBB_NOT_FINITE : EBB_OK);
        trace after = trainer_rows(&self, COUNT_OF(lengths));
        assert_true(traces_are_identical(&before, &after) == is_faulty);
        assert_true((*(float *)self.results.values.data == 77) == is_faulty);
        trace_free(&before);
        trace_free(&after);
        trainer_discard(&self);
    }
}

/* Enough ids that a block's tile has several jobs for each team, some of two widths. */
static void train_on_many_ids(trainer *self)
{
    trainer_run(self, &(batch_recipe){.samples = 1101, .longest_bag = 8, .id_count = 1500}, 1);
    trainer_note_rows(self, 0, 100);
}

static void teams_take_jobs_in_turn(void **state)
{
    (void)state;
    assert_matches_cpu("optimizer: {eps: 0.1}\n"
                       "tables: [{name: a, dim: 2, features: [a1, a2, a3]}, {name: b, dim: 65},\n"
                       "         {name: c, dim: 5, pooling: none, features: [c1, c2, c3, c4]}]",
                       train_on_many_ids, (const char *[]){"4MiB", NULL});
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

static trace look_up_in(const char *path, const char *cache)
{
    trainer reader = {0};
    ebb_open_options options = {.size = sizeof options, .path = path, .readonly = true};
    assert_ok(trainer_try_open(&reader, "{}", cache, 0, &options));
    /* Some ids have no row. */
    for (int round = 0; round < 2; round++) {
        drawn_batch batch;
        trainer_draw(&reader, &(batch_recipe){10, 9, .id_count = 30, .weights = round}, round,
                     &batch);
        assert_ok(ebb_lookup(reader.store, &batch.input, &batch.output));
    }
    trainer_close(&reader, false);
    return reader.results;
}

static void a_converted_model_is_served_as_on_the_cpu(void **state)
{
    (void)state;
    char *path = temp_folder_create();
    trainer self = {0};
    assert_ok(trainer_try_open(
        &self,
        "tables: [{name: a, dim: 7, features: [x, {name: y, pooling: none}]},\n"
        "         {name: b, dim: 130, pooling: mean}]",
        "1MiB", 0, &(ebb_open_options){.size = sizeof(ebb_open_options), .path = path}));
    train_clipped(&self);
    trainer_close(&self, true);
    trace_free(&self.results);
    for (int bits = 4; bits <= 8; bits += 4) {
        char *served = temp_folder_create();
        ebb_convert_options options = {
            .size = sizeof options, .dtype = bits == 8 ? "int8" : "int4", .optimizer = "none"};
        assert_ok(ebb_convert(path, served, &options, NULL));
        trace cpu = look_up_in(served, ON_CPU), cached = look_up_in(served, "1MiB");
        trace uncached = look_up_in(served, "1B");
        assert_true(traces_agree(&cpu, &cached, false) && traces_are_identical(&cached, &uncached));
        trace_free(&cpu);
        trace_free(&cached);
        trace_free(&uncached);
        temp_folder_remove(served);
    }
    temp_folder_remove(path);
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

int main(int argc, char **argv)
{
    require_gpu();
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(new_rows_have_the_bits_of_the_cpu),
        cmocka_unit_test(quantized_rows_are_served_as_on_the_cpu),
        cmocka_unit_test(a_converted_model_is_served_as_on_the_cpu),
        cmocka_unit_test(the_statistics_of_learning_are_the_cpu_s),
        cmocka_unit_test(empty_batches_and_bags),
        cmocka_unit_test(a_hot_id_is_summed_in_parts),
        cmocka_unit_test(groups_of_every_length),
        cmocka_unit_test(a_term_that_is_not_finite_is_found_in_any_part),
        cmocka_unit_test(teams_take_jobs_in_turn),
        cmocka_unit_test(each_optimizer_alone_with_clipping),
        cmocka_unit_test(tables_of_mixed_dims),
        cmocka_unit_test(every_pooling_optimizer_dtype_and_dim),
#ifdef CUDA_EMULATION
        cmocka_unit_test(planted_faults_fail_a_test),
#endif
    };
    ebb_set_log(keep_last_warning, NULL);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
