#include "tbe/cuda/host/engine.h"

#include "kvstore/base/log.h"
#include "kvstore/cuda/transfer.h"
#include "tbe/cuda/host/pins.h"

#include <stdlib.h>

static device_engine *device_of(void *base)
{
    return base;
}

/* ---- What libebbkv_cuda asks of the host in a call ---- */

static status locate(void *context, const row_requests *requests)
{
    return misses_locate(&device_of(context)->misses, requests);
}

static reply_totals check_out(void *context, reply_arrays out)
{
    return misses_check_out(&device_of(context)->misses, out);
}

static void check_in(void *context, const returned_rows *rows)
{
    const row_parts *parts = &device_of(context)->base.parts;
    shard_check_in(parts->shard, parts->pool, rows);
}

static status keep_waiting(void *context, double seconds)
{
    return comm_watch(device_of(context)->base.parts.group->comm, seconds);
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
    return plan_check_scores(plan, self->base.parts.catalog, self->input.arrays);
}

static status explain_fault(void *context, const int64_t *offsets, const float *weights,
                            const float *scores)
{
    device_engine *self = context;
    call_plan *plan = &self->spare->base.plan;
    const cpu_kernels *kernels = self->base.parts.kernels;
    TRY(plan_offsets(plan, offsets));
    TRY(check_finite(kernels, STATUS_INVALID_ARGUMENT, "weights", weights, plan->id_count));
    TRY(check_finite(kernels, STATUS_INVALID_ARGUMENT, "scores", scores, plan->id_count));
    return FAIL(STATUS_INVALID_ARGUMENT, "the input changed during the call: it must be written on "
                                         "the call's stream, or before it");
}

static status agree(void *context, status mine, const uint32_t *send_counts,
                    uint32_t *receive_counts)
{
    device_engine *self = context;
    router *routes = &self->base.routes;
    if (!send_counts) return collective_agree(routes->group, mine, self->signature, 0);
    batch_traffic *traffic = &self->spare->base.traffic;
    uint32_t ranks = routes->group->comm->ranks, tables = shard_table_count(routes->shard);
    if (mine == STATUS_OK) mine = traffic_reset(traffic, ranks, tables);
    for (uint32_t i = 0; mine == STATUS_OK && i < ranks * tables; i++)
        traffic_at(traffic, i / tables, i % tables)->asked = send_counts[i];
    if (mine == STATUS_OK) mine = router_compose(routes, traffic, false);
    TRY(router_exchange(routes, traffic, mine, self->signature));
    for (uint32_t i = 0; i < ranks * tables; i++)
        receive_counts[i] = traffic_at(traffic, i / tables, i % tables)->served;
    return STATUS_OK;
}

static status exchange(void *context, const void *send, const uint64_t *send_bytes, void *receive,
                       const uint64_t *receive_bytes, void *const *stream)
{
    collective *group = device_of(context)->base.parts.group;
    /* Copied, since an abandoned exchange may read the sizes after the caller has returned. */
    memcpy(group->send_bytes, send_bytes, group->comm->ranks * sizeof *send_bytes);
    memcpy(group->receive_bytes, receive_bytes, group->comm->ranks * sizeof *receive_bytes);
    if (!stream) return collective_exchange(group, send, receive);
    return comm_exchange_device(group->comm, send, group->send_bytes, receive, group->receive_bytes,
                                *stream);
}

const host_calls device_host_calls = {status_set_message,
                                      status_message,
                                      alloc_zeroed,
                                      buffer_reserve,
                                      buffer_free,
                                      locate,
                                      check_out,
                                      check_in,
                                      keep_waiting,
                                      check_input,
                                      explain_fault,
                                      agree,
                                      exchange};

/* ---- The engine's calls ---- */

static status describe_input(device_engine *self)
{
    if (!self->spare) TRY(ALLOC(self->spare, 1));
    call_plan *plan = &self->spare->base.plan;
    TRY(plan_features(plan, self->base.parts.catalog, self->input.arrays));
    TRY(buffer_reserve(&self->features, plan->feature_count * sizeof(device_feature)));
    device_feature *features = self->features.data;
    for (uint32_t f = 0; f < plan->feature_count; f++)
        features[f] =
            (device_feature){plan->tables[plan->features[f].table].index, plan->features[f].pool};
    self->input.features = features;
    self->input.feature_count = plan->feature_count;
    self->input.samples = (uint32_t)plan->samples;
    self->misses.no_touch = self->input.purpose == FOR_TRAINING && self->input.arrays->no_touch;
    self->signature = hash_combine(plan->signature, self->misses.no_touch);
    return STATUS_OK;
}

static status resolve(device_engine *self, const ebb_input *input, const ebb_output *output,
                      row_purpose purpose)
{
    const row_parts *parts = &self->base.parts;
    self->input = (device_input){
        .arrays = input, .output = output, .purpose = purpose, .now = parts->progress->now};
    status result = describe_input(self);
    if (result != STATUS_OK)
        return purpose == FOR_PREFETCH ? result : engine_refuse(&self->base, result);
    /* spare->on_gpu stays NULL during `resolve`, where a NULL batch means the call under way. */
    gpu_batch *on_gpu = NULL;
    result = self->library->resolve(self->gpu, &self->input, &on_gpu);
    self->spare->on_gpu = on_gpu;
    misses_release(&self->misses);
    pins_release(self->spare);
    if (result == STATUS_OK && purpose != FOR_PREFETCH && parts->group->routed)
        router_read_hints(&self->base.routes, &self->spare->base.traffic);
    return result;
}

static status forward(engine *base, const ebb_input *input, const ebb_output *output,
                      open_batch **opened)
{
    device_engine *self = device_of(base);
    if (!opened) {
        pthread_mutex_lock(&self->lookups);
        status result = resolve(self, input, output, FOR_READING);
        pthread_mutex_unlock(&self->lookups);
        return result;
    }
    TRY(resolve(self, input, output, FOR_TRAINING));
    *opened = &self->spare->base;
    (*opened)->weighted = input->weights != NULL;
    self->spare = NULL;
    return STATUS_OK;
}

static status prefetch(engine *base, const ebb_input *input)
{
    return resolve(device_of(base), input, NULL, FOR_PREFETCH);
}

static device_gradient describe_gradient(const backward_source *source)
{
    return (device_gradient){((device_batch *)source->batch)->on_gpu, *source->gradient};
}

static status describe_update(device_engine *self, const backward_call *call)
{
    const row_parts *parts = &self->base.parts;
    TRY(buffer_reserve(&self->gradients, call->count * sizeof(device_gradient)));
    for (size_t i = 0; i < call->count; i++) {
        ((device_gradient *)self->gradients.data)[i] = describe_gradient(&call->sources[i]);
        TRY(pins_report_erasures(self, (device_batch *)call->sources[i].batch));
    }
    update_rule *rules = self->rules.data;
    for (uint32_t table = 0; table < parts->catalog->config.table_count; table++)
        rules[table] = progress_update_rule(parts->progress, parts->catalog, table);
    self->signature = call->signature;
    return STATUS_OK;
}

static status backward(engine *base, const backward_call *call)
{
    device_engine *self = device_of(base);
    status result = describe_update(self, call);
    if (result != STATUS_OK) return engine_refuse(base, result);
    device_update update = {self->gradients.data, call->count,      call->scale,
                            call->rank_share,     self->rules.data, call->squares};
    result = self->library->backward(self->gpu, &update);
    misses_release(&self->misses);
    return result;
}

static status weight_grads(engine *base, const backward_source *source)
{
    device_gradient described = describe_gradient(source);
    return device_of(base)->library->weight_grads(device_of(base)->gpu, &described);
}

static void free_spare(device_engine *self)
{
    if (!self->spare) return;
    buffer_free(&self->spare->hashes);
    batch_free(&self->spare->base);
}

static void release(engine *base, open_batch *batch)
{
    device_engine *self = device_of(base);
    free_spare(self);
    self->spare = (device_batch *)batch;
    pins_release(self->spare);
    self->library->release(self->gpu, self->spare->on_gpu);
    self->spare->on_gpu = NULL;
}

static size_t buffer_bytes(engine *base, bool freeing)
{
    device_engine *self = device_of(base);
    pthread_mutex_lock(&self->lookups);
    size_t bytes = self->library->pinned_bytes(self->gpu, freeing) + misses_bytes(&self->misses);
    pthread_mutex_unlock(&self->lookups);
    return bytes;
}

static void destroy(engine *base)
{
    device_engine *self = device_of(base);
    if (self->gpu && self->library->close(self->gpu))
        log_line(LOG_WARNING,
                 "rank %u: a backward since the last forward had a gradient that is "
                 "not finite, and its update was skipped",
                 base->parts.group->comm->rank);
    free_spare(self);
    misses_free(&self->misses);
    buffer *all[] = {&self->features, &self->gradients, &self->rules, &self->updatable};
    buffers_bytes(all, COUNT_OF(all), true);
    pthread_mutex_destroy(&self->lookups);
}

static status set_decay(engine *base)
{
    device_engine *self = device_of(base);
    return self->library->set_decay(self->gpu, base->parts.catalog->policies);
}

/* ---- The shard's upper cache ---- */

/* The most host memory that a flush may take. This is less than calls must leave free. */
static size_t transfer_bytes(const device_engine *self)
{
    return MIN((size_t)monitor_budget(self->base.parts.room->monitor) / 64, 256 * MIB);
}

static status flush(void *context, const sweep_range *ranges, bool usage_only)
{
    device_engine *self = context;
    if (ranges) TRY(pins_take(self));
    return self->library->flush(self->gpu, ranges, usage_only, transfer_bytes(self));
}

static status recall(void *context, const sweep_slice *slices)
{
    device_engine *self = context;
    TRY(pins_take(self));
    return self->library->recall(self->gpu, slices, transfer_bytes(self));
}

static status take_back(void *context, uint32_t table, const uint64_t *hashes, size_t count,
                        bool only_to_read)
{
    device_engine *self = context;
    if (!only_to_read) TRY(pins_take(self));
    return self->library->take_back(self->gpu, table, hashes, count, only_to_read,
                                    transfer_bytes(self));
}

/* Clearing fails only if the CUDA context is broken, and then every lookup fails too. */
static void clear(void *context)
{
    (void)device_of(context)->library->clear(device_of(context)->gpu);
}

/* ---- Opening ---- */

status device_engine_open(const row_parts *parts, engine **opened)
{
    static const engine_calls calls = {
        forward,  prefetch,     backward, weight_grads,
        release,  buffer_bytes, destroy,  {flush, recall, take_back, clear},
        set_decay};
    const settings *config = &parts->catalog->config;
    const communicator *comm = parts->group->comm;
    TRY(engine_create(&calls, parts, sizeof(device_engine), opened));
    device_engine *self = device_of(*opened);
    pthread_mutex_init(&self->lookups, NULL);
    TRY(misses_init(&self->misses, &self->base.parts, &self->base.routes));
    TRY(buffer_reserve(&self->rules, config->table_count * sizeof(update_rule)));
    TRY(device_library_load(&device_host_calls, &self->library));

    device_table *tables;
    TRY(ALLOC(tables, config->table_count));
    for (uint32_t t = 0; t < config->table_count; t++)
        tables[t] = (device_table){
            shard_view(parts->shard, t).shape, config->tables[t].optimizer.type,
            config->tables[t].policy.decay,    config->tables[t].init,
            parts->catalog->table_keys[t],     &shard_counters(parts->shard, t)->device_hits};
    device_setup setup = {.device = config->cuda_device,
                          .budget = config->device_memory,
                          .tables = tables,
                          .table_count = config->table_count,
                          .ranks = parts->group->routed ? comm->ranks : 1,
                          .has_peers = comm->ranks > 1,
                          .exchanges_device_memory = comm->all_to_all_device != NULL,
                          .update_norms = self->base.update_norms,
                          .context = self};
    status result = self->library->open(&setup, &self->gpu);
    free(tables);
    return result;
}
