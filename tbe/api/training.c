/* Training and serving. */
#include "tbe/api/call.h"

#include <inttypes.h>
#include <stdlib.h>

static status import_call(ebb_input *in, const ebb_input *input, ebb_output *out,
                          const ebb_output *output)
{
    TRY(IMPORT(in, input, "input"));
    return IMPORT(out, output, "output");
}

ebb_status ebb_forward(ebb_store *store, const ebb_input *input, const ebb_output *output,
                       ebb_batch *batch)
{
    API_TRY(api_enter(store, "forward", ACCESS_WRITER));
    collective_enter(&store->group, CALL_FORWARD);
    ebb_input in = {0};
    ebb_output out;
    status result = import_call(&in, input, &out, output);
    if (result == STATUS_OK) result = require(batch, "batch");
    headroom_begin_batch(&store->room);
    result = engine_forward(store->engine, result, &in, &out, batch);
    if (result == STATUS_OK) {
        store->monitor.ids += in.num_ids;
        store->trainer->changed = true;
        housekeeper_call(&store->keeper);
    }
    return api_leave(store, result);
}

/* Moves the rows that a reader's lookups have fetched into its cache. */
static void fill_cache(ebb_store *store)
{
    double queued = shard_fill_queue_share(store->parts.shard);
    if (queued == 0) return;
    /* Other lookups are only made to wait for a queue that is filling up. */
    if (queued < 0.25) {
        if (pthread_rwlock_trywrlock(&store->lock) != 0) return;
        pthread_rwlock_unlock(&store->lock);
    }
    if (pthread_mutex_trylock(&store->reader->refreshing) != 0) return;
    if (api_enter(store, "lookup", ACCESS_EXCLUSIVE) == STATUS_OK) {
        shard_fill(store->parts.shard);
        api_leave(store, headroom_fit_cache(&store->room));
    }
    pthread_mutex_unlock(&store->reader->refreshing);
}

ebb_status ebb_lookup(ebb_store *store, const ebb_input *input, const ebb_output *output)
{
    if (!store) return (ebb_status)api_check(store, "lookup");
    bool routed = store->group.routed;
    API_TRY(api_enter(store, "lookup", routed ? ACCESS_EXCLUSIVE : ACCESS_SHARED));
    if (routed) collective_enter(&store->group, CALL_LOOKUP);
    ebb_input in;
    ebb_output out;
    status result = import_call(&in, input, &out, output);
    ebb_status outcome = api_leave(store, engine_forward(store->engine, result, &in, &out, NULL));
    if (outcome == EBB_OK && store->reader) fill_cache(store);
    return outcome;
}

ebb_status ebb_prefetch(ebb_store *store, const ebb_input *input)
{
    ebb_input in;
    API_TRY(IMPORT(&in, input, "input"));
    API_TRY(api_enter(store, "prefetch", ACCESS_EXCLUSIVE));
    status result = store->engine->calls->prefetch(store->engine, &in);
    if (store->engine->open_count) housekeeper_call(&store->keeper);
    return api_leave(store, result);
}

static status import_gradients(ebb_gradient **copies, const ebb_gradient *gradients, size_t count,
                               float grad_scale)
{
    if (!isfinite(grad_scale))
        return FAIL(STATUS_NOT_FINITE, "grad_scale is not finite: %g", (double)grad_scale);
    if (count) TRY(require(gradients, "gradients"));
    TRY(ALLOC(*copies, count));
    for (size_t i = 0; i < count; i++) {
        TRY(IMPORT(&(*copies)[i], &gradients[i], "gradient"));
        for (size_t earlier = 0; earlier < i; earlier++)
            if ((*copies)[earlier].batch == (*copies)[i].batch)
                return FAIL(STATUS_INVALID_ARGUMENT, "backward names batch %" PRIu64 " twice",
                            (*copies)[i].batch);
    }
    return STATUS_OK;
}

ebb_status ebb_backward(ebb_store *store, const ebb_gradient *gradients, size_t count,
                        float grad_scale)
{
    API_TRY(api_enter(store, "backward", ACCESS_WRITER));
    collective_enter(&store->group, CALL_BACKWARD);
    ebb_gradient *copies = NULL;
    status result = import_gradients(&copies, gradients, count, grad_scale);
    result = engine_backward(store->engine, result, copies, count, grad_scale, NULL);
    if (result == STATUS_OK && count) {
        store->progress.updates++;
        store->trainer->changed = true;
    }
    free(copies);
    return api_leave(store, result);
}

static status norm_over_ranks(collective *group, status own, double squares, double *norm)
{
    uint64_t bits;
    memcpy(&bits, &squares, sizeof bits);
    TRY(collective_agree(group, own, 0, bits));
    double total = 0;
    for (uint32_t r = 0; r < group->comm->ranks; r++) {
        bits = collective_value(group, r);
        memcpy(&squares, &bits, sizeof bits);
        total += squares;
    }
    if (norm) *norm = sqrt(total);
    return STATUS_OK;
}

ebb_status ebb_grad_norm(ebb_store *store, const ebb_gradient *gradients, size_t count,
                         double *norm)
{
    API_TRY(api_enter(store, "grad_norm", ACCESS_WRITER));
    collective_enter(&store->group, CALL_GRAD_NORM);
    ebb_gradient *copies = NULL;
    double squares = 0;
    status result = require(norm, "norm");
    if (result == STATUS_OK) result = import_gradients(&copies, gradients, count, 1);
    result = engine_backward(store->engine, result, copies, count, 1, &squares);
    free(copies);
    /* Routed ranks have already shared any failure. */
    if (result == STATUS_OK || !store->group.routed)
        result = norm_over_ranks(&store->group, result, squares, norm);
    return api_leave(store, result);
}

ebb_status ebb_weight_grads(ebb_store *store, const ebb_gradient *gradient)
{
    ebb_gradient copy;
    API_TRY(IMPORT(&copy, gradient, "gradient"));
    API_TRY(api_enter(store, "weight_grads", ACCESS_WRITER));
    return api_leave(store, engine_weight_grads(store->engine, &copy));
}

ebb_status ebb_release(ebb_store *store, ebb_batch batch)
{
    API_TRY(api_enter(store, "release", ACCESS_WRITER));
    return api_leave(store, engine_release(store->engine, batch));
}

static status set_lr(ebb_store *store, double lr, const char *table)
{
    if (!(lr >= 0) || !isfinite((float)lr))
        return FAIL(STATUS_INVALID_ARGUMENT, "lr must be finite and not negative, not %g", lr);
    uint32_t first = 0;
    if (table) TRY(catalog_find_table(&store->catalog, table, &first));
    for (uint32_t t = first; t < (table ? first + 1 : store->catalog.config.table_count); t++) {
        store->trainer->changed |= store->progress.learning_rates[t] != lr;
        store->progress.learning_rates[t] = lr;
    }
    return STATUS_OK;
}

ebb_status ebb_set_lr(ebb_store *store, double lr, const char *table)
{
    API_TRY(api_enter(store, "set_lr", ACCESS_WRITER));
    return api_leave(store, set_lr(store, lr, table));
}

static status set_steps(ebb_store *store, uint64_t steps, const char *table)
{
    if (steps > MAX_TABLE_STEPS)
        return FAIL(STATUS_INVALID_ARGUMENT, "steps must be at most %u, not %" PRIu64,
                    MAX_TABLE_STEPS, steps);
    uint32_t first = 0;
    if (table) TRY(catalog_find_table(&store->catalog, table, &first));
    for (uint32_t t = first; t < (table ? first + 1 : store->catalog.config.table_count); t++) {
        store->trainer->changed |= progress_table_steps(&store->progress, t) != steps;
        progress_set_table_steps(&store->progress, t, steps);
    }
    return STATUS_OK;
}

ebb_status ebb_set_steps(ebb_store *store, uint64_t steps, const char *table)
{
    API_TRY(api_enter(store, "set_steps", ACCESS_WRITER));
    return api_leave(store, set_steps(store, steps, table));
}

ebb_status ebb_all_reduce(ebb_store *store, int64_t *values, size_t count)
{
    API_TRY(api_enter(store, "all_reduce", ACCESS_EXCLUSIVE));
    collective_enter(&store->group, CALL_ALL_REDUCE);
    status checked = count ? require(values, "values") : STATUS_OK;
    return api_leave(store, collective_sum(&store->group, checked, values, count));
}
