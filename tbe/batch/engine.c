#include "tbe/batch/engine.h"

#include <inttypes.h>
#include <stdlib.h>

status engine_create(const engine_calls *calls, const row_parts *parts, size_t size,
                     engine **created)
{
    size_t norm_bytes = parts->catalog->config.table_count * sizeof(update_norm);
    TRY(alloc_zeroed(created, 1, size + norm_bytes));
    **created =
        (engine){calls, *parts,
                 .routes = {.group = parts->group, .shard = parts->shard, .room = parts->room},
                 .update_norms = (update_norm *)((char *)*created + size)};
    shard_attach_upper_cache(parts->shard, calls->write_back, *created);
    return STATUS_OK;
}

static void close_batch(engine *self, open_batch *batch)
{
    open_batch **link = &self->open;
    while (*link != batch) link = &(*link)->next;
    *link = batch->next;
    self->open_count--;
    self->calls->release(self, batch);
}

void engine_close(engine *self)
{
    if (!self) return;
    while (self->open) close_batch(self, self->open);
    self->calls->destroy(self);
    router_bytes(&self->routes, true);
    free(self);
}

size_t engine_bytes(void *self, bool freeing)
{
    engine *base = self;
    size_t bytes = base->calls->buffer_bytes(base, freeing) +
                   router_bytes(&base->routes, freeing && !base->routing);
    for (const open_batch *batch = base->open; batch; batch = batch->next)
        bytes += batch_bytes(batch);
    return bytes;
}

status engine_refuse(engine *self, status refusal)
{
    collective *group = self->parts.group;
    return group->routed ? collective_agree(group, refusal, 0, 0) : refusal;
}

/* An operation that was given up on may still use the buffers that a routed call would fill. */
static status check_connection(const engine *self)
{
    return self->parts.group->routed ? failure_raise(&self->parts.group->comm->broken) : STATUS_OK;
}

status engine_forward(engine *self, status checked, const ebb_input *input,
                      const ebb_output *output, ebb_batch *ticket)
{
    if (checked != STATUS_OK) return engine_refuse(self, checked);
    TRY(check_connection(self));
    open_batch *batch = NULL;
    bool routed = self->parts.group->routed;
    if (routed) self->routing = true;
    status result = self->calls->forward(self, input, output, ticket ? &batch : NULL);
    if (routed) self->routing = false;
    if (result != STATUS_OK || !ticket) return result;
    *ticket = batch->ticket = ++self->last_ticket;
    batch->next = self->open;
    self->open = batch;
    self->open_count++;
    return STATUS_OK;
}

static status find_open(const engine *self, ebb_batch ticket, open_batch **batch)
{
    for (*batch = self->open; *batch; *batch = (*batch)->next)
        if ((*batch)->ticket == ticket) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "batch %" PRIu64 " is not open: %s", ticket,
                ticket && ticket <= self->last_ticket ? "it has had its backward or its release"
                                                      : "forward has not returned it");
}

static status find_source(const engine *self, const ebb_gradient *gradient, backward_source *source)
{
    *source = (backward_source){.gradient = gradient};
    TRY(find_open(self, gradient->batch, &source->batch));
    const open_batch *batch = source->batch;
    if (gradient->weight_grads && !batch->weighted && batch->plan.id_count)
        return FAIL(STATUS_INVALID_ARGUMENT, "weight_grads is set, but the batch had no weights");
    return plan_check_arrays(&batch->plan, "gradient", gradient->pooled, gradient->pooled_len,
                             gradient->rows);
}

static status check_trainable(const engine *self, const call_plan *plan)
{
    for (uint32_t t = 0; t < plan->table_count; t++) {
        const table_settings *table = &self->parts.catalog->config.tables[plan->tables[t].index];
        if (table->optimizer.type == OPTIMIZER_NONE)
            return FAIL(
                STATUS_INVALID_ARGUMENT,
                "table \"%s\" has `optimizer: none`, so it cannot be trained. Read its "
                "features with lookup, or convert it to a dtype and an optimizer that train",
                table->name);
    }
    return STATUS_OK;
}

status engine_backward(engine *self, status checked, const ebb_gradient *gradients, size_t count,
                       float grad_scale, double *squares)
{
    TRY(check_connection(self));
    const collective *group = self->parts.group;
    bool mean = group->routed && self->parts.catalog->config.mean_gradients;
    backward_call call = {NULL, count,  grad_scale, mean ? 1.0F / (float)group->comm->ranks : 1,
                          0,    squares};
    if (checked == STATUS_OK) checked = ALLOC(call.sources, count);
    for (size_t s = 0; s < count && checked == STATUS_OK; s++) {
        checked = find_source(self, &gradients[s], &call.sources[s]);
        if (checked == STATUS_OK) checked = check_trainable(self, &call.sources[s].batch->plan);
        call.signature = hash_combine(call.signature, gradients[s].batch);
    }
    bool runs = checked == STATUS_OK && count;
    status result = runs ? self->calls->backward(self, &call) : engine_refuse(self, checked);
    for (size_t s = 0; runs && !squares && result == STATUS_OK && s < count; s++)
        close_batch(self, call.sources[s].batch);
    free(call.sources);
    return result;
}

status engine_weight_grads(engine *self, const ebb_gradient *gradient)
{
    backward_source source;
    TRY(find_source(self, gradient, &source));
    if (source.batch->plan.id_count) TRY(require(gradient->weight_grads, "weight_grads"));
    return self->calls->weight_grads(self, &source);
}

status engine_release(engine *self, ebb_batch ticket)
{
    open_batch *batch;
    TRY(find_open(self, ticket, &batch));
    close_batch(self, batch);
    return STATUS_OK;
}
