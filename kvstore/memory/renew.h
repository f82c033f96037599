/* Takes a reader's cache from one checkpoint to the next, and keeps it warm:
 *
 *     begin     finds the stale rows: those that the next checkpoint lacks, or has otherwise
 *     fit       if their new versions would not fit, discards those that were used longest ago
 *     load      reads the new versions, and holds them aside
 *     apply     overwrites the stale rows, and removes those that have no new version
 *
 * Lookups may go on beside the first and the third. Nothing else may change the cache between the
 * first and the last. */
#pragma once

#include "kvstore/memory/shard.h"

struct cold_tier;
typedef struct cache_renewal cache_renewal;

/* `next` must not have ended loading. `numbers` are the tables' in it. Both must outlive the
 * renewal. Free that even after a failure. */
status renewal_begin(row_shard *shard, struct cold_tier *next, const uint32_t *numbers,
                     cache_renewal **begun);
void renewal_free(cache_renewal *self);

/* The new versions may take `room` bytes, and what discarding gains. */
void renewal_fit(cache_renewal *self, size_t room);
status renewal_load(cache_renewal *self);
void renewal_apply(cache_renewal *self);
