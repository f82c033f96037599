/* The engine for `device: cpu`: keeps the open batches, and runs each call locally or routed. */
#include "tbe/batch/resident.h"
#include "tbe/cpu/route.h"
#include "tbe/store/store.h"

#include <stdlib.h>

typedef struct cpu_engine {
    engine base;
    ebb_store *store;
    batch_pool spare;
    batch_list open;
    router routes;
    bool routing; /* a call is using the router's buffers */
} cpu_engine;

static cpu_engine *cpu_of(void *base)
{
    return base;
}

static status find_open(cpu_engine *self, ebb_batch ticket, open_batch **batch)
{
    return batch_list_find(&self->open, ticket, self->store->last_batch, batch);
}

static void close_batch(cpu_engine *self, open_batch *batch)
{
    batch_list_remove(&self->open, batch);
    batch_return(&self->spare, batch);
}

/* Leaves job->batch to the caller. */
static status run_forward(cpu_engine *self, status result, forward_job *job)
{
    if (result == STATUS_OK) result = batch_take(&self->spare, &job->batch);
    if (result == STATUS_OK) result = workspace_take(&self->spare, &job->work);
    if (result == STATUS_OK) result = forward_prepare(job);
    if (self->store->routed) {
        self->routing = true;
        result = route_forward(&self->routes, job, result);
        self->routing = false;
    } else if (result == STATUS_OK) {
        result = job->training ? forward_locally(job) : lookup_locally(job);
    }
    workspace_return(&self->spare, job->work);
    return result;
}

static status forward(engine *base, status checked, const ebb_input *input,
                      const ebb_output *output, ebb_batch ticket)
{
    cpu_engine *self = cpu_of(base);
    forward_job job = {.store = self->store, .input = input, .output = output, .training = true};
    status result = run_forward(self, checked, &job);
    if (result != STATUS_OK || !job.batch) {
        batch_return(&self->spare, job.batch);
        return result;
    }
    batch_list_add(&self->open, job.batch, ticket);
    return STATUS_OK;
}

static status lookup(engine *base, status checked, const ebb_input *input, const ebb_output *output)
{
    cpu_engine *self = cpu_of(base);
    forward_job job = {.store = self->store, .input = input, .output = output};
    status result = run_forward(self, checked, &job);
    batch_return(&self->spare, job.batch);
    return result;
}

static status stage_batch(cpu_engine *self, call_plan *plan, buffer *hashes, const ebb_input *input)
{
    ebb_store *store = self->store;
    TRY(plan_features(plan, store, input));
    TRY(plan_offsets(plan, input->offsets));
    if (store->routed) return route_prefetch(&self->routes, plan, input->ids);
    if (tier_is_empty(store->shard.cold)) return STATUS_OK;
    tier_prefetch_begin(store->shard.cold);
    for (uint32_t t = 0; t < plan->table_count; t++) {
        TRY(buffer_reserve(hashes, plan->tables[t].id_count * sizeof(uint64_t)));
        hash_table_ids(plan, t, input->ids, hashes->data);
        TRY(resident_prefetch(store, plan->tables[t].index, hashes->data,
                              plan->tables[t].id_count));
    }
    return tier_prefetch_submit(store->shard.cold);
}

static status prefetch(engine *base, const ebb_input *input)
{
    cpu_engine *self = cpu_of(base);
    workspace *work;
    TRY(workspace_take(&self->spare, &work));
    call_plan plan = {0};
    status result = stage_batch(self, &plan, &work->workers[0].hashes, input);
    buffer_free(&plan.memory);
    workspace_return(&self->spare, work);
    return result;
}

static status prepare_backward(cpu_engine *self, backward_job *job, const ebb_gradient *gradients)
{
    TRY(ALLOC(job->sources, job->count));
    for (size_t s = 0; s < job->count; s++) {
        job->sources[s].gradient = &gradients[s];
        TRY(find_open(self, gradients[s].batch, &job->sources[s].batch));
    }
    TRY(workspace_take(&self->spare, &job->work));
    return backward_prepare(job);
}

static status backward(engine *base, status result, const ebb_gradient *gradients, size_t count,
                       float grad_scale)
{
    cpu_engine *self = cpu_of(base);
    ebb_store *store = self->store;
    backward_job job = {
        .store = store, .count = count, .scale = grad_scale * store_gradient_share(store)};
    if (result == STATUS_OK) result = prepare_backward(self, &job, gradients);
    if (store->routed)
        result = route_backward(&self->routes, &job, result);
    else if (result == STATUS_OK)
        backward_locally(&job);
    for (size_t s = 0; result == STATUS_OK && job.sources && s < count; s++) {
        write_weight_grads(store, job.sources[s].batch, &gradients[s], grad_scale);
        close_batch(self, job.sources[s].batch);
    }
    workspace_return(&self->spare, job.work);
    free(job.sources);
    free(job.tables);
    return result;
}

static status weight_grads(engine *base, const ebb_gradient *gradient)
{
    open_batch *batch;
    TRY(find_open(cpu_of(base), gradient->batch, &batch));
    TRY(gradient_check_arrays(batch, gradient));
    TRY(gradient_check_result(batch, gradient));
    write_weight_grads(cpu_of(base)->store, batch, gradient, 1);
    return STATUS_OK;
}

static status release(engine *base, ebb_batch ticket)
{
    open_batch *batch;
    TRY(find_open(cpu_of(base), ticket, &batch));
    close_batch(cpu_of(base), batch);
    return STATUS_OK;
}

static size_t open_batches(engine *base)
{
    return cpu_of(base)->open.count;
}

static size_t buffer_bytes(void *base)
{
    cpu_engine *self = cpu_of(base);
    size_t bytes = batch_pool_bytes(&self->spare) + router_bytes(&self->routes);
    for (const open_batch *batch = self->open.first; batch; batch = batch->next)
        bytes += batch_bytes(batch);
    return bytes;
}

static void release_buffers(void *base)
{
    cpu_engine *self = cpu_of(base);
    batch_pool_empty(&self->spare);
    if (!self->routing) router_free(&self->routes, self->store);
}

static void destroy(engine *base)
{
    cpu_engine *self = cpu_of(base);
    while (self->open.first) close_batch(self, self->open.first);
    batch_pool_destroy(&self->spare);
    router_free(&self->routes, self->store);
    free(self);
}

status cpu_engine_open(ebb_store *store, engine **opened)
{
    cpu_engine *self;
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
    };
    self->store = store;
    batch_pool_init(&self->spare, pool_threads(store->pool));
    *opened = &self->base;
    return STATUS_OK;
}
