/* Checks a call's arrays, and turns its ids into keys. */
#include "tbe/cuda/kernels.cuh"
#include "tbe/cuda/quad.cuh"

/* Thread i checks offset i, and the values of id i. */
static __device__ void check_input(const bag_view &bags, const input_checks &checks, uint64_t i)
{
    uint64_t last = (uint64_t)bags.feature_count * bags.samples;
    if (i <= bags.feature_count) checks.feature_starts[i] = bags.offsets[i * bags.samples];
    bool fits = true;
    if (i <= last) {
        int64_t offset = bags.offsets[i];
        fits = i == 0 ? offset == 0 : offset >= bags.offsets[i - 1];
        fits &= i < last || offset == bags.id_count;
    }
    if (i < bags.id_count && checks.weights) fits &= is_finite(checks.weights[i]);
    if (i < bags.id_count && checks.scores) fits &= is_finite(checks.scores[i]);
    if (!fits) checks.report->faulty = checks.call;
}

KERNEL make_keys(bag_view bags, input_checks checks, uint32_t table_count, uint32_t ranks,
                 uint64_t *hashes, uint32_t *segments, placement *places)
{
    if (checks.report) check_input(bags, checks, thread_index());
    int64_t position = (int64_t)thread_index();
    /* If there are ids but no bags, check_input reports bad offsets. */
    if (position >= bags.id_count || bags.samples == 0) return;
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
    uint32_t segment = segments[position] = hash_owner(hash, ranks) * table_count + feature->table;
    if (checks.expected.keys == 0) return;
    uint32_t group = checks.expected.group_of[position];
    if (checks.expected.hashes[group] != hash || checks.expected.segments[group] != segment)
        checks.report->other_keys = checks.call;
}

status place_ids(const kernel_context *context, bag_view bags, input_checks checks, uint32_t ranks,
                 grouper *keys, placement *places)
{
    uint64_t offsets = (uint64_t)bags.feature_count * MAX(bags.samples, 1) + 1;
    return LAUNCH(make_keys, context->queue->stream, MAX(offsets, bags.id_count), bags, checks,
                  context->table_count, ranks, keys->hashes.data(), keys->segments.data(), places);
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
    return LAUNCH(sum_uses, queue->stream, (uint64_t)groups->keys * team_size, groups->view(),
                  team_size, scores, uses);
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
    return LAUNCH(copy_keys, queue->stream, groups->keys, groups->view(), updatable,
                  keys->hashes.data() + first, keys->segments.data() + first);
}
