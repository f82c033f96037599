/* Work ahead. A prefetch only groups its ids, beside whatever the caller enqueues next. Once the
 * step's own work is enqueued, the batch is probed for and its misses come in. */
#include "tbe/cuda/engine.cuh"

/* A prefetched batch that no call has taken is given up, beyond these. */
enum { MOST_PREFETCHED = 8, MOST_STEPS_AHEAD = 4 };

static bool has_features(const gpu_batch *batch, const device_input *input)
{
    return batch->feature_count == input->feature_count &&
           memcmp(batch->features.data(), input->features,
                  input->feature_count * sizeof(device_feature)) == 0;
}

static bool has_same_shape(const gpu_batch *batch, const device_input *input)
{
    return batch->id_count == input->arrays->num_ids && batch->samples == input->samples &&
           has_features(batch, input);
}

static bool has_same_arrays(const gpu_batch *batch, const device_input *input)
{
    const ebb_input *then = &batch->announced, *now = input->arrays;
    return has_same_shape(batch, input) && then->ids == now->ids && then->offsets == now->offsets &&
           then->weights == now->weights && then->scores == now->scores;
}

gpu_batch *find_prefetched(const gpu_engine *engine, const device_input *input)
{
    gpu_batch *oldest = nullptr;
    for (gpu_batch *batch = engine->prefetched; batch; batch = batch->next) {
        if (!has_same_shape(batch, input)) continue;
        if (batch->announced.ids == input->arrays->ids) return batch;
        oldest = batch;
    }
    return oldest;
}

template <typename Predicate>
static void give_up(gpu_engine *engine, gpu_batch **link, Predicate is_useless)
{
    while (gpu_batch *batch = *link) {
        if (!is_useless(batch)) {
            link = &batch->next;
            continue;
        }
        *link = batch->next;
        engine_release(engine, batch);
        engine->call.holds_up_calls = true;
    }
}

void take_prefetched(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    gpu_batch **link = &engine->prefetched;
    while (*link != batch) link = &(*link)->next;
    *link = batch->next;
    /* The caller has skipped those. */
    give_up(engine, link, [&](const gpu_batch *older) { return has_features(older, input); });
}

static bool is_ready(const gpu_engine *engine, const gpu_batch *batch)
{
    return batch->was_probed && cache_can_resume(&engine->cache, &batch->found);
}

bool can_resume(const gpu_engine *engine, const device_input *input, const gpu_batch *batch)
{
    return engine->ranks == 1 && input->arrays->prefetched && has_same_arrays(batch, input) &&
           is_ready(engine, batch) && batch->report.data()->faulty != batch->placed;
}

/* Keeps the newest batches, up to `most`. */
static void give_up_old(gpu_engine *engine, moment now, uint32_t most)
{
    uint32_t seen = 0;
    give_up(engine, &engine->prefetched, [&](const gpu_batch *batch) {
        return ++seen > most || now.step - batch->announced_step >= MOST_STEPS_AHEAD;
    });
}

static status group_ahead(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    work_queue *queue = engine->queue;
    cudaStream_t caller = engine->call.caller;
    if (!batch->grouped)
        CUDA_TRY(cudaEventCreateWithFlags(&batch->grouped, cudaEventDisableTiming));
    TRY(stream_follow(queue->stream, caller, queue->marker));
    TRY(describe_batch(engine, input, batch));
    TRY(place_batch(engine, input, batch, false));
    /* The caller's stream may reuse the arrays as soon as they have been read. */
    TRY(stream_follow(caller, queue->stream, queue->marker));
    TRY(group_batch(engine, batch));
    /* Under routing, the forward pass counts the uses in any case. */
    const float *scores = engine->ranks == 1 ? input->arrays->scores : nullptr;
    batch->has_uses = false;
    if (scores) TRY(count_batch(engine, batch, scores));
    if (scores) TRY(stream_follow(caller, queue->stream, queue->marker));
    return cuda_status(cudaEventRecord(batch->grouped, queue->stream), "cudaEventRecord");
}

status engine_prefetch(gpu_engine *engine, const device_input *input, batch_rows *keys)
{
    /* Arrays that come again may have been filled again. */
    give_up(engine, &engine->prefetched, [&](const gpu_batch *earlier) {
        return earlier->announced.ids == input->arrays->ids && has_same_shape(earlier, input);
    });
    give_up_old(engine, input->now, MOST_PREFETCHED - 1);
    gpu_batch *batch;
    TRY(take_spare(engine, &batch));
    status result = group_ahead(engine, input, batch);
    if (result != STATUS_OK) {
        engine_release(engine, batch);
        engine->call.holds_up_calls = true;
        return result;
    }
    batch->announced = *input->arrays;
    batch->announced_step = input->now.step;
    batch->was_probed = false;
    batch->next = engine->prefetched;
    engine->prefetched = batch;
    return keys ? list_groups(engine, batch->groups.view(), nullptr, keys) : STATUS_OK;
}

/* Makes the groups of `own.segment_count` segments, from `first_segment` on, a grouping of their
 * own in which each has one key. */
KERNEL select_segments(group_view all, uint32_t first_segment, group_view own)
{
    uint64_t i = thread_index();
    uint32_t first = all.segment_starts[first_segment];
    uint32_t count = all.segment_starts[first_segment + own.segment_count] - first;
    if (i <= own.segment_count)
        own.segment_starts[i] = all.segment_starts[first_segment + i] - first;
    if (i <= count) own.starts[i] = (uint32_t)i;
    if (i >= count) return;
    own.hashes[i] = all.hashes[first + i];
    own.segments[i] = all.segments[first + i] - first_segment;
}

static status probe_ahead(gpu_engine *engine, gpu_batch *batch)
{
    work_queue *queue = engine->queue;
    const grouping *groups = &batch->groups;
    uint32_t tables = engine->kernels.table_count;
    if (engine->ranks > 1) {
        TRY(grouping_reserve(&engine->own_part, queue, groups->keys, tables));
        TRY(LAUNCH(select_segments, queue->stream, MAX(groups->keys, tables) + 1, groups->view(),
                   engine->rank * tables, engine->own_part.view()));
        groups = &engine->own_part;
    }
    return cache_probe(&engine->cache, queue, groups->view(), FOR_PREFETCH,
                       engine->ranks > 1 ? nullptr : uses_of(batch), &batch->found);
}

/* Only the batch that was probed for last can be resumed. So the oldest comes last, and again if
 * another call has come between. */
status engine_probe_prefetched(gpu_engine *engine, moment now, bool *probed)
{
    give_up_old(engine, now, MOST_PREFETCHED);
    gpu_batch *batch = engine->prefetched;
    while (batch && batch->next && batch->was_probed) batch = batch->next;
    bool is_done = batch && batch->was_probed &&
                   (!batch->announced.offsets || engine->ranks > 1 || is_ready(engine, batch) ||
                    batch == engine->call.batch);
    *probed = batch && !is_done;
    if (!*probed) return STATUS_OK;
    engine->call.batch = batch;
    engine->call.is_prefetched = engine->call.holds_up_calls = batch->was_probed = true;
    return probe_ahead(engine, batch);
}
