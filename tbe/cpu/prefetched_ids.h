/* The distinct ids of the batches that `prefetch` has announced, so that `forward` need not find
 * them again. Calls for different tables may run side by side. */
#pragma once

#include "tbe/batch/id_set.h"
#include "tbe/batch/plan.h"

/* A batch may be announced before the forward pass of the one before it. */
enum { PREFETCHED_BATCHES = 2 };

typedef struct prefetched_table {
    id_set sets[PREFETCHED_BATCHES];
    unsigned next;
} prefetched_table;

/* Zero it to start. */
typedef struct prefetched_ids {
    prefetched_table *tables; /* by config index */
    uint32_t table_count;
} prefetched_ids;

/* Gives the set in which to keep the table's next batch. */
status prefetched_ids_next(prefetched_ids *self, uint32_t table_count, uint32_t table,
                           id_set **set);

/* If a kept set has exactly the ids of the plan's table `t`, trades `set` for it. */
bool prefetched_ids_take(prefetched_ids *self, const call_plan *plan, uint32_t t,
                         const uint64_t *ids, id_set *set);

/* Returns the bytes that it holds, after freeing them if asked to. */
size_t prefetched_ids_bytes(prefetched_ids *self, bool freeing);
