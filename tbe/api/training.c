/* The calls of a training or serving loop. */
#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"
#include "tbe/api/call.h"

#include <inttypes.h>
#include <stdlib.h>

static const double DISK_WATCH_SECONDS = 2;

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
    result = store->bags->forward(store->bags, result, &in, &out, store->last_batch + 1);
    if (result == STATUS_OK && batch) {
        *batch = ++store->last_batch;
        store->monitor.ids += in.num_ids;
        store->changed = true;
    }
    return api_leave(store, result);
}

ebb_status ebb_lookup(ebb_store *store, const ebb_input *input, const ebb_output *output)
{
    API_TRY(api_enter(store, "lookup", store && store->routed ? ACCESS_EXCLUSIVE : ACCESS_SHARED));
    if (store->routed) collective_enter(&store->group, CALL_LOOKUP);
    ebb_input in;
    ebb_output out;
    status result =
        store->bags->lookup(store->bags, import_call(&in, input, &out, output), &in, &out);
    api_leave(store, result);
    if (result == STATUS_OK && store->readonly) serving_absorb(store);
    return (ebb_status)result;
}

ebb_status ebb_prefetch(ebb_store *store, const ebb_input *input)
{
    ebb_input in;
    API_TRY(IMPORT(&in, input, "input"));
    API_TRY(api_enter(store, "prefetch", ACCESS_EXCLUSIVE));
    return api_leave(store, store->bags->prefetch(store->bags, &in));
}

static status import_gradients(ebb_gradient **copies, const ebb_gradient *gradients, size_t count,
                               float grad_scale)
{
    if (!isfinite(grad_scale))
        return FAIL(STATUS_NOT_FINITE, "grad_scale is not finite: %g", (double)grad_scale);
    if (count) TRY(require(gradients, "gradients"));
    TRY(ALLOC(*copies, count));
    for (size_t i = 0; i < count; i++) {
        TRY(IMPORT(&(*copies)[i], (const char *)gradients + i * gradients->size, "gradient"));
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
    result = store->bags->backward(store->bags, result, copies, count, grad_scale);
    if (result == STATUS_OK && count) {
        store->updates++;
        store->changed = true;
    }
    free(copies);
    return api_leave(store, result);
}

ebb_status ebb_weight_grads(ebb_store *store, const ebb_gradient *gradient)
{
    ebb_gradient copy;
    API_TRY(IMPORT(&copy, gradient, "gradient"));
    API_TRY(api_enter(store, "weight_grads", ACCESS_WRITER));
    return api_leave(store, store->bags->weight_grads(store->bags, &copy));
}

ebb_status ebb_release(ebb_store *store, ebb_batch batch)
{
    API_TRY(api_enter(store, "release", ACCESS_WRITER));
    return api_leave(store, store->bags->release(store->bags, batch));
}

static status set_lr(ebb_store *store, double lr, const char *table)
{
    if (!(lr >= 0) || !isfinite((float)lr))
        return FAIL(STATUS_INVALID_ARGUMENT, "lr must be finite and not negative, not %g", lr);
    uint32_t first = 0;
    if (table) TRY(store_find_table(store, table, &first));
    for (uint32_t t = first; t < (table ? first + 1 : store->config.table_count); t++) {
        store->changed |= store->learning_rates[t] != lr;
        store->learning_rates[t] = lr;
    }
    return STATUS_OK;
}

ebb_status ebb_set_lr(ebb_store *store, double lr, const char *table)
{
    API_TRY(api_enter(store, "set_lr", ACCESS_WRITER));
    return api_leave(store, set_lr(store, lr, table));
}

static status advance_clock(ebb_store *store, double now)
{
    double origin = store->clock_started ? store->clock_origin : now;
    if (!isfinite(now) || now - origin >= UINT32_MAX)
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "now is %g, but must be in seconds, and within 136 years of the first step's",
                    now);
    if (store->shard.now.step == UINT32_MAX - 1)
        return FAIL(STATUS_BAD_STATE, "a store takes at most %u steps", UINT32_MAX - 2);
    /* Rows loaded before the first step say nothing about how fast the store will grow. */
    if (!store->monitor.steps_seen && !store->last_batch) monitor_restart(&store->monitor);
    store->clock_started = true;
    store->clock_origin = origin;
    if (now - origin > store->shard.now.second) store->shard.now.second = (uint32_t)(now - origin);
    store->shard.now.step++;
    store->changed = true;
    return STATUS_OK;
}

static void watch_disk_time(ebb_store *store)
{
    double now = monotonic_seconds();
    double elapsed = now - store->disk_watch_time;
    if (elapsed < DISK_WATCH_SECONDS) return;
    double waited = tier_measure(store->shard.cold).wait_seconds - store->disk_watch_waited;
    if (waited > elapsed / 2 && log_is_due(&store->disk_bound_spells))
        log_line(
            LOG_WARNING,
            "rank %u, step %u: disk reads dominate the step time, with %.1f s of waiting in the "
            "last %.1f s. Give the store more memory, or prefetch the next batch",
            store->comm.rank, store->shard.now.step - 1, waited, elapsed);
    store->disk_watch_time = now;
    store->disk_watch_waited += waited;
}

ebb_status ebb_step(ebb_store *store, const double *now, bool *round_started)
{
    bool started = false;
    API_TRY(api_enter(store, "step", ACCESS_WRITER));
    status result = advance_clock(store, now ? *now : seconds_on(CLOCK_REALTIME));
    if (result == STATUS_OK) {
        watch_disk_time(store);
        result = evictor_step(&store->eviction, &started);
    }
    if (round_started) *round_started = started;
    return api_leave(store, result);
}

static status evict(ebb_store *store)
{
    collective *group = &store->group;
    collective_enter(group, CALL_EVICT);
    TRY(collective_agree(group, STATUS_OK, 0, 0));
    store->changed = true;
    TRY(collective_agree(group, evictor_finish(&store->eviction), 0, 0));
    return collective_agree(group, evictor_evict(&store->eviction), 0, 0);
}

ebb_status ebb_evict(ebb_store *store)
{
    API_TRY(api_enter(store, "evict", ACCESS_WRITER));
    return api_leave(store, evict(store));
}

ebb_status ebb_all_reduce(ebb_store *store, int64_t *values, size_t count)
{
    API_TRY(api_enter(store, "all_reduce", ACCESS_EXCLUSIVE));
    collective_enter(&store->group, CALL_ALL_REDUCE);
    status checked = count ? require(values, "values") : STATUS_OK;
    return api_leave(store, collective_sum(&store->group, checked, values, count));
}
