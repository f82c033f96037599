#include "tbe/cpu/engine.h"

#include "tbe/cpu/lookup.h"
#include "tbe/cpu/route.h"

#include <stdlib.h>

typedef struct cpu_engine {
    engine base;
    batch_pool spare;
    prefetched_ids prefetched;
    cpu_routes routes;
} cpu_engine;

static status forward(engine *base, const ebb_input *input, const ebb_output *output,
                      open_batch **opened)
{
    cpu_engine *self = (cpu_engine *)base;
    forward_job job = {.parts = &base->parts,
                       .prefetched = &self->prefetched,
                       .input = input,
                       .output = output,
                       .training = opened};
    status result = batch_take(&self->spare, &job.batch);
    if (result == STATUS_OK) result = workspace_take(&self->spare, &job.work);
    if (result == STATUS_OK) result = forward_prepare(&job);
    if (result != STATUS_OK)
        result = engine_refuse(base, result);
    else if (base->parts.group->routed)
        result = (opened ? route_forward : route_lookup)(&self->routes, &base->routes, &job);
    else
        result = opened ? forward_locally(&job) : lookup_locally(&job);
    workspace_return(&self->spare, job.work);
    if (result == STATUS_OK && opened)
        *opened = job.batch;
    else
        batch_return(&self->spare, job.batch);
    return result;
}

static status prefetch_piece(cpu_engine *self, const call_plan *plan, worker_scratch *scratch,
                             const uint64_t *ids, bool keeps_ids)
{
    uint32_t table_count = self->base.parts.catalog->config.table_count;
    for (uint32_t t = 0; t < plan->table_count; t++) {
        if (!plan->tables[t].id_count) continue;
        uint32_t table = plan->tables[t].index;
        id_set *distinct = &scratch->merged;
        if (keeps_ids) TRY(prefetched_ids_next(&self->prefetched, table_count, table, &distinct));
        TRY(id_set_of_table(distinct, plan, t, ids, &scratch->cells));
        TRY(router_prefetch(&self->base.routes, table, distinct->hashes, distinct->count));
    }
    return STATUS_OK;
}

static status prefetch_tables(cpu_engine *self, call_plan *plan, worker_scratch *scratch,
                              const ebb_input *input)
{
    engine *base = &self->base;
    TRY(plan_features(plan, base->parts.catalog, input));
    TRY(plan_offsets(plan, input->offsets));
    if (!router_may_prefetch(&base->routes)) return STATUS_OK;
    if (!headroom_fits_prefetch(base->parts.room, plan->id_count)) return STATUS_OK;
    size_t piece_bytes = headroom_piece_bytes(base->parts.room);
    /* Only a trainer has a forward pass, and headroom_fits_prefetch has found that much room. */
    if (!shard_is_cache(base->parts.shard) &&
        plan->id_count * CALL_BYTES_PER_ID <= PREFETCH_PIECES * piece_bytes)
        return prefetch_piece(self, plan, scratch, input->ids, true);
    for (plan_cursor cursor = {0}; !cursor.is_done;) {
        plan_next_piece(plan, input->offsets, piece_bytes, CALL_BYTES_PER_ID, 0, &cursor);
        TRY(prefetch_piece(self, plan, scratch, input->ids, false));
    }
    return STATUS_OK;
}

static status prefetch(engine *base, const ebb_input *input)
{
    cpu_engine *self = (cpu_engine *)base;
    workspace *work;
    TRY(workspace_take(&self->spare, &work));
    call_plan plan = {0};
    status result = prefetch_tables(self, &plan, &work->workers[0], input);
    buffer_free(&plan.memory);
    workspace_return(&self->spare, work);
    return result;
}

static status backward(engine *base, const backward_call *call)
{
    cpu_engine *self = (cpu_engine *)base;
    backward_job job = {.parts = &base->parts,
                        .update_norms = base->update_norms,
                        .sources = call->sources,
                        .count = call->count,
                        .scale = call->scale * call->rank_share};
    status result = workspace_take(&self->spare, &job.work);
    uint32_t table_count = base->parts.catalog->config.table_count;
    if (result == STATUS_OK && call->squares) result = ALLOC(job.squares, table_count);
    if (result == STATUS_OK) result = backward_prepare(&job);
    if (result != STATUS_OK)
        result = engine_refuse(base, result);
    else if (base->parts.group->routed)
        result = route_backward(&self->routes, &job, call->signature);
    else
        backward_update(&job);
    for (uint32_t t = 0; result == STATUS_OK && call->squares && t < table_count; t++)
        *call->squares += job.squares[t];
    for (size_t s = 0; result == STATUS_OK && !call->squares && s < call->count; s++)
        write_weight_grads(base->parts.kernels, call->sources[s].batch, call->sources[s].gradient,
                           call->scale);
    workspace_return(&self->spare, job.work);
    free(job.tables);
    free(job.squares);
    return result;
}

static status weight_grads(engine *base, const backward_source *source)
{
    write_weight_grads(base->parts.kernels, source->batch, source->gradient, 1);
    return STATUS_OK;
}

static void release(engine *base, open_batch *batch)
{
    batch_return(&((cpu_engine *)base)->spare, batch);
}

static size_t buffer_bytes(engine *base, bool freeing)
{
    cpu_engine *self = (cpu_engine *)base;
    return batch_pool_bytes(&self->spare, freeing) +
           prefetched_ids_bytes(&self->prefetched, freeing) +
           route_buffer_bytes(&self->routes.buffer, freeing && !base->routing);
}

static void destroy(engine *base)
{
    cpu_engine *self = (cpu_engine *)base;
    batch_pool_destroy(&self->spare);
    prefetched_ids_bytes(&self->prefetched, true);
    route_buffer_free(&self->routes.buffer);
}

status cpu_engine_open(const row_parts *parts, engine **opened)
{
    static const engine_calls calls = {forward, prefetch,     backward, weight_grads,
                                       release, buffer_bytes, destroy,  .write_back = NULL};
    TRY(engine_create(&calls, parts, sizeof(cpu_engine), opened));
    cpu_engine *self = (cpu_engine *)*opened;
    batch_pool_init(&self->spare, pool_threads(parts->pool));
    return routes_init(&self->routes, parts);
}
