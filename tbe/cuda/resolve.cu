/* Forward and lookup. On one rank, a batch that hits the cache waits once: for the report on its
 * input, together with the number of misses. One that resumes a prefetch does not wait at all. */
#include "tbe/cuda/engine.cuh"

/* Starts on the batch's groups, whose results the next wait brings. */
static status use_groups(gpu_engine *engine, gpu_batch *batch)
{
    const device_input *input = engine->call.input;
    TRY(count_batch(engine, batch,
                    input->purpose == FOR_TRAINING ? input->arrays->scores : nullptr));
    if (engine->ranks > 1)
        return engine->key_starts.read(engine->queue, batch->groups.segment_starts,
                                       segment_count(engine) + 1);
    return cache_probe(&engine->cache, engine->queue, batch->groups.view(), input->purpose,
                       uses_of(batch), &batch->found);
}

static status take_new_batch(gpu_engine *engine)
{
    call_state *call = &engine->call;
    call->batch = nullptr;
    call->is_prefetched = false;
    TRY(take_spare(engine, &call->batch));
    TRY(describe_batch(engine, call->input, call->batch));
    TRY(place_batch(engine, call->input, call->batch, false));
    TRY(group_batch(engine, call->batch));
    return use_groups(engine, call->batch);
}

status engine_take_input(gpu_engine *engine, const device_input *input, bool *waits)
{
    call_state *call = &engine->call;
    gpu_batch *batch = find_prefetched(engine, input);
    call->input = input;
    call->is_resumed = batch && can_resume(engine, input, batch);
    *waits = !call->is_resumed;
    if (!batch) return take_new_batch(engine);
    call->batch = batch;
    call->is_prefetched = true;
    CUDA_TRY(cudaStreamWaitEvent(engine->queue->stream, batch->grouped, 0));
    TRY(describe_batch(engine, input, batch));
    if (call->is_resumed) return STATUS_OK;
    /* Its placements become this input's. If the ids are others, its groups are still of use. */
    batch->announced.offsets = nullptr;
    TRY(place_batch(engine, input, batch, true));
    return use_groups(engine, batch);
}

static status copy_faulty_arrays(gpu_engine *engine, const ebb_input *arrays, input_facts *facts)
{
    work_queue *queue = engine->queue;
    size_t offset_bytes = arrays->num_offsets * sizeof(int64_t);
    size_t value_bytes = arrays->num_ids * sizeof(float);
    TRY(engine->listed.reserve(offset_bytes + 2 * value_bytes));
    int64_t *offsets = reinterpret_cast<int64_t *>(engine->listed.data());
    float *weights = reinterpret_cast<float *>(offsets + arrays->num_offsets);
    float *scores = weights + arrays->num_ids;
    TRY(queue_read(queue, offsets, arrays->offsets, offset_bytes));
    if (arrays->weights) TRY(queue_read(queue, weights, arrays->weights, value_bytes));
    if (arrays->scores) TRY(queue_read(queue, scores, arrays->scores, value_bytes));
    facts->offsets = offsets;
    facts->weights = arrays->weights ? weights : nullptr;
    facts->scores = arrays->scores ? scores : nullptr;
    return queue_wait(queue);
}

static status report_skipped_update(device_verdict *verdict)
{
    if (!*(volatile uint32_t *)&verdict->skipped_update) return STATUS_OK;
    verdict->skipped_update = 0;
    return FAIL(STATUS_NOT_FINITE,
                "an earlier backward had a gradient that is not finite, and its update was "
                "skipped. This call changed nothing, and can be repeated");
}

status engine_read_input(gpu_engine *engine, input_facts *facts)
{
    call_state *call = &engine->call;
    engine->host_work.reset();
    if (!call->is_resumed) TRY(queue_wait(engine->queue));
    TRY(report_skipped_update(engine->verdict.data()));
    if (call->batch->report.data()->other_keys == call->batch->placed) {
        TRY(take_new_batch(engine));
        TRY(queue_wait(engine->queue));
    }
    gpu_batch *batch = call->batch;
    if (call->is_prefetched) take_prefetched(engine, call->input, batch);
    call->is_prefetched = false;
    *facts = {batch->feature_starts.data(), engine->key_starts.data(), nullptr, nullptr, nullptr};
    if (batch->report.data()->faulty == batch->placed)
        return copy_faulty_arrays(engine, call->input->arrays, facts);
    if (call->is_resumed) cache_resume(&engine->cache, call->input->purpose);
    return engine->ranks > 1 ? pack_keys(engine, batch) : STATUS_OK;
}

static bool keeps_own_rows(const gpu_engine *engine, const device_input *input)
{
    return engine->ranks == 1 && input->purpose == FOR_TRAINING && input->arrays->weights;
}

/* No later step of the call can fail for lack of GPU memory. */
status engine_list_misses(gpu_engine *engine, miss_list *misses)
{
    const call_state *call = &engine->call;
    row_cache *cache = &engine->cache;
    bool works_ahead = engine->current == &engine->ahead;
    engine->host_work.reset();
    TRY(cache_list_misses(cache, engine->queue, works_ahead ? engine->locked_from : NOTHING_LOCKED,
                          misses));
    /* That has waited for the last change, so the calls' ring need not. */
    uint64_t *done = &engine->calls.queue.written_done;
    if (works_ahead) *done = MAX(*done, engine->written_by_last_change);
    if (call->input) TRY(call->batch->updatable.reserve(engine->queue, cache->groups.keys));
    if (call->input && keeps_own_rows(engine, call->input))
        TRY(pack_items(engine, &call->batch->rows.received, ITEM_WEIGHTS, cache->table_starts()));
    if (cache->misses) engine->host_work.emplace("host: answer the misses", engine->queue->stream);
    return STATUS_OK;
}

static void add_up_hits(gpu_engine *engine)
{
    const row_cache *cache = &engine->cache;
    const uint32_t *starts = cache->table_starts();
    for (uint32_t table = 0; table < cache->table_count; table++)
        __atomic_fetch_add(engine->hit_counters.data()[table],
                           starts[table + 1] - starts[table] - cache->table_misses(table),
                           __ATOMIC_RELAXED);
}

/* An update that is still running may lose its sample here. */
static void take_sampled_changes(gpu_engine *engine)
{
    volatile float *changes = engine->sampled_changes.data();
    for (uint32_t table = 0; table < engine->cache.table_count; table++) {
        float change = changes[table];
        if (change == NO_CHANGE_SAMPLED) continue;
        update_norm_add(&engine->update_norms[table], change);
        changes[table] = NO_CHANGE_SAMPLED;
    }
}

static status write_output(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    id_rows rows = {batch->found.rows.data(), batch->groups.group_of};
    if (engine->ranks > 1) {
        TRY(copy_weights(engine, &batch->asked, batch->asked.group_of, rows.rows,
                         &batch->rows.sent));
        TRY(run_exchange(engine, &batch->rows));
        rows.rows = batch->rows.received.items.data();
    } else if (keeps_own_rows(engine, input)) {
        TRY(copy_weights(engine, &batch->groups, nullptr, rows.rows, &batch->rows.received));
    }
    return write_features(&engine->kernels, bags_of(input->arrays, batch), batch->unpooled,
                          batch->places.data(), rows);
}

status engine_commit(gpu_engine *engine, reply_totals answers, gpu_batch **opened)
{
    row_cache *cache = &engine->cache;
    const device_input *input = engine->call.input;
    gpu_batch *batch = engine->call.batch;
    engine->host_work.reset();
    if (!input) return cache_commit(cache, engine->queue, answers, nullptr, nullptr);
    TRY(cache_commit(cache, engine->queue, answers, input->arrays->no_touch ? nullptr : &input->now,
                     batch->updatable.data()));
    add_up_hits(engine);
    if (input->purpose != FOR_TRAINING) return write_output(engine, input, batch);
    take_sampled_changes(engine);
    batch->all_updatable = answers.absent == 0;
    TRY(initialize_rows(&engine->kernels, engine->recipes.data(), cache->new_rows.data(),
                        cache->misses));
    TRY(write_output(engine, input, batch));
    *opened = batch;
    engine->call.batch = nullptr;
    return STATUS_OK;
}
