/* Who leaves a table for ID_COUNT: cut-offs on a key that orders its rows, set from a sample. */
#pragma once

#include "eviction/sample.h"

/* A sample gives the quota's cut-off only roughly. So rows under `surely` go, and rows between it
 * and `maybe` go while the sweep is behind its pace, which meets the quota almost exactly. */
typedef struct cutoff {
    uint64_t surely, maybe;
    uint64_t quota; /* besides the rows that expire */
    uint64_t taken;
} cutoff;

/* `progress` is the share of the sweep that lies before the row. */
static inline bool cutoff_take(cutoff *line, uint64_t key, double progress)
{
    bool goes = line->taken < line->quota && key < line->maybe &&
                (key < line->surely || (double)line->taken < progress * (double)line->quota);
    line->taken += goes;
    return goes;
}

/* The rows to draw for cutoffs_find. */
sweep_range sampled_range(const row_shard *shard, uint32_t table);

/* Each cut-off comes with the rows that must go as its quota, expired ones included. Sets the rest
 * from the sample in `space`, which is of that one table. */
void cutoffs_find(sample_space *space, uint64_t table_rows, cutoff *cutoffs, size_t count);
