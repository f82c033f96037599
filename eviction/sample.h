/* A sample of one table's keys. It is picked by hash, so that it does not depend on where rows lie
 * in memory. But rows that arrive in the order of `export` crowd into a narrow range of hashes,
 * which such a sample misses or overrates. Those tables are sampled by slot. */
#pragma once

#include "kvstore/base/sort.h"
#include "kvstore/memory/shard.h"

/* Scratch that lasts from one sample to the next. Zero it to start. */
typedef struct sample_space {
    row_scan scan;
    buffer items; /* of sort_item: each row's key, and its bytes. It has room to sort them */
    size_t count;
} sample_space;

typedef struct table_sample {
    size_t first, count; /* among the items */
    double weight;       /* the rows that each stands for */
    uint32_t crowding;   /* how much denser than even the hashes are at their densest: 1 or more */
} table_sample;

/* Adds the rows in `range`, or as many others, to the items. */
status sample_draw(row_shard *shard, uint32_t table, const row_ranking *ranking,
                   const sweep_range *range, sample_space *space, table_sample *drawn);

static inline sort_item *sample_items(const sample_space *space)
{
    return space->items.data;
}
