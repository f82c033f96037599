#include "tests/tbe/cuda/trainer.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

int gpu_count(void)
{
    pid_t child = fork();
    if (child == 0) {
        int found = 0;
        _exit(cudaGetDeviceCount(&found) == cudaSuccess ? found : 0);
    }
    int result = 0;
    waitpid(child, &result, 0);
    return WEXITSTATUS(result);
}

void require_gpu(void)
{
    if (gpu_count() > 0) return;
    printf("Skipped: this test needs a GPU.\n");
    exit(SKIPPED);
}

char last_warning[STATUS_MESSAGE_SIZE];

void keep_last_warning(void *context, int level, const char *message)
{
    (void)context;
    if (level == EBB_LOG_WARNING) (void)snprintf(last_warning, sizeof last_warning, "%s", message);
}

/* ---- Traces ---- */

void trace_add(trace *results, const float *values, size_t count)
{
    assert_ok(buffer_extend(&results->values, (results->count + count) * sizeof *values));
    memcpy((float *)results->values.data + results->count, values, count * sizeof *values);
    results->count += count;
}

void trace_free(trace *results)
{
    buffer_free(&results->values);
    results->count = 0;
}

bool traces_are_identical(const trace *a, const trace *b)
{
    return a->count == b->count && a->count > 0 &&
           memcmp(a->values.data, b->values.data, a->count * sizeof(float)) == 0;
}

bool traces_agree(const trace *a, const trace *b, bool has_halves)
{
    if (a->count != b->count || a->count == 0) return false;
    const float *first = a->values.data, *second = b->values.data;
    size_t rounded_apart = 0;
    for (size_t i = 0; i < a->count; i++) {
        float gap = fabsf(first[i] - second[i]) / (1 + fabsf(first[i]));
        rounded_apart += gap > 2e-5;
        if (gap <= (has_halves ? 2e-2 : 2e-5)) continue;
        print_message("value %zu of %zu: %g against %g\n", i, a->count, first[i], second[i]);
        return false;
    }
    return rounded_apart <= a->count / 500;
}

/* ---- The store and its arrays ---- */

ebb_status trainer_try_open(trainer *self, const char *config, const char *cache, int gpu,
                            const ebb_open_options *options)
{
    ebb_config *layers;
    assert_ok(ebb_config_create(&layers));
    assert_ok(ebb_config_parse(layers, "threads: 1"));
    assert_ok(ebb_config_parse(layers, config));
    self->gpu = cache ? gpu : -1;
    if (cache) {
        char device[32];
        (void)snprintf(device, sizeof device, "cuda:%d", gpu);
        assert_ok(ebb_config_set(layers, "device", device));
        assert_ok(ebb_config_set(layers, "memory.device", cache));
    }
    ebb_status result = ebb_open(layers, options, &self->store);
    ebb_config_destroy(layers);
    if (result != EBB_OK || !cache) return result;
    assert_cuda(cudaSetDevice(gpu));
    for (size_t i = 0; i < COUNT_OF(self->streams); i++)
        assert_cuda(cudaStreamCreateWithFlags(&self->streams[i], cudaStreamNonBlocking));
    return EBB_OK;
}

void trainer_open(trainer *self, const char *config, const char *cache)
{
    *self = (trainer){0};
    assert_ok(trainer_try_open(self, config, cache, 0, NULL));
}

void trainer_close(trainer *self, bool checkpoint)
{
    assert_ok(ebb_close(self->store, checkpoint));
    trainer_settle(self);
    for (size_t i = 0; i < COUNT_OF(self->streams) && self->gpu >= 0; i++)
        assert_cuda(cudaStreamDestroy(self->streams[i]));
}

void trainer_discard(trainer *self)
{
    trainer_close(self, false);
    trace_free(&self->results);
}

void *trainer_lend(trainer *self, const void *values, size_t bytes, cudaStream_t stream)
{
    assert_true(self->array_count < MOST_ARRAYS);
    struct lent_array *array = &self->arrays[self->array_count++];
    *array = (struct lent_array){.stream = stream};
    if (self->gpu < 0) {
        array->host = malloc(bytes + 1);
        assert_non_null(array->host);
        return memcpy(array->host, values, bytes);
    }
    assert_cuda(cudaMallocHost(&array->host, MAX(bytes, 1)));
    assert_cuda(cudaMalloc(&array->device, MAX(bytes, 1)));
    memcpy(array->host, values, bytes);
    assert_cuda(cudaMemcpyAsync(array->device, array->host, bytes, cudaMemcpyHostToDevice, stream));
    return array->device;
}

void poke(const void *address, const void *value, size_t bytes)
{
    assert_cuda(cudaDeviceSynchronize());
    assert_cuda(cudaMemcpy((void *)address, value, bytes, cudaMemcpyHostToDevice));
    assert_cuda(cudaDeviceSynchronize());
}

void trainer_settle(trainer *self)
{
    /* Latest first and each on its own stream, so that only the store's own waits order them. */
    for (size_t i = self->array_count; i-- > 0;) {
        const struct lent_array *array = &self->arrays[i];
        if (self->gpu >= 0 && array->result_floats > 0) {
            assert_cuda(cudaMemcpyAsync(array->host, array->device,
                                        array->result_floats * sizeof(float),
                                        cudaMemcpyDeviceToHost, array->stream));
            assert_cuda(cudaStreamSynchronize(array->stream));
        }
        trace_add(&self->results, array->host, array->result_floats);
    }
    if (self->gpu >= 0) assert_cuda(cudaDeviceSynchronize());
    for (size_t i = 0; i < self->array_count; i++) {
        if (self->gpu < 0) {
            free(self->arrays[i].host);
            continue;
        }
        assert_cuda(cudaFreeHost(self->arrays[i].host));
        assert_cuda(cudaFree(self->arrays[i].device));
    }
    self->array_count = 0;
}

/* ---- Batches ---- */

/* Random floats, for the store to read or to overwrite. */
static float *lend_floats(trainer *self, size_t count, bool misaligned, bool is_result,
                          cudaStream_t stream)
{
    count += misaligned;
    float *values;
    assert_ok(ALLOC(values, count));
    for (size_t i = 0; i < count; i++) values[i] = random_float(&self->seed);
    float *lent = trainer_lend(self, values, count * sizeof *values, stream);
    self->arrays[self->array_count - 1].result_floats = is_result ? count : 0;
    free(values);
    return lent + misaligned;
}

static void draw_ids(trainer *self, const batch_recipe *recipe, ebb_input *input)
{
    uint64_t *ids;
    assert_ok(ALLOC(ids, input->num_ids));
    for (size_t i = 0; i < input->num_ids; i++) {
        bool is_hot = random_below(&self->seed, 100) < recipe->hot_percent;
        ids[i] = recipe->first_id + (is_hot ? 0 : random_below(&self->seed, recipe->id_count));
        if (2 * i >= input->num_ids) ids[i] += recipe->late_id_shift;
    }
    input->ids = trainer_lend(self, ids, input->num_ids * sizeof *ids, input->stream);
    free(ids);
    if (recipe->weights)
        input->weights = lend_floats(self, input->num_ids, false, false, input->stream);
    if (recipe->scores)
        input->scores = lend_floats(self, input->num_ids, false, false, input->stream);
}

void trainer_draw(trainer *self, const batch_recipe *recipe, int stream, drawn_batch *batch)
{
    size_t features = ebb_feature_count(self->store), bags = features * recipe->samples;
    assert_true(features <= MOST_FEATURES);
    int64_t *offsets;
    assert_ok(ALLOC(offsets, bags + 1));
    for (size_t i = 0; i < bags; i++)
        offsets[i + 1] = offsets[i] + (int64_t)random_below(&self->seed, recipe->longest_bag + 1);

    cudaStream_t on = self->streams[stream];
    *batch = (drawn_batch){.misaligned = recipe->misaligned};
    batch->input = (ebb_input){.size = sizeof(ebb_input),
                               .num_ids = (size_t)offsets[bags],
                               .offsets = trainer_lend(self, offsets, (bags + 1) * 8, on),
                               .num_offsets = bags + 1,
                               .stream = on,
                               .no_touch = recipe->no_touch};
    draw_ids(self, recipe, &batch->input);
    batch->output = (ebb_output){.size = sizeof(ebb_output), .rows = batch->rows};
    for (size_t i = 0; i < features; i++) {
        ebb_feature_info info = {.size = sizeof info};
        assert_ok(ebb_feature_at(self->store, i, &info));
        if (info.pooling != EBB_POOL_NONE) {
            batch->output.pooled_len += (size_t)recipe->samples * info.dim;
            continue;
        }
        int64_t ids = offsets[(i + 1) * recipe->samples] - offsets[i * recipe->samples];
        batch->row_floats[i] = (size_t)ids * info.dim;
        if (ids)
            batch->rows[i] = lend_floats(self, (size_t)ids * info.dim, batch->misaligned, true, on);
    }
    batch->output.pooled = lend_floats(self, batch->output.pooled_len, batch->misaligned, true, on);
    free(offsets);
}

void trainer_draw_gradient(trainer *self, int stream, drawn_batch *batch)
{
    cudaStream_t on = self->streams[stream];
    ebb_gradient *gradient = &batch->gradient;
    *gradient = (ebb_gradient){.size = sizeof *gradient,
                               .batch = gradient->batch,
                               .pooled_len = batch->output.pooled_len,
                               .rows = batch->row_grads,
                               .stream = on};
    gradient->pooled = lend_floats(self, gradient->pooled_len, batch->misaligned, false, on);
    for (size_t i = 0; i < MOST_FEATURES; i++)
        if (batch->row_floats[i])
            batch->row_grads[i] =
                lend_floats(self, batch->row_floats[i], batch->misaligned, false, on);
    if (batch->input.weights)
        gradient->weight_grads = lend_floats(self, batch->input.num_ids, false, true, on);
}

void trainer_forward(trainer *self, const batch_recipe *recipe, drawn_batch *batch)
{
    trainer_draw(self, recipe, (int)random_below(&self->seed, 2), batch);
    assert_ok(ebb_forward(self->store, &batch->input, &batch->output, &batch->gradient.batch));
    trainer_draw_gradient(self, (int)random_below(&self->seed, 2), batch);
}

void trainer_run(trainer *self, const batch_recipe *recipe, int steps)
{
    for (int i = 0; i < steps; i++) {
        drawn_batch batch;
        trainer_forward(self, recipe, &batch);
        assert_ok(ebb_backward(self->store, &batch.gradient, 1, 1));
        assert_ok(ebb_step(self->store, NULL, NULL));
        trainer_settle(self);
    }
}

void trainer_note_norm(trainer *self, const ebb_gradient *gradients, size_t count)
{
    double norm;
    assert_ok(ebb_grad_norm(self->store, gradients, count, &norm));
    trace_add(&self->results, &(float){(float)norm}, 1);
}

static void note_row(trainer *self, const ebb_table_info *table, const ebb_rows *rows, size_t i)
{
    trace_add(&self->results, rows->values + i * table->dim, table->dim);
    trace_add(&self->results, rows->state + i * table->state_dim, table->state_dim);
    float facts[] = {rows->counts[i], rows->scores[i], (float)rows->last_steps[i],
                     rows->admitted[i], rows->found[i]};
    trace_add(&self->results, facts, COUNT_OF(facts));
}

void trainer_note_rows(trainer *self, uint64_t first_id, size_t count)
{
    uint64_t *ids;
    assert_ok(ALLOC(ids, count));
    for (size_t i = 0; i < count; i++) ids[i] = first_id + i;
    for (size_t index = 0; index < ebb_table_count(self->store); index++) {
        ebb_table_info table = {.size = sizeof table};
        assert_ok(ebb_table_at(self->store, index, &table));
        ebb_rows rows = {.size = sizeof rows};
        assert_ok(ALLOC(rows.values, count * (table.dim + table.state_dim + 2)));
        assert_ok(ALLOC(rows.last_steps, count));
        assert_ok(ALLOC(rows.found, 2 * count));
        rows.state = rows.values + count * table.dim;
        rows.counts = rows.state + count * table.state_dim;
        rows.scores = rows.counts + count;
        rows.admitted = rows.found + count;
        assert_ok(ebb_read(self->store, table.name, ids, count, &rows));
        for (size_t i = 0; i < count; i++) note_row(self, &table, &rows, i);
        free(rows.values);
        free(rows.last_steps);
        free(rows.found);
    }
    free(ids);
}

trace trainer_rows(trainer *self, size_t count)
{
    trainer_settle(self);
    trace so_far = self->results;
    self->results = (trace){0};
    trainer_note_rows(self, 0, count);
    trace rows = self->results;
    self->results = so_far;
    return rows;
}

ebb_table_stats trainer_table_stats(trainer *self, const char *table)
{
    ebb_table_stats stats = {.size = sizeof stats};
    assert_ok(ebb_stats_table(self->store, table, &stats));
    return stats;
}

trace trace_of(const char *config, void (*script)(trainer *self), const char *cache)
{
    trainer self;
    trainer_open(&self, config, cache);
    script(&self);
    trainer_close(&self, false);
    return self.results;
}

void assert_matches_cpu(const char *config, void (*script)(trainer *self),
                        const char *const *caches)
{
    trace cpu = trace_of(config, script, ON_CPU), first = trace_of(config, script, caches[0]);
    if (!traces_agree(&cpu, &first, strstr(config, "f16") || strstr(config, "fp16")))
        fail_msg("the GPU differs from the CPU, with\n%s", config);
    for (const char *const *cache = caches + 1; *cache; cache++) {
        trace other = trace_of(config, script, *cache);
        if (!traces_are_identical(&first, &other))
            fail_msg("caches of %s and %s give different bits, with\n%s", caches[0], *cache,
                     config);
        trace_free(&other);
    }
    trace_free(&cpu);
    trace_free(&first);
}
