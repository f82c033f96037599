/* The host's side of the backward pass. On one rank it does not wait for the GPU at all, as long as
 * the batches' rows are still in the cache. */
#include "tbe/cuda/engine.cuh"

static status view_gradient(gpu_engine *engine, const device_gradient *gradient)
{
    const ebb_gradient *arrays = &gradient->arrays;
    TRY(check_reachable(engine, arrays->weight_grads, "weight_grads"));
    return view_features(engine, gradient->batch, arrays->pooled, arrays->rows);
}

static status check_gradient(gpu_engine *engine, const device_gradient *gradient)
{
    const gpu_batch *batch = gradient->batch;
    const int64_t *starts = batch->feature_starts.data();
    for (uint32_t i = 0; i < batch->feature_count; i++) {
        const feature_view *view = &engine->views.data()[i];
        if (view->pool != POOLING_NONE) continue;
        TRY(check_finite(&engine->queue, view->values, (starts[i + 1] - starts[i]) * view->dim,
                         engine->faults.data()));
    }
    return check_finite(&engine->queue, gradient->arrays.pooled, gradient->arrays.pooled_len,
                        engine->faults.data());
}

static status fill_weight_grads(gpu_engine *engine, const device_gradient *gradient, float scale,
                                const device_faults *faults)
{
    const gpu_batch *batch = gradient->batch;
    if (!gradient->arrays.weight_grads) return STATUS_OK;
    return weight_gradients(&engine->kernels, batch->views.data(), batch->places.data(),
                            batch->id_count,
                            {batch->rows.received.items.data(), batch->groups.group_of}, scale,
                            gradient->arrays.weight_grads, faults);
}

status engine_weight_grads(gpu_engine *engine, const device_gradient *gradient)
{
    return as_call(engine, static_cast<cudaStream_t>(gradient->arrays.stream), [&] {
        TRY(view_gradient(engine, gradient));
        return fill_weight_grads(engine, gradient, 1, nullptr);
    });
}

/* Sums the batch's gradients by distinct row, ready to go to the rows' owners. */
static status reduce_for_owners(gpu_engine *engine, gpu_batch *batch, float scale)
{
    exchange *both = &batch->gradients;
    TRY(pack_items(engine, &both->sent, ITEM_GRADIENT, batch->sent_starts.data()));
    TRY(pack_items(engine, &both->received, ITEM_GRADIENT, batch->received_starts.data()));
    TRY(engine->terms.reserve(&engine->queue, batch->id_count));
    TRY(reserve_chunks(&engine->kernels, batch->id_count, &engine->chunks));
    TRY(make_terms(&engine->queue, batch->views.data(), batch->places.data(), batch->id_count,
                   scale, engine->terms.data()));
    return reduce_gradients(&engine->kernels, &batch->groups, engine->terms.data(),
                            engine->chunks.data(), both->sent.items.data());
}

/* Lists the terms of all the batches end to end, and groups them by this rank's rows. */
static status gather_terms(gpu_engine *engine, const device_update *update, const grouping **groups)
{
    work_queue *queue = &engine->queue;
    uint64_t total = 0;
    for (size_t i = 0; i < update->count; i++)
        total += own_groups(engine, update->gradients[i].batch)->keys;
    TRY(grouper_reserve(&engine->keys, queue, total));
    TRY(engine->terms.reserve(queue, total));
    TRY(reserve_chunks(&engine->kernels, (uint32_t)total, &engine->chunks));

    bool regroups = update->count > 1 || !update->gradients[0].batch->all_updatable;
    uint32_t first = 0;
    for (size_t i = 0; i < update->count; i++) {
        const gpu_batch *batch = update->gradients[i].batch;
        const grouping *own = *groups = own_groups(engine, batch);
        gradient_term *terms = engine->terms.data() + first;
        TRY(engine->ranks > 1 ? make_whole_terms(queue, batch->gradients.received.items.data(),
                                                 own->keys, update->rank_share, terms)
                              : make_terms(queue, batch->views.data(), batch->places.data(),
                                           own->keys, update->scale, terms));
        if (regroups) TRY(restore_keys(queue, own, batch->updatable.data(), &engine->keys, first));
        first += own->keys;
    }
    if (!regroups) return STATUS_OK;
    /* Keys that get no update are in one more segment, which is then cut off. */
    TRY(group_keys(&engine->keys, queue, first, engine->kernels.table_count + 1, &engine->merged));
    engine->merged.segment_count--;
    *groups = &engine->merged;
    return STATUS_OK;
}

static status find_rows(gpu_engine *engine, const device_update *update, const grouping *groups)
{
    row_cache *cache = &engine->cache;
    bool all_cached = true;
    for (size_t i = 0; i < update->count; i++) {
        const gpu_batch *batch = update->gradients[i].batch;
        all_cached &= batch->all_cached && batch->stamp > cache->last_loss;
    }
    if (all_cached) return cache_resolve_hits(cache, &engine->queue, groups);
    TRY(cache_probe(cache, &engine->queue, groups, FOR_UPDATE, nullptr));
    TRY(queue_wait(&engine->queue));
    TRY(cache_locate(cache, &engine->queue));
    return cache_commit(cache, &engine->queue, moment{});
}

/* Ranks have to agree on an update, so they cannot leave its verdict to a later call. */
static status await_verdict(gpu_engine *engine)
{
    TRY(engine->host_faults.read(&engine->queue, engine->faults.data(), 1));
    TRY(queue_wait(&engine->queue));
    if (!engine->host_faults.data()->found) return STATUS_OK;
    return FAIL(STATUS_NOT_FINITE, "a gradient is not finite");
}

/* Does all of an update that can fail for lack of memory or disk, and changes no row. */
static status prepare(gpu_engine *engine, const device_update *update, const grouping **groups)
{
    work_queue *queue = &engine->queue;
    TRY(forget_call_faults(queue, engine->faults.data()));
    for (size_t i = 0; i < update->count; i++) {
        const device_gradient *gradient = &update->gradients[i];
        TRY(stream_follow(queue->stream, static_cast<cudaStream_t>(gradient->arrays.stream),
                          queue->marker));
        TRY(view_gradient(engine, gradient));
        TRY(check_gradient(engine, gradient));
        if (engine->ranks > 1) TRY(reduce_for_owners(engine, gradient->batch, update->scale));
    }
    TRY(engine->rules.assign(queue, update->rules, engine->kernels.table_count));
    TRY(gather_terms(engine, update, groups));
    TRY(find_rows(engine, update, *groups));
    return engine->ranks > 1 ? await_verdict(engine) : STATUS_OK;
}

static status apply(gpu_engine *engine, const device_update *update, const grouping *groups)
{
    for (size_t i = 0; i < update->count; i++) {
        if (engine->ranks > 1) TRY(run_exchange(engine, &update->gradients[i].batch->gradients));
        TRY(fill_weight_grads(engine, &update->gradients[i], update->scale, engine->faults.data()));
    }
    TRY(update_rows(&engine->kernels, groups, engine->terms.data(), engine->chunks.data(),
                    engine->cache.rows.data(), engine->rules.data(), engine->faults.data()));
    /* From here on, each gradient's own stream may reuse the gradient's memory. */
    for (size_t i = 0; i < update->count; i++)
        TRY(stream_follow(static_cast<cudaStream_t>(update->gradients[i].arrays.stream),
                          engine->queue.stream, engine->queue.marker));
    return cache_return_uncached(&engine->cache, &engine->queue);
}

status engine_backward(gpu_engine *engine, const device_update *update)
{
    return as_call(engine, static_cast<cudaStream_t>(update->gradients[0].arrays.stream), [&] {
        const grouping *groups = nullptr;
        status prepared = prepare(engine, update, &groups);
        TRY(engine->ranks > 1 ? agree(engine, prepared) : prepared);
        return apply(engine, update, groups);
    });
}
