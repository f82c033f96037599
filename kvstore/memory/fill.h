/* A reader's cache. Its rows have no optimizer state, and their metadata has other uses:
 *
 *     usage.last.step   the cache's clock at the last lookup, by which sweeps rank rows
 *     usage.score       the bits of the stored last step, for expiry rules
 *     rowwise           the bits of the low half of the row's address on disk
 */
#pragma once

#include "kvstore/memory/table.h"

/* Makes the shard a cache over `cold`, which stays the caller's. `numbers` are the tables' in that
 * tier, and `budget` is the store's memory. The rows that it has must be right for that tier. */
void fill_serve(row_shard *shard, cold_tier *cold, const uint32_t *numbers, size_t budget);

/* Makes the metadata of a row that was just loaded that of a cached row. */
void fill_label(row_meta *meta, uint64_t address, uint32_t clock);

/* The reverse of fill_label. It may run beside lookups. */
row_usage fill_stored_usage(const row_meta *meta, uint32_t *address_half);

static inline uint32_t fill_last_lookup(const row_meta *meta)
{
    return __atomic_load_n(&meta->usage.last.step, __ATOMIC_RELAXED);
}

/* ---- Thread-safe ---- */

/* Notes a lookup of those rows. Slots may be NO_SLOT. */
void fill_touch(row_shard *shard, uint32_t table, const uint32_t *slots, size_t count);

/* Queues a row for the cache, if the queue has room. */
void fill_offer(row_shard *shard, uint32_t table, uint64_t hash, const row_record *record,
                uint64_t address);
