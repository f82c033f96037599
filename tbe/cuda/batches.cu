/* A batch on the GPU: its arrays, which are reused, and the grouping of its ids. */
#include "tbe/cuda/engine.cuh"

status take_spare(gpu_engine *engine, gpu_batch **batch)
{
    gpu_batch **link = &engine->spares;
    bool works_ahead = engine->current == &engine->ahead;
    while (works_ahead && *link && (*link)->updated_after == engine->changes) link = &(*link)->next;
    if (!*link) TRY(create(link));
    *batch = *link;
    *link = (*batch)->next;
    return STATUS_OK;
}

/* Keeps the batch's arrays for reuse. That is safe, since a later batch's kernels run after any
 * that still read the arrays. */
void engine_release(gpu_engine *engine, gpu_batch *batch)
{
    batch->next = engine->spares;
    engine->spares = batch;
}

status describe_batch(gpu_engine *engine, const device_input *input, gpu_batch *batch)
{
    const ebb_input *arrays = input->arrays;
    TRY(check_reachable(engine, arrays->offsets, "offsets"));
    if (arrays->num_ids > 0) {
        TRY(check_reachable(engine, arrays->ids, "ids"));
        TRY(check_reachable(engine, arrays->weights, "weights"));
        TRY(check_reachable(engine, arrays->scores, "scores"));
    }
    TRY(batch->features.reserve(input->feature_count));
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

bag_view bags_of(const ebb_input *arrays, const gpu_batch *batch)
{
    return {batch->views.data(), batch->feature_count, batch->samples, batch->id_count,
            arrays->ids,         arrays->offsets,      arrays->weights};
}

/* Ids in no bag are a fault, which the host learns of only later. */
static uint32_t key_count(const gpu_batch *batch)
{
    return batch->samples > 0 ? batch->id_count : 0;
}

status place_batch(gpu_engine *engine, const device_input *input, gpu_batch *batch, bool compares)
{
    const ebb_input *arrays = input->arrays;
    TRY(grouper_reserve(&engine->current->keys, engine->queue, arrays->num_ids));
    TRY(batch->places.reserve(engine->queue, key_count(batch)));
    TRY(batch->feature_starts.reserve(batch->feature_count + 1));
    if (!batch->report.data()) {
        TRY(batch->report.reserve(1));
        *batch->report.data() = {};
    }
    bool checks_values = input->purpose != FOR_READING;
    input_checks checks = {batch->report.data(),
                           batch->placed = ++engine->placings,
                           batch->feature_starts.data(),
                           checks_values ? arrays->weights : nullptr,
                           checks_values ? arrays->scores : nullptr,
                           compares ? batch->groups.view() : group_view{}};
    return place_ids(&engine->kernels, bags_of(arrays, batch), checks, engine->ranks,
                     &engine->current->keys, batch->places.data());
}

status group_batch(gpu_engine *engine, gpu_batch *batch)
{
    return group_keys(&engine->current->keys, engine->queue, key_count(batch),
                      segment_count(engine), &batch->groups);
}

status count_batch(gpu_engine *engine, gpu_batch *batch, const float *scores)
{
    batch->has_uses = scores || engine->ranks > 1;
    if (!batch->has_uses) return STATUS_OK;
    TRY(batch->uses.reserve(engine->queue, batch->groups.keys));
    return count_uses(engine->queue, &batch->groups, scores, batch->uses.data());
}

status list_groups(gpu_engine *engine, group_view groups, const uint8_t *updatable,
                   batch_rows *rows)
{
    work_queue *queue = engine->queue;
    size_t start_bytes = round_up((groups.segment_count + 1) * sizeof(uint32_t), 8);
    TRY(engine->listed.reserve(start_bytes + (size_t)groups.keys * (sizeof(uint64_t) + 1)));
    uint32_t *starts = reinterpret_cast<uint32_t *>(engine->listed.data());
    TRY(queue_read(queue, starts, groups.segment_starts,
                   (groups.segment_count + 1) * sizeof *starts));
    TRY(queue_wait(queue));

    uint32_t count = starts[groups.segment_count];
    uint64_t *hashes = reinterpret_cast<uint64_t *>(engine->listed.data() + start_bytes);
    uint8_t *flags = updatable ? reinterpret_cast<uint8_t *>(hashes + count) : nullptr;
    TRY(queue_read(queue, hashes, groups.hashes, count * sizeof *hashes));
    if (flags) TRY(queue_read(queue, flags, updatable, count));
    *rows = {starts, hashes, flags};
    return queue_wait(queue);
}
