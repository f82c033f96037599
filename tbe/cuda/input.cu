/* Checks a call's arrays, and turns its ids into keys. */
#include "tbe/cuda/kernels.cuh"
#include "tbe/cuda/quad.cuh"

status forget_call_faults(work_queue *queue, device_faults *faults)
{
    return queue_fill(queue, faults, 0, offsetof(device_faults, skipped_update));
}

KERNEL find_bad_offsets(bag_view bags, int64_t *feature_starts, device_faults *faults)
{
    uint64_t i = thread_index(), last = (uint64_t)bags.feature_count * bags.samples;
    if (i <= bags.feature_count) feature_starts[i] = bags.offsets[i * bags.samples];
    if (i > last) return;
    int64_t offset = bags.offsets[i];
    bool fits = i == 0 ? offset == 0 : offset >= bags.offsets[i - 1];
    if (!fits || (i == last && offset != bags.id_count)) atomicMax(&faults->found, 1U);
}

status check_offsets(work_queue *queue, bag_view bags, int64_t *feature_starts,
                     device_faults *faults)
{
    uint64_t threads = (uint64_t)bags.feature_count * MAX(bags.samples, 1) + 1;
    return launch(queue->stream, threads, find_bad_offsets, bags, feature_starts, faults);
}

KERNEL find_not_finite(const float *values, uint64_t count, device_faults *faults)
{
    uint64_t first = QUAD * thread_index();
    if (first >= count) return;
    quad part = load_floats(values + first, 0, (uint32_t)MIN(count - first, (uint64_t)QUAD));
    bool finite = true;
    FOR_QUAD(i) finite &= (bits_of_float(part.at[i]) & BITS_INFINITY) != BITS_INFINITY;
    if (!finite) atomicMax(&faults->found, 1U);
}

status check_finite(work_queue *queue, const float *values, uint64_t count, device_faults *faults)
{
    if (!values) return STATUS_OK;
    return launch(queue->stream, divide_up(count, QUAD), find_not_finite, values, count, faults);
}

KERNEL make_keys(bag_view bags, uint32_t table_count, uint32_t ranks, uint64_t *hashes,
                 uint32_t *segments, placement *places)
{
    int64_t position = (int64_t)thread_index();
    if (position >= bags.id_count) return;
    uint32_t bag = count_while(bags.feature_count * bags.samples - 1,
                               [&](uint32_t i) { return bags.offsets[i + 1] <= position; });
    placement place = {bag / bags.samples, bag % bags.samples, 1,
                       bags.weights ? bags.weights[position] : 1};
    const feature_view *feature = &bags.features[place.feature];
    if (feature->pool == POOLING_NONE)
        place.line = (uint32_t)position - (uint32_t)bags.offsets[bag - place.line];
    if (feature->pool == POOLING_MEAN)
        place.share = 1 / (float)((uint32_t)bags.offsets[bag + 1] - (uint32_t)bags.offsets[bag]);
    places[position] = place;

    uint64_t hash = hashes[position] = hash_of_id(bags.ids[position]);
    segments[position] = hash_owner(hash, ranks) * table_count + feature->table;
}

status place_ids(const kernel_context *context, bag_view bags, uint32_t ranks, grouper *keys,
                 placement *places)
{
    return launch(context->queue->stream, bags.id_count, make_keys, bags, context->table_count,
                  ranks, keys->hashes.data(), keys->segments.data(), places);
}

/* Up to this many scores add up in input order. Beyond it, the team shares the work. */
enum { SCORES_IN_ORDER = 256 };

KERNEL sum_uses(group_view groups, uint32_t team_size, const float *scores, row_use *uses)
{
    team us(team_size);
    if (us.index >= groups.count()) return;
    uint32_t first = groups.starts[us.index], end = groups.starts[us.index + 1];
    bool shared = end - first > SCORES_IN_ORDER;
    float score = 0;
    if (scores && (shared || us.lane == 0))
        for (uint32_t i = first + us.lane; i < end; i += shared ? us.size : 1)
            score += scores[groups.order[i]];
    if (shared) score = us.sum(score);
    if (us.lane == 0) uses[us.index] = {end - first, score};
}

status count_uses(work_queue *queue, const grouping *groups, const float *scores, row_use *uses)
{
    uint32_t team_size = scores ? WARP_THREADS : 1;
    return launch(queue->stream, (uint64_t)groups->keys * team_size, sum_uses, groups->view(),
                  team_size, scores, uses);
}

KERNEL find_updatable(group_view groups, char *const *rows, uint8_t *updatable)
{
    if (thread_index() < groups.count())
        updatable[thread_index()] = rows[thread_index()] != nullptr;
}

status note_updatable(work_queue *queue, group_view groups, char *const *rows, uint8_t *updatable)
{
    return launch(queue->stream, groups.keys, find_updatable, groups, rows, updatable);
}

KERNEL copy_keys(group_view groups, const uint8_t *updatable, uint64_t *hashes, uint32_t *segments)
{
    uint64_t position = thread_index();
    if (position >= groups.keys) return;
    uint32_t group = groups.group_of[position];
    hashes[position] = groups.hashes[group];
    segments[position] = updatable[group] ? groups.segments[group] : groups.segment_count;
}

status restore_keys(work_queue *queue, const grouping *groups, const uint8_t *updatable,
                    grouper *keys, uint32_t first)
{
    return launch(queue->stream, groups->keys, copy_keys, groups->view(), updatable,
                  keys->hashes.data() + first, keys->segments.data() + first);
}
