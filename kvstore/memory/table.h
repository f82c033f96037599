/* One rank's share of a table in memory, and the moves of its rows to the cold tier. */
#ifndef KVSTORE_MEMORY_TABLE_H
#define KVSTORE_MEMORY_TABLE_H

#include "kvstore/disk/tier.h"
#include "kvstore/memory/row_set.h"

/* Rows that are not yet admitted have a set of their own, so that they cost no vector. */
enum { SET_ADMITTED, SET_UNADMITTED, SETS };

/* Concurrent lookups add to these, so they are only changed through counter_add. */
typedef struct table_counters {
    uint64_t inserts, device_hits, memory_hits, disk_reads, unknown, spilled, dropped;
} table_counters;

static inline void counter_add(uint64_t *counter, uint64_t count)
{
    __atomic_fetch_add(counter, count, __ATOMIC_RELAXED);
}

typedef struct row_table {
    uint32_t number; /* in keys on disk; it stays the same when a config changes its order */
    row_set sets[SETS];
    table_counters counters;
    uint64_t rows_added; /* ever, by any route */
    uint64_t bytes_added;
    struct row_claim *claims; /* whose rows may not be evicted */
} row_table;

/* All of one rank's rows. */
typedef struct row_shard {
    row_table *tables; /* in config order */
    uint32_t table_count;
    cold_tier *cold;
    moment now; /* the step under way, and the store's clock */
} row_shard;

/* After a failure it can still be freed. */
status table_init(row_table *table, const row_shape *shape, uint32_t ranks);
void table_free(row_table *table);

static inline const row_shape *table_shape(const row_table *table)
{
    return &table->sets[SET_ADMITTED].shape;
}

static inline uint64_t table_rows(const row_table *table)
{
    return (uint64_t)table->sets[SET_ADMITTED].count + table->sets[SET_UNADMITTED].count;
}

/* What its rows cost, and what its slabs hold. */
uint64_t table_row_bytes(const row_table *table);
uint64_t table_bytes(const row_table *table);

void table_trim(row_table *table, bool exactly);

/* As row_set_add, and counts the growth. */
uint32_t table_add(row_table *table, int set, uint64_t hash);

/* Adds an absent row that the cold tier also holds, and returns its metadata. Room must be
 * reserved. */
row_meta *table_add_record(row_table *table, uint64_t hash, const row_record *record);

/* Removes rows from memory: the first `spill_count` to the cold tier, and the rest for good. On
 * failure all stay. */
status table_evict(row_table *table, int set, cold_tier *cold, const uint32_t *slots,
                   size_t spill_count, size_t count);

/* Forgets rows in every tier, all or none. `hashes` are distinct. */
status table_erase(row_table *table, cold_tier *cold, const uint64_t *hashes, size_t count);

/* Copies the dirty rows to the cold tier, in key order, marked as resident. */
status table_save_dirty(row_table *table, cold_tier *cold);

/* How many positions a walk over the table should take at once, to fit the write buffers. */
uint64_t table_piece_span(const row_table *table, const cold_tier *cold);

#endif
