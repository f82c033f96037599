/* Sorting 64-bit hashes would take eight passes. So a hash set first finds each key's first
 * position, and the sort is by segment and that position: three or four passes. */
#include "kvstore/cuda/grouping.cuh"

#include "kvstore/cuda/sort.cuh"
#include "kvstore/row/hash.h"

static constexpr uint32_t VACANT = UINT32_MAX;

/* Open addressing. An entry is a position in the input, so no hash is reserved. */
struct key_set {
    const uint64_t *hashes;
    const uint32_t *segments;
    uint32_t *entries;
    uint32_t size;
};

KERNEL insert_keys(key_set set, uint32_t count, uint32_t *entry_of)
{
    if (thread_index() >= count) return;
    uint32_t position = (uint32_t)thread_index(), segment = set.segments[position];
    uint64_t hash = set.hashes[position];
    uint32_t at = (uint32_t)multiply_high(hash_combine(segment, hash), set.size);
    for (;; at = at + 1 == set.size ? 0 : at + 1) {
        /* A plain read first spares a hot id its atomics. A stale entry names the same key.
         */
        uint32_t other = *(volatile uint32_t *)&set.entries[at];
        if (other == VACANT) other = atomicCAS(&set.entries[at], VACANT, position);
        if (other == VACANT) break;
        if (set.hashes[other] != hash || set.segments[other] != segment) continue;
        if (position < other) atomicMin(&set.entries[at], position);
        break;
    }
    entry_of[position] = at;
}

/* Turns each of `numbers` from an entry into its own position, the value to sort. */
KERNEL make_sort_keys(key_set set, uint32_t count, uint32_t *numbers, uint64_t *keys)
{
    uint64_t position = thread_index();
    if (position >= count) return;
    keys[position] = (uint64_t)set.segments[position] * count + set.entries[numbers[position]];
    numbers[position] = (uint32_t)position;
}

/* Makes the segments from `first` to `last` start at `group`, so only `last` can have groups. */
static __device__ void start_segments(const group_view &groups, uint32_t first, uint32_t last,
                                      uint32_t group)
{
    for (uint32_t segment = first; segment <= last; segment++)
        groups.segment_starts[segment] = group;
}

KERNEL describe_groups(const uint64_t *hashes, const uint32_t *segments,
                       const uint32_t *groups_so_far, group_view groups)
{
    uint64_t i = thread_index();
    if (i >= groups.keys) return;
    uint32_t group = groups_so_far[i] - 1, position = groups.order[i];
    groups.group_of[position] = group;
    if (i + 1 == groups.keys) {
        groups.starts[group + 1] = groups.keys;
        start_segments(groups, segments[position] + 1, groups.segment_count, group + 1);
    }
    if (i > 0 && groups_so_far[i - 1] == groups_so_far[i]) return;
    groups.starts[group] = (uint32_t)i;
    groups.hashes[group] = hashes[position];
    groups.segments[group] = segments[position];
    start_segments(groups, i > 0 ? segments[groups.order[i - 1]] + 1 : 0, segments[position],
                   group);
}

status grouper_reserve(grouper *work, work_queue *queue, uint64_t count)
{
    if (count > MAX_DEVICE_KEYS)
        return FAIL(STATUS_INVALID_ARGUMENT, "a call on a GPU takes at most %d ids, not %llu",
                    (int)MAX_DEVICE_KEYS, (counter)count);
    TRY(work->hashes.reserve(queue, count));
    TRY(work->segments.reserve(queue, count));
    TRY(work->numbers.reserve(queue, count));
    TRY(work->sort_keys.reserve(queue, count));
    return work->sorted_keys.reserve(queue, count);
}

status grouping_reserve(grouping *groups, work_queue *queue, size_t keys, size_t segments)
{
    TRY(groups->storage.reserve(queue, 3 * keys + segments / 2 + 2));
    groups->keys = (uint32_t)keys;
    groups->segment_count = (uint32_t)segments;
    groups->hashes = groups->storage.data();
    groups->group_of = reinterpret_cast<uint32_t *>(groups->hashes + keys);
    groups->order = groups->group_of + keys;
    groups->segments = groups->order + keys;
    groups->starts = groups->segments + keys;
    groups->segment_starts = groups->starts + keys + 1;
    return STATUS_OK;
}

status group_keys(grouper *work, work_queue *queue, uint32_t count, uint32_t segment_count,
                  grouping *groups)
{
    TRY(work->seen.reserve(queue, 2 * (size_t)count));
    key_set set = {work->hashes.data(), work->segments.data(), work->seen.data(), 2 * count};
    uint32_t *numbers = work->numbers.data();
    TRY(queue_fill(queue, set.entries, 0xff, set.size * sizeof *set.entries));
    TRY(LAUNCH(insert_keys, queue->stream, count, set, count, numbers));
    TRY(LAUNCH(make_sort_keys, queue->stream, count, set, count, numbers, work->sort_keys.data()));
    return group_by_sort_keys(work, queue, count, (uint64_t)segment_count * count, segment_count,
                              groups);
}

status group_by_sort_keys(grouper *work, work_queue *queue, uint32_t count, uint64_t key_limit,
                          uint32_t segment_count, grouping *groups)
{
    TRY(grouping_reserve(groups, queue, count, segment_count));
    if (count == 0)
        return queue_fill(queue, groups->segment_starts, 0, (segment_count + 1) * sizeof(uint32_t));
    uint32_t *numbers = work->numbers.data();
    int bits = 64 - __builtin_clzll(key_limit | 1);
    TRY(sort_pairs(queue, &work->scratch, work->sort_keys.data(), numbers, count, bits,
                   work->sorted_keys.data(), groups->order));
    TRY(count_distinct_so_far(queue, &work->scratch, work->sorted_keys.data(), count, numbers));
    return LAUNCH(describe_groups, queue->stream, count, work->hashes.data(), work->segments.data(),
                  numbers, groups->view());
}
