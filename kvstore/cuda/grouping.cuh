/* Deduplication. A key is a hash and a segment: its table or, on the way to other ranks, its owner
 * and table. Equal keys form a group. Groups are ordered by segment and then by first occurrence,
 * and a group's keys stay in input order, so nothing here depends on timing. */
#pragma once

#include "kvstore/cuda/launch.cuh"

/* CUB counts in int, and the set of seen keys is twice the input. */
enum { MAX_DEVICE_KEYS = 1 << 30 };

/* What kernels see of a grouping. The host learns the number of groups only after a wait. */
struct group_view {
    uint32_t keys, segment_count;
    uint32_t *group_of;       /* by position in the input */
    uint32_t *order;          /* positions, group by group */
    uint32_t *starts;         /* group g is order[starts[g] .. starts[g + 1]) */
    uint64_t *hashes;         /* by group */
    uint32_t *segments;       /* by group */
    uint32_t *segment_starts; /* each segment's first group, and then the number of groups */

    __device__ uint32_t count() const
    {
        return segment_starts[segment_count];
    }
};

struct grouping : group_view {
    device_array<uint64_t> storage;

    group_view view() const
    {
        return *this;
    }
};

/* The keys to group, and the scratch arrays for grouping them. */
struct grouper {
    device_array<uint64_t> hashes;
    device_array<uint32_t> segments;

    device_array<uint32_t> seen, numbers;
    device_array<uint64_t> sort_keys, sorted_keys;
    device_block scratch;
};

/* Makes room for `count` keys in `hashes` and `segments`, for the caller to fill. */
status grouper_reserve(grouper *work, work_queue *queue, uint64_t count);

/* Makes room in a grouping that the caller fills by itself. */
status grouping_reserve(grouping *groups, work_queue *queue, size_t keys, size_t segments);

status group_keys(grouper *work, work_queue *queue, uint32_t count, uint32_t segment_count,
                  grouping *groups);

/* The second half of group_keys, for keys that are already small numbers in segment order. The
 * caller has put them in `sort_keys`, and their positions in `numbers`. */
status group_by_sort_keys(grouper *work, work_queue *queue, uint32_t count, uint64_t key_limit,
                          uint32_t segment_count, grouping *groups);
