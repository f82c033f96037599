/* The host's side of the backward pass. On one rank it does not wait for the GPU at all, as long as
 * the batches' rows are still in the cache. */
#include "tbe/cuda/engine.cuh"

static status view_gradient(gpu_engine *engine, const device_gradient *gradient)
{
    const ebb_gradient *arrays = &gradient->arrays;
    TRY(check_reachable(engine, arrays->weight_grads, "weight_grads"));
    return view_features(engine, gradient->batch, arrays->pooled, arrays->rows);
}

/* Checks a gradient, and lists its terms from `first` on. */
static status read_gradient(gpu_engine *engine, const device_gradient *gradient, float scale,
                            uint64_t first)
{
    const gpu_batch *batch = gradient->batch;
    const ebb_gradient *arrays = &gradient->arrays;
    work_queue *queue = engine->queue;
    cudaStream_t made_on = static_cast<cudaStream_t>(arrays->stream);
    TRY(check_not_capturing(made_on));
    TRY(stream_follow(queue->stream, made_on, queue->marker));
    TRY(view_gradient(engine, gradient));
    gradient_checks checks = {engine->not_finite.data(), arrays->pooled, arrays->pooled_len};
    return make_terms(&engine->kernels, batch->views.data(), batch->places.data(), batch->id_count,
                      scale, checks, engine->terms.data() + first);
}

static status fill_weight_grads(gpu_engine *engine, const device_gradient *gradient, float scale,
                                const uint32_t *not_finite)
{
    const gpu_batch *batch = gradient->batch;
    if (!gradient->arrays.weight_grads) return STATUS_OK;
    return weight_gradients(&engine->kernels, batch->views.data(), batch->places.data(),
                            batch->id_count,
                            {batch->rows.received.items.data(), batch->groups.group_of}, scale,
                            gradient->arrays.weight_grads, not_finite);
}

status engine_weight_grads(gpu_engine *engine, const device_gradient *gradient)
{
    TRY(view_gradient(engine, gradient));
    return fill_weight_grads(engine, gradient, 1, nullptr);
}

/* Sums the batch's terms by distinct row, ready to go to the rows' owners. */
static status reduce_for_owners(gpu_engine *engine, gpu_batch *batch)
{
    exchange *both = &batch->gradients;
    TRY(pack_items(engine, &both->sent, ITEM_GRADIENT, batch->sent_starts.data()));
    TRY(pack_items(engine, &both->received, ITEM_GRADIENT, batch->received_starts.data()));
    TRY(list_items(engine, &both->sent));
    TRY(list_items(engine, &both->received));
    return reduce_gradients(&engine->kernels, &batch->groups, engine->terms.data(),
                            engine->chunks.data(), both->sent.items.data(),
                            engine->not_finite.data());
}

/* Lists the terms of this rank's rows, for all the batches end to end. */
static status list_terms(gpu_engine *engine, const device_update *update)
{
    work_queue *queue = engine->queue;
    uint64_t total = 0, most = 0;
    for (size_t i = 0; i < update->count; i++) {
        total += own_groups(engine, update->gradients[i].batch)->keys;
        most = MAX(MAX(most, total), update->gradients[i].batch->id_count);
    }
    TRY(grouper_reserve(&engine->calls.keys, queue, total));
    TRY(engine->terms.reserve(queue, most));
    TRY(reserve_chunks(&engine->kernels, (uint32_t)most, &engine->chunks));
    TRY(queue_fill(queue, engine->not_finite.data(), 0, sizeof(uint32_t)));

    for (size_t i = 0; engine->ranks > 1 && i < update->count; i++) {
        TRY(read_gradient(engine, &update->gradients[i], update->scale, 0));
        TRY(reduce_for_owners(engine, update->gradients[i].batch));
    }
    for (size_t i = 0, first = 0; i < update->count; i++) {
        const gpu_batch *batch = update->gradients[i].batch;
        uint32_t count = own_groups(engine, batch)->keys;
        TRY(engine->ranks > 1
                ? make_whole_terms(queue, batch->gradients.received.items.data(), count,
                                   update->rank_share, engine->terms.data() + first)
                : read_gradient(engine, &update->gradients[i], update->scale, first));
        first += count;
    }
    return STATUS_OK;
}

/* Groups the terms by row. One batch whose rows all get an update is grouped already. */
static status group_terms(gpu_engine *engine, const device_update *update, const grouping **groups)
{
    *groups = own_groups(engine, update->gradients[0].batch);
    if (update->count == 1 && update->gradients[0].batch->all_updatable) return STATUS_OK;
    uint32_t count = 0;
    for (size_t i = 0; i < update->count; i++) {
        const gpu_batch *batch = update->gradients[i].batch;
        const grouping *own = own_groups(engine, batch);
        TRY(restore_keys(engine->queue, own, batch->updatable.data(), &engine->calls.keys, count));
        count += own->keys;
    }
    /* Keys that get no update are in one more segment, which is then cut off. */
    TRY(group_keys(&engine->calls.keys, engine->queue, count, engine->kernels.table_count + 1,
                   &engine->merged));
    engine->merged.segment_count--;
    *groups = &engine->merged;
    return STATUS_OK;
}

static status find_rows(gpu_engine *engine, const device_update *update, bool *probed)
{
    row_cache *cache = &engine->cache;
    call_state *call = &engine->call;
    gpu_batch *first = update->gradients[0].batch;
    if (call->to_update != &engine->merged && cache_has_all_dirty(cache, &first->found)) {
        call->rows_to_update = &first->found;
        call->only_updates = true;
        first->updated_after = engine->changes;
        engine->locked_from = MIN(engine->locked_from, first->found.stamp);
        return STATUS_OK;
    }
    for (size_t i = 0; i < update->count; i++)
        *probed |= !cache_has_all(cache, &update->gradients[i].batch->found);
    found_rows *found = call->rows_to_update = &engine->merged_rows;
    group_view groups = call->to_update->view();
    return *probed ? cache_probe(cache, engine->queue, groups, FOR_UPDATE, nullptr, found)
                   : cache_resolve_hits(cache, engine->queue, groups, found);
}

static status await_verdict(gpu_engine *engine)
{
    uint32_t *not_finite = &engine->verdict.data()->not_finite;
    TRY(queue_read(engine->queue, not_finite, engine->not_finite.data(), sizeof *not_finite));
    TRY(queue_wait(engine->queue));
    return *not_finite ? FAIL(STATUS_NOT_FINITE, "a gradient is not finite") : STATUS_OK;
}

static size_t partial_sum_count(const grouping *groups)
{
    return divide_up(groups->keys, GROUPS_PER_PARTIAL_SUM);
}

/* With list_misses, does all that can fail for lack of memory or disk, and changes no row. */
status engine_take_gradients(gpu_engine *engine, const device_update *update, bool *probed)
{
    const grouping **groups = &engine->call.to_update;
    *probed = false;
    TRY(list_terms(engine, update));
    TRY(group_terms(engine, update, groups));
    if (update->squares) {
        TRY(engine->squares.reserve(engine->queue, (*groups)->keys));
        TRY(engine->partial_sums.reserve(partial_sum_count(*groups)));
    } else {
        TRY(engine->rules.assign(engine->queue, update->rules, engine->kernels.table_count));
        TRY(find_rows(engine, update, probed));
    }
    /* Ranks have to agree on an update, so they cannot leave its verdict to a later call. */
    return engine->ranks > 1 ? await_verdict(engine) : STATUS_OK;
}

static status measure(gpu_engine *engine, const device_update *update, const grouping *groups)
{
    TRY(square_gradients(&engine->kernels, groups, engine->terms.data(), engine->chunks.data(),
                         engine->squares.data(), engine->partial_sums.data(),
                         engine->not_finite.data()));
    TRY(await_verdict(engine));
    for (size_t i = 0; i < partial_sum_count(groups); i++)
        *update->squares += engine->partial_sums.data()[i];
    return STATUS_OK;
}

static status apply(gpu_engine *engine, const device_update *update, const grouping *groups)
{
    uint32_t *not_finite = engine->not_finite.data();
    TRY(update_rows(&engine->kernels, groups, engine->terms.data(), engine->chunks.data(),
                    engine->call.rows_to_update->rows.data(), engine->rules.data(), not_finite,
                    engine->verdict.data()));
    for (size_t i = 0; i < update->count; i++)
        TRY(fill_weight_grads(engine, &update->gradients[i], update->scale, not_finite));
    /* From here on, each gradient's own stream may reuse the gradient's memory. */
    for (size_t i = 0; i < update->count; i++)
        TRY(stream_follow(static_cast<cudaStream_t>(update->gradients[i].arrays.stream),
                          engine->queue->stream, engine->queue->marker));
    return STATUS_OK;
}

status engine_update(gpu_engine *engine, const device_update *update, returned_rows *uncached)
{
    const call_state *call = &engine->call;
    *uncached = {};
    for (size_t i = 0; engine->ranks > 1 && i < update->count; i++)
        TRY(run_exchange(engine, &update->gradients[i].batch->gradients));
    if (update->squares) return measure(engine, update, call->to_update);
    TRY(apply(engine, update, call->to_update));
    if (call->only_updates) return STATUS_OK;
    return cache_return_uncached(&engine->cache, engine->queue, uncached);
}
