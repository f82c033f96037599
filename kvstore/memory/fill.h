/* A reader's cache. Its rows have no optimizer state, and their metadata is a cached_usage. */
#pragma once

#include "kvstore/memory/table.h"

/* Makes the shard a cache over `reader`, which stays the caller's. `numbers` are the tables' in
 * that reader, and `budget` is the store's memory. The shard's rows must be right for that reader.
 */
void fill_serve(row_shard *shard, disk_reader *reader, const uint32_t *numbers, size_t budget);

/* Makes the metadata of a row that was just loaded that of a cached row. */
static inline void fill_label(row_meta *meta, uint32_t address_low, uint32_t last_lookup)
{
    row_usage stored = meta->usage;
    meta->cached = (cached_usage){last_lookup, stored.last.second, stored.count, stored.last.step,
                                  address_low};
}

/* ---- Thread-safe ---- */

static inline uint32_t fill_last_lookup(const row_meta *meta)
{
    return __atomic_load_n(&meta->cached.last_lookup, __ATOMIC_RELAXED);
}

/* Notes a lookup of those rows. Slots may be NO_SLOT. */
void fill_touch(row_shard *shard, uint32_t table, const uint32_t *slots, size_t count);

/* Queues a row for the cache, if the queue has room. */
void fill_offer(row_shard *shard, uint32_t table, uint64_t hash, const row_record *record,
                uint64_t address);
