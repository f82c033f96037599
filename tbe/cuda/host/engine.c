#include "tbe/cuda/host/engine.h"

#include "kvstore/base/log.h"
#include "tbe/cuda/host/ahead.h"
#include "tbe/cuda/host/cache.h"
#include "tbe/cuda/host/pins.h"
#include "tbe/cuda/host/routing.h"

#include <stdlib.h>

static device_engine *device_of(void *base)
{
    return base;
}

/* ---- Forward, lookup and prefetch ---- */

static status describe_input(device_engine *self, const ebb_input *input, const ebb_output *output,
                             row_purpose purpose)
{
    self->input = (device_input){.arrays = input,
                                 .output = output,
                                 .purpose = purpose,
                                 .now = self->base.parts.progress->now};
    if (!self->spare) TRY(ALLOC(self->spare, 1));
    call_plan *plan = &self->spare->base.plan;
    TRY(plan_features(plan, self->base.parts.catalog, input));
    TRY(buffer_reserve(&self->features, plan->feature_count * sizeof(device_feature)));
    device_feature *features = self->features.data;
    for (uint32_t f = 0; f < plan->feature_count; f++)
        features[f] =
            (device_feature){plan->tables[plan->features[f].table].index, plan->features[f].pool};
    self->input.features = features;
    self->input.feature_count = plan->feature_count;
    self->input.samples = (uint32_t)plan->samples;
    self->misses.no_touch = purpose == FOR_TRAINING && input->no_touch;
    self->signature = hash_combine(plan->signature, self->misses.no_touch);
    return STATUS_OK;
}

static status explain_fault(device_engine *self, const input_facts *facts)
{
    call_plan *plan = &self->spare->base.plan;
    const cpu_kernels *kernels = self->base.parts.kernels;
    TRY(plan_offsets(plan, facts->offsets));
    TRY(check_finite(kernels, STATUS_INVALID_ARGUMENT, "weights", facts->weights, plan->id_count));
    TRY(check_finite(kernels, STATUS_INVALID_ARGUMENT, "scores", facts->scores, plan->id_count));
    return FAIL(STATUS_INVALID_ARGUMENT, "the input changed during the call: it must be written on "
                                         "the call's stream, or before it");
}

static status check_input(device_engine *self, input_facts *facts)
{
    call_plan *plan = &self->spare->base.plan;
    const ebb_output *output = self->input.output;
    bool waits;
    TRY(self->library->take_input(self->gpu, &self->input, &waits));
    /* The host would be idle while the GPU finishes the last step. A call that resumes a prefetch
     * asks for no row that has just been a victim. */
    if (waits) TRY(device_take_victims(self));
    TRY(self->library->read_input(self->gpu, facts));
    if (facts->offsets) return explain_fault(self, facts);
    plan_place_features(plan, facts->feature_starts, 1);
    TRY(plan_check_arrays(plan, "output", output->pooled, output->pooled_len,
                          (const float *const *)output->rows));
    if (self->input.purpose != FOR_TRAINING) return STATUS_OK;
    return plan_check_scores(plan, self->base.parts.catalog, self->input.arrays);
}

/* spare->on_gpu stays NULL until the end, since a NULL batch means the call under way. */
static status resolve_rows(device_engine *self)
{
    input_facts facts = {0};
    status result = check_input(self, &facts);
    if (self->base.parts.group->routed) {
        TRY(routing_announce_keys(self, result, facts.key_starts));
        result = self->library->send_keys(self->gpu, self->key_counts.data);
    }
    if (result == STATUS_OK) result = device_find_misses(self);
    TRY(routing_agree(self, result));
    return device_answer_misses(self, &self->spare->on_gpu);
}

static status resolve(device_engine *self, const ebb_input *input, const ebb_output *output,
                      row_purpose purpose)
{
    status result = describe_input(self, input, output, purpose);
    /* A new division would undo the work on a prefetched batch, and can wait for the next. */
    if (result == STATUS_OK && !ahead_is_at_work(self)) result = device_balance(self);
    if (result == STATUS_OK) result = device_enter(self, LANE_CALLER, input->stream);
    if (result != STATUS_OK) return engine_refuse(&self->base, result);
    result = device_leave(self, resolve_rows(self));
    pins_release(self->spare);
    TRY(result);
    ahead_note_call(self);
    if (self->base.parts.group->routed)
        router_read_hints(&self->base.routes, &self->spare->base.traffic);
    return STATUS_OK;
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
    TRY(describe_input(device_of(base), input, NULL, FOR_PREFETCH));
    return ahead_prefetch(device_of(base));
}

/* ---- Backward ---- */

static device_gradient describe_gradient(const backward_source *source)
{
    return (device_gradient){((device_batch *)source->batch)->on_gpu, *source->gradient};
}

static status take_gradients(device_engine *self, const backward_call *call, device_update *update,
                             bool *probed)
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
    *update = (device_update){self->gradients.data, call->count, call->scale,
                              call->rank_share,     rules,       call->squares};
    TRY(self->library->take_gradients(self->gpu, update, probed));
    if (!*probed) return STATUS_OK;
    TRY(device_take_victims(self));
    return device_find_misses(self);
}

static status update_rows(device_engine *self, const backward_call *call)
{
    device_update update;
    bool probed = false;
    self->signature = call->signature;
    TRY(routing_agree(self, take_gradients(self, call, &update, &probed)));
    if (probed) TRY(device_answer_misses(self, NULL));
    returned_rows uncached;
    TRY(self->library->update(self->gpu, &update, &uncached));
    device_check_in(self, &uncached);
    return STATUS_OK;
}

static status backward(engine *base, const backward_call *call)
{
    device_engine *self = device_of(base);
    status result = device_enter(self, LANE_CALLER, call->sources[0].gradient->stream);
    if (result != STATUS_OK) return engine_refuse(base, result);
    return device_leave(self, update_rows(self, call));
}

static status weight_grads(engine *base, const backward_source *source)
{
    device_engine *self = device_of(base);
    device_gradient described = describe_gradient(source);
    TRY(device_enter(self, LANE_CALLER, source->gradient->stream));
    return device_leave(self, self->library->weight_grads(self->gpu, &described));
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

/* ---- Between batches ---- */

static status send_tables(engine *base)
{
    device_engine *self = device_of(base);
    for (uint32_t t = 0; t < shard_table_count(base->parts.shard); t++) {
        self->tables[t].decay = base->parts.catalog->policies[t].decay;
        self->tables[t].sampled_below = shard_sampled_below(base->parts.shard, t);
    }
    TRY(device_enter(self, LANE_OWN, NULL));
    return device_leave(self, self->library->set_tables(self->gpu, self->tables));
}

/* It waits for the GPU, so it comes only as often as the eviction check. */
static status tend_probations(device_engine *self)
{
    const row_parts *parts = &self->base.parts;
    uint32_t ended = parts->progress->now.step - 1;
    if (ended % parts->catalog->config.eviction.check_interval != 0) return STATUS_OK;
    bool has_new_sample = false;
    for (uint32_t t = 0; t < shard_table_count(parts->shard); t++) {
        TRY(shard_end_probations(parts->shard, t, ended));
        has_new_sample |= self->tables[t].sampled_below != shard_sampled_below(parts->shard, t);
    }
    return has_new_sample ? send_tables(&self->base) : STATUS_OK;
}

/* This work only saves time later. After a failure, the call that needs the rows reports it. */
static status end_step(engine *base)
{
    status result = tend_probations(device_of(base));
    if (result == STATUS_OK) result = ahead_bring_in(device_of(base));
    return result == STATUS_TIMEOUT || result == STATUS_INTERRUPTED ? result : STATUS_OK;
}

static status free_pinned(device_engine *self)
{
    TRY(device_take_victims(self));
    self->key_room = 0;
    return self->library->free_pinned(self->gpu);
}

static size_t buffer_bytes(engine *base, bool freeing)
{
    device_engine *self = device_of(base);
    pthread_mutex_lock(&self->lookups);
    if (freeing && !self->in_call && device_enter(self, LANE_OWN, NULL) == STATUS_OK)
        (void)device_leave(self, free_pinned(self));
    size_t bytes = self->library->usage(self->gpu).pinned_bytes + misses_bytes(&self->misses);
    pthread_mutex_unlock(&self->lookups);
    return bytes;
}

static void add_stats(engine *base, ebb_store_stats *stats)
{
    device_engine *self = device_of(base);
    pthread_mutex_lock(&self->lookups);
    device_usage usage = self->library->usage(self->gpu);
    stats->device_bytes = usage.cache_bytes;
    stats->device_used_bytes = usage.used_bytes;
    stats->uncached_rows = self->misses.without_slot;
    pthread_mutex_unlock(&self->lookups);
}

/* ---- Opening and closing ---- */

static void destroy(engine *base)
{
    device_engine *self = device_of(base);
    if (self->gpu && self->library->close(self->gpu))
        log_line(LOG_WARNING,
                 "rank %u: a backward since the last forward had a gradient that is "
                 "not finite, and its update was skipped",
                 base->parts.group->comm->rank);
    free_spare(self);
    free(self->tables);
    misses_free(&self->misses);
    buffer *all[] = {&self->features, &self->gradients, &self->rules, &self->updatable,
                     &self->key_counts};
    buffers_bytes(all, COUNT_OF(all), true);
    pthread_mutex_destroy(&self->lookups);
}

status device_engine_open(const row_parts *parts, engine **opened)
{
    static const engine_calls calls = {forward,     prefetch,     backward, weight_grads,
                                       release,     buffer_bytes, destroy,  device_write_back,
                                       send_tables, end_step,     add_stats};
    const settings *config = &parts->catalog->config;
    const communicator *comm = parts->group->comm;
    bool routed = parts->group->routed;
    TRY(engine_create(&calls, parts, sizeof(device_engine), opened));
    device_engine *self = device_of(*opened);
    pthread_mutex_init(&self->lookups, NULL);
    self->ahead_pays = true;
    TRY(misses_init(&self->misses, &self->base.parts));
    TRY(buffer_reserve(&self->rules, config->table_count * sizeof(update_rule)));
    TRY(device_library_load(&self->library));
    TRY(ALLOC(self->tables, config->table_count));
    for (uint32_t t = 0; t < config->table_count; t++) {
        const table_settings *table = &config->tables[t];
        self->tables[t] = (device_table){
            .shape = shard_view(parts->shard, t).shape,
            .optimizer = table->optimizer.type,
            .decay = table->policy.decay,
            .init = table->init,
            .init_key = parts->catalog->table_keys[t],
            .expected_rows =
                table->expected_rows ? (table->expected_rows - 1) / comm->ranks + 1 : 0,
            .hits = &shard_counters(parts->shard, t)->device_hits};
    }
    device_setup setup = {.device = config->cuda_device,
                          .budget = config->device_memory,
                          .tables = self->tables,
                          .table_count = config->table_count,
                          .rank = routed ? comm->rank : 0,
                          .ranks = routed ? comm->ranks : 1,
                          .has_peers = comm->ranks > 1,
                          .exchanges_device_memory = comm->all_to_all_device != NULL,
                          .update_norms = self->base.update_norms,
                          .context = self,
                          .keep_waiting = routing_keep_waiting,
                          .exchange = routing_exchange};
    return self->library->open(&setup, &self->gpu);
}
