/* Takes a reader's cache from one checkpoint to the next, and keeps it warm:
 *
 *     begin     finds the stale rows: those that the next checkpoint lacks, or has otherwise
 *     fit       if their new versions would not fit, discards those that were used longest ago
 *     load      reads the new versions, and sets them aside
 *     apply     overwrites the stale rows, and removes those that have no new version
 *
 * Lookups may go on beside begin and load. Nothing else may change the cache from begin to apply.
 */
#pragma once

#include "kvstore/memory/shard.h"

struct disk_reader;
typedef struct cache_refresh cache_refresh;

/* `next` must not have ended loading. `numbers` are the tables' in it. Both must outlive the
 * refresh. Free the refresh even after a failure. */
status cache_refresh_begin(row_shard *shard, struct disk_reader *next, const uint32_t *numbers,
                           cache_refresh **begun);
void cache_refresh_free(cache_refresh *self);

/* The new versions may take `room` bytes, and what discarding gains. */
void cache_refresh_fit(cache_refresh *self, size_t room);
status cache_refresh_load(cache_refresh *self);
void cache_refresh_apply(cache_refresh *self);
