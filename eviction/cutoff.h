/* Who leaves a table in a round: cut-offs on a key that orders its rows, set from a sample. */
#pragma once

#include "kvstore/memory/shard.h"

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

/* Whichever is more: a number of rows, or a share of the table's bytes. Expired rows count. */
typedef struct demand {
    uint64_t rows;
    double byte_share;
} demand;

/* The rows that cutoffs_find looks at. */
sweep_range sampled_range(const row_shard *shard, uint32_t table);

/* Draws one sample, and sets a cut-off for each demand. The sample depends on hashes alone, never
 * on slots. `scan` and `items` are scratch. */
status cutoffs_find(row_shard *shard, uint32_t table, const row_ranking *ranking,
                    const demand *demands, cutoff *cutoffs, size_t count, row_scan *scan,
                    buffer *items);
