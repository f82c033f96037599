#include "tbe/batch/zero_reads.h"

void count_zero_reads(const row_batch *batch, const uint32_t *occurrences)
{
    uint32_t without_slot = 0;
    for (size_t i = 0; i < batch->count; i++) without_slot += batch->slots[i] == NO_SLOT;
    if (!without_slot) return;
    uint64_t zeros = 0;
    for (size_t i = 0; i < batch->count; i++) {
        row_contents row;
        if (batch->slots[i] != NO_SLOT) continue;
        if (batch->fetched && shard_get(batch, i, &row) && row.weights) continue;
        zeros += occurrences ? occurrences[i] : 1;
    }
    __atomic_fetch_add(&shard_counters(batch->shard, batch->table)->zero_reads, zeros,
                       __ATOMIC_RELAXED);
}
