/* Forward, lookup and prefetch. On one rank, a batch that hits the cache waits once: for the
 * verdict on its input, together with the number of misses. */
#include "tbe/cuda/engine.cuh"

static bool is_routed(const gpu_engine *engine, const device_input *input)
{
    return engine->ranks > 1 && input->purpose != FOR_PREFETCH;
}

static bag_view bags_of(const device_input *input, const gpu_batch *batch)
{
    return {batch->views.data(), batch->feature_count,   batch->samples,        batch->id_count,
            input->arrays->ids,  input->arrays->offsets, input->arrays->weights};
}

static status describe_batch(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    const ebb_input *arrays = input->arrays;
    TRY(check_reachable(engine, arrays->offsets, "offsets"));
    if (arrays->num_ids > 0) {
        TRY(check_reachable(engine, arrays->ids, "ids"));
        TRY(check_reachable(engine, arrays->weights, "weights"));
        TRY(check_reachable(engine, arrays->scores, "scores"));
    }
    TRY(grouper_reserve(&engine->keys, &engine->queue, arrays->num_ids));
    TRY(batch->features.reserve(input->feature_count));
    TRY(engine->feature_starts.reserve(input->feature_count + 1));
    memcpy(batch->features.data(), input->features, input->feature_count * sizeof(device_feature));
    batch->feature_count = input->feature_count;
    batch->unpooled = 0;
    for (uint32_t i = 0; i < input->feature_count; i++)
        batch->unpooled += input->features[i].pool == POOLING_NONE;
    batch->samples = input->samples;
    batch->id_count = (uint32_t)arrays->num_ids;
    if (!input->output) return view_features(engine, batch, nullptr, nullptr);
    return view_features(engine, batch, input->output->pooled, input->output->rows);
}

static input_checks checks_of(gpu_engine *engine, const device_input *input)
{
    bool trains = input->purpose == FOR_TRAINING;
    return {engine->verdict.data(), ++engine->calls, engine->feature_starts.data(),
            trains ? input->arrays->weights : nullptr, trains ? input->arrays->scores : nullptr};
}

static status explain_fault(gpu_engine *engine, const ebb_input *arrays)
{
    pinned_array<int64_t> offsets;
    pinned_array<float> weights, scores;
    TRY(offsets.read(&engine->queue, arrays->offsets, arrays->num_offsets));
    if (arrays->weights) TRY(weights.read(&engine->queue, arrays->weights, arrays->num_ids));
    if (arrays->scores) TRY(scores.read(&engine->queue, arrays->scores, arrays->num_ids));
    TRY(queue_wait(&engine->queue));
    return engine->host->explain_fault(engine->context, offsets.data(), weights.data(),
                                       scores.data());
}

static status read_verdict(gpu_engine *engine, const device_input *input)
{
    device_verdict *verdict = engine->verdict.data();
    if (verdict->skipped_update && input->purpose != FOR_PREFETCH) {
        verdict->skipped_update = 0;
        return FAIL(STATUS_NOT_FINITE,
                    "an earlier backward had a gradient that is not finite, and its update was "
                    "skipped. This call changed nothing, and can be repeated");
    }
    if (verdict->faulty_call == engine->calls) return explain_fault(engine, input->arrays);
    return engine->host->check_input(engine->context, engine->feature_starts.data());
}

/* Checks and groups this rank's ids, and probes for them unless they are routed. */
static status take_input(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    work_queue *queue = &engine->queue;
    uint32_t ranks = is_routed(engine, input) ? engine->ranks : 1;
    uint32_t segments = ranks * engine->kernels.table_count;
    TRY(describe_batch(engine, input, batch));
    uint32_t count = batch->samples > 0 ? batch->id_count : 0;
    TRY(batch->places.reserve(queue, count));
    input_checks checks = checks_of(engine, input);
    TRY(place_ids(&engine->kernels, bags_of(input, batch), checks, ranks, &engine->keys,
                  batch->places.data()));
    TRY(group_keys(&engine->keys, queue, count, segments, &batch->groups));
    row_use *uses = nullptr;
    if (checks.scores || ranks > 1) {
        TRY(engine->uses.reserve(queue, count));
        TRY(count_uses(queue, &batch->groups, checks.scores, uses = engine->uses.data()));
    }
    TRY(ranks > 1 ? engine->segment_starts.read(queue, batch->groups.segment_starts, segments + 1)
                  : cache_probe(&engine->cache, queue, &batch->groups, input->purpose, uses));
    TRY(queue_wait(queue));
    return read_verdict(engine, input);
}

static bool keeps_rows(const gpu_engine *engine, const device_input *input)
{
    return is_routed(engine, input) || (input->purpose == FOR_TRAINING && input->arrays->weights);
}

/* Locates the misses. No later step of the call can fail for lack of memory or disk. */
static status locate(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    if (is_routed(engine, input)) {
        TRY(cache_probe(&engine->cache, &engine->queue, &batch->asked, input->purpose,
                        engine->uses.data()));
        TRY(pack_items(engine, &batch->rows.sent, ITEM_WEIGHTS, batch->received_starts.data()));
        TRY(pack_items(engine, &batch->rows.received, ITEM_WEIGHTS, batch->sent_starts.data()));
        TRY(list_items(engine, &batch->rows.received));
        TRY(queue_wait(&engine->queue));
    } else if (keeps_rows(engine, input)) {
        TRY(pack_items(engine, &batch->rows.received, ITEM_WEIGHTS, engine->cache.table_starts()));
    }
    TRY(batch->updatable.reserve(&engine->queue, engine->cache.groups.keys));
    return cache_locate(&engine->cache, &engine->queue);
}

static void add_up_hits(gpu_engine *engine)
{
    const row_cache *cache = &engine->cache;
    const uint32_t *starts = cache->table_starts();
    for (uint32_t table = 0; table < cache->table_count; table++)
        __atomic_fetch_add(engine->hit_counters.data()[table],
                           starts[table + 1] - starts[table] - cache->table_misses()[table],
                           __ATOMIC_RELAXED);
}

/* The call has waited for the GPU, so the last update has ended. */
static void take_sampled_changes(gpu_engine *engine)
{
    float *changes = engine->sampled_changes.data();
    for (uint32_t table = 0; table < engine->cache.table_count; table++) {
        if (changes[table] != NO_CHANGE_SAMPLED)
            update_norm_add(&engine->update_norms[table], changes[table]);
        changes[table] = NO_CHANGE_SAMPLED;
    }
}

static status commit(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    row_cache *cache = &engine->cache;
    TRY(cache_commit(cache, &engine->queue, input->arrays->no_touch ? nullptr : &input->now,
                     batch->updatable.data()));
    if (input->purpose != FOR_PREFETCH) add_up_hits(engine);
    if (input->purpose != FOR_TRAINING) return STATUS_OK;
    take_sampled_changes(engine);
    batch->stamp = cache->clock;
    batch->all_cached = cache->replies.uncached == 0;
    batch->all_updatable = cache->replies.absent == 0;
    return initialize_rows(&engine->kernels, engine->recipes.data(), cache->new_rows.data(),
                           cache->misses);
}

static status write_output(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    id_rows rows = {engine->cache.rows.data(), batch->groups.group_of};
    if (is_routed(engine, input)) {
        TRY(copy_weights(engine, &batch->asked, batch->asked.group_of, &batch->rows.sent));
        TRY(run_exchange(engine, &batch->rows));
        rows.rows = batch->rows.received.items.data();
    } else if (keeps_rows(engine, input)) {
        TRY(copy_weights(engine, &batch->groups, nullptr, &batch->rows.received));
    }
    return write_features(&engine->kernels, bags_of(input, batch), batch->unpooled,
                          batch->places.data(), rows);
}

static status resolve(gpu_engine *engine, const device_input *input, gpu_batch *batch,
                      status so_far)
{
    if (so_far == STATUS_OK) so_far = take_input(engine, input, batch);
    if (is_routed(engine, input)) TRY(send_keys(engine, batch, so_far, &so_far));
    if (so_far == STATUS_OK) so_far = locate(engine, input, batch);
    TRY(is_routed(engine, input) ? agree(engine, so_far) : so_far);
    TRY(commit(engine, input, batch));
    return input->output ? write_output(engine, input, batch) : STATUS_OK;
}

status engine_resolve(gpu_engine *engine, const device_input *input, gpu_batch **opened)
{
    /* A prefetch runs beside whatever the caller enqueues next. */
    cudaStream_t caller = static_cast<cudaStream_t>(input->arrays->stream);
    cudaStream_t stream = input->purpose == FOR_PREFETCH ? engine->queue.side : caller;
    return as_call(engine, stream, [&] {
        status so_far = stream_follow(stream, caller, engine->queue.marker);
        if (so_far == STATUS_OK && !engine->spares) so_far = create(&engine->spares);
        TRY(resolve(engine, input, engine->spares, so_far));
        if (input->purpose == FOR_TRAINING) {
            *opened = engine->spares;
            engine->spares = engine->spares->next_spare;
        }
        return STATUS_OK;
    });
}

/* Keeps the batch's arrays for reuse. That is safe, since a later batch's kernels run after any
 * that still read the arrays. */
void engine_release(gpu_engine *engine, gpu_batch *batch)
{
    batch->next_spare = engine->spares;
    engine->spares = batch;
}
