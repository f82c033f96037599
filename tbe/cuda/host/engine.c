#include "tbe/cuda/host/engine.h"

#include "kvstore/base/log.h"
#include "tbe/cpu/backward.h"

#include <stdlib.h>

static device_engine *device_of(void *base)
{
    return base;
}

/* ---- What libebbkv_cuda asks of the host in a call ---- */

static status keep_waiting(void *context, double seconds)
{
    return comm_watch(&device_of(context)->store->comm, seconds);
}

static status check_input(void *context, const int64_t *feature_starts)
{
    device_engine *self = context;
    call_plan *plan = &self->spare->base.plan;
    const ebb_output *output = self->input.output;
    plan_place_features(plan, feature_starts, 1);
    if (!output) return STATUS_OK;
    TRY(plan_check_arrays(plan, "output", output->pooled, output->pooled_len,
                          (const float *const *)output->rows));
    if (self->input.purpose != FOR_TRAINING) return STATUS_OK;
    return plan_check_scores(plan, self->store, self->input.arrays);
}

static status explain_fault(void *context, const int64_t *offsets, const float *weights,
                            const float *scores)
{
    device_engine *self = context;
    call_plan *plan = &self->spare->base.plan;
    TRY(plan_offsets(plan, offsets));
    TRY(check_finite(self->store, STATUS_INVALID_ARGUMENT, "weights", weights, plan->id_count));
    TRY(check_finite(self->store, STATUS_INVALID_ARGUMENT, "scores", scores, plan->id_count));
    return FAIL(STATUS_INVALID_ARGUMENT, "the input changed during the call: it must be written on "
                                         "the call's stream, or before it");
}

/* ---- Batches ---- */

static void free_batch(device_batch *batch)
{
    if (!batch) return;
    buffer_free(&batch->hashes);
    batch_free(&batch->base);
}

static void close_batch(device_engine *self, device_batch *batch)
{
    batch_list_remove(&self->open, &batch->base);
    device_release_claims(batch);
    self->library->release(self->gpu, batch->on_gpu);
    batch->on_gpu = NULL;
    free_batch(self->spare);
    self->spare = batch;
}

static status find_open(device_engine *self, ebb_batch ticket, device_batch **batch)
{
    open_batch *found;
    TRY(batch_list_find(&self->open, ticket, self->store->last_batch, &found));
    *batch = (device_batch *)found;
    return STATUS_OK;
}

/* ---- The calls ---- */

static status describe_input(device_engine *self)
{
    if (!self->spare) TRY(ALLOC(self->spare, 1));
    call_plan *plan = &self->spare->base.plan;
    TRY(plan_features(plan, self->store, self->input.arrays));
    TRY(buffer_reserve(&self->features, plan->feature_count * sizeof(device_feature)));
    device_feature *features = self->features.data;
    for (uint32_t f = 0; f < plan->feature_count; f++)
        features[f] =
            (device_feature){plan->tables[plan->features[f].table].index, plan->features[f].pool};
    self->input.features = features;
    self->input.feature_count = plan->feature_count;
    self->input.samples = (uint32_t)plan->samples;
    self->signature = plan->signature;
    return STATUS_OK;
}

/* For a refusal that the library never sees. */
static status refuse(device_engine *self, status refusal, bool is_routed)
{
    return is_routed ? collective_agree(&self->store->group, refusal, 0, 0) : refusal;
}

static status resolve(device_engine *self, status checked, const ebb_input *input,
                      const ebb_output *output, row_purpose purpose, gpu_batch **batch)
{
    bool is_routed = self->store->routed && purpose != FOR_PREFETCH;
    if (is_routed) TRY(failure_raise(&self->store->comm.broken));
    self->input = (device_input){
        .arrays = input, .output = output, .purpose = purpose, .now = self->store->shard.now};
    if (checked == STATUS_OK) checked = describe_input(self);
    if (checked != STATUS_OK) return refuse(self, checked, is_routed);
    status result = self->library->resolve(self->gpu, &self->input, batch);
    device_release_misses(self);
    device_release_claims(self->spare);
    if (result == STATUS_OK) (void)device_stage_hints(self); /* or the next batch reads the disk */
    return result;
}

static status forward(engine *base, status checked, const ebb_input *input,
                      const ebb_output *output, ebb_batch ticket)
{
    device_engine *self = device_of(base);
    gpu_batch *on_gpu = NULL;
    TRY(resolve(self, checked, input, output, FOR_TRAINING, &on_gpu));
    self->spare->on_gpu = on_gpu;
    self->spare->base.weighted = input->weights != NULL;
    batch_list_add(&self->open, &self->spare->base, ticket);
    self->spare = NULL;
    return STATUS_OK;
}

static status lookup(engine *base, status checked, const ebb_input *input, const ebb_output *output)
{
    device_engine *self = device_of(base);
    pthread_mutex_lock(&self->lookups);
    status result = resolve(self, checked, input, output, FOR_READING, NULL);
    pthread_mutex_unlock(&self->lookups);
    return result;
}

static status prefetch(engine *base, const ebb_input *input)
{
    return resolve(device_of(base), STATUS_OK, input, NULL, FOR_PREFETCH, NULL);
}

static status describe_gradient(device_engine *self, const ebb_gradient *gradient,
                                device_batch **batch, device_gradient *described)
{
    TRY(find_open(self, gradient->batch, batch));
    TRY(gradient_check_arrays(&(*batch)->base, gradient));
    *described = (device_gradient){(*batch)->on_gpu, *gradient};
    return STATUS_OK;
}

static status describe_update(device_engine *self, const ebb_gradient *gradients, size_t count)
{
    TRY(buffer_reserve(&self->gradients, count * sizeof(device_gradient)));
    self->signature = 0;
    for (size_t i = 0; i < count; i++) {
        device_batch *batch;
        TRY(describe_gradient(self, &gradients[i], &batch,
                              (device_gradient *)self->gradients.data + i));
        TRY(device_report_erasures(self, batch));
        self->signature = hash_combine(self->signature, gradients[i].batch);
    }
    for (uint32_t table = 0; table < self->store->config.table_count; table++)
        ((update_rule *)self->rules.data)[table] = store_update_rule(self->store, table);
    return STATUS_OK;
}

static status release(engine *base, ebb_batch ticket)
{
    device_batch *batch;
    TRY(find_open(device_of(base), ticket, &batch));
    close_batch(device_of(base), batch);
    return STATUS_OK;
}

static status backward(engine *base, status checked, const ebb_gradient *gradients, size_t count,
                       float grad_scale)
{
    device_engine *self = device_of(base);
    ebb_store *store = self->store;
    if (store->routed) TRY(failure_raise(&store->comm.broken));
    if (checked == STATUS_OK) checked = describe_update(self, gradients, count);
    if (checked != STATUS_OK || count == 0) return refuse(self, checked, store->routed);
    device_update update = {self->gradients.data, count, grad_scale, store_gradient_share(store),
                            self->rules.data};
    status result = self->library->backward(self->gpu, &update);
    device_release_misses(self);
    for (size_t i = 0; i < count && result == STATUS_OK; i++)
        result = release(base, gradients[i].batch);
    return result;
}

static status weight_grads(engine *base, const ebb_gradient *gradient)
{
    device_engine *self = device_of(base);
    device_batch *batch;
    device_gradient described;
    TRY(describe_gradient(self, gradient, &batch, &described));
    TRY(gradient_check_result(&batch->base, gradient));
    return self->library->weight_grads(self->gpu, &described);
}

static size_t open_batches(engine *base)
{
    return device_of(base)->open.count;
}

/* ---- The hooks ---- */

static status sweeping(void *context, const sweep_range *ranges)
{
    device_engine *self = context;
    const ebb_store *store = self->store;
    TRY(device_claim_batches(self));
    bool reads_weights = false;
    for (uint32_t table = 0; table < store->config.table_count; table++)
        reads_weights |= store->policies[table].expire.min_l2 > 0;
    return self->library->flush(self->gpu, ranges, !reads_weights);
}

static status take_back(void *context, uint32_t table, const uint64_t *hashes, size_t count,
                        bool only_to_read)
{
    device_engine *self = context;
    if (!only_to_read) TRY(device_claim_batches(self));
    return self->library->take_back(self->gpu, table, hashes, count, only_to_read);
}

static status flush(engine *base)
{
    return device_of(base)->library->flush(device_of(base)->gpu, NULL, false);
}

/* It only fails with the CUDA context, and then so does every lookup. */
static void emptied(engine *base)
{
    (void)device_of(base)->library->clear(device_of(base)->gpu);
}

static size_t buffer_bytes(void *context)
{
    device_engine *self = context;
    pthread_mutex_lock(&self->lookups);
    size_t bytes = self->library->pinned_bytes(self->gpu, false) + self->hashes.capacity +
                   self->counts.capacity + self->scores.capacity;
    for (uint32_t table = 0; table < self->store->config.table_count; table++)
        bytes += claim_bytes(&self->misses[table].claim);
    pthread_mutex_unlock(&self->lookups);
    return bytes;
}

static void release_buffers(void *context)
{
    device_engine *self = context;
    (void)self->library->pinned_bytes(self->gpu, true);
}

/* ---- Opening and closing ---- */

static void destroy(engine *base)
{
    device_engine *self = device_of(base);
    const communicator *comm = &self->store->comm;
    while (self->open.first) close_batch(self, (device_batch *)self->open.first);
    if (self->gpu && self->library->close(self->gpu))
        log_line(LOG_WARNING,
                 "rank %u: a backward since the last forward had a gradient that is "
                 "not finite, and its update was skipped",
                 comm->rank);
    free_batch(self->spare);
    for (uint32_t table = 0; self->misses && table < self->store->config.table_count; table++)
        claim_free(&self->misses[table].claim);
    free(self->misses);
    buffer *all[] = {&self->features, &self->gradients, &self->rules, &self->hashes,
                     &self->counts,   &self->scores,    &self->hints};
    for (size_t i = 0; i < COUNT_OF(all); i++) buffer_free(all[i]);
    comm_free_buffer(comm, &self->outbox);
    comm_free_buffer(comm, &self->inbox);
    pthread_mutex_destroy(&self->lookups);
    free(self);
}

static status open_gpu(device_engine *self)
{
    ebb_store *store = self->store;
    const settings *config = &store->config;
    device_table *tables;
    TRY(ALLOC(tables, config->table_count));
    for (uint32_t t = 0; t < config->table_count; t++)
        tables[t] = (device_table){config->tables[t].shape, config->tables[t].policy.decay,
                                   config->tables[t].init, store->table_keys[t],
                                   &store->shard.tables[t].counters.device_hits};
    device_setup setup = {.device = config->cuda_device,
                          .budget = config->device_memory,
                          .tables = tables,
                          .table_count = config->table_count,
                          .ranks = store->routed ? store->comm.ranks : 1,
                          .exchanges_device_memory = store->comm.all_to_all_device != NULL,
                          .host = {device_tiers(self), keep_waiting, check_input, explain_fault,
                                   device_agree, device_exchange}};
    status result = self->library->open(&setup, &self->gpu);
    free(tables);
    return result;
}

status device_engine_open(ebb_store *store, engine **opened)
{
    device_engine *self;
    TRY(ALLOC(self, 1));
    self->base = (engine){
        .forward = forward,
        .lookup = lookup,
        .prefetch = prefetch,
        .backward = backward,
        .weight_grads = weight_grads,
        .release = release,
        .open_batches = open_batches,
        .destroy = destroy,
        .hooks = {.context = self,
                  .buffer_bytes = buffer_bytes,
                  .release_buffers = release_buffers},
        .flush = flush,
        .emptied = emptied,
    };
    /* A reader's rows never change, so its two caches need not hold the same ones. */
    if (!store->readonly) {
        self->base.hooks.sweeping = sweeping;
        self->base.hooks.take_back = take_back;
    }
    self->store = store;
    pthread_mutex_init(&self->lookups, NULL);
    *opened = &self->base; /* the store destroys it after a failure too */

    size_t tables = store->config.table_count;
    TRY(ALLOC(self->misses, tables));
    TRY(buffer_reserve(&self->rules, tables * sizeof(update_rule)));
    TRY(device_library_load(&self->library));
    return open_gpu(self);
}
