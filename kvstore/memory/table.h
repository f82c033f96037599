/* Inside the shard. Only kvstore includes this. */
#pragma once

#include "kvstore/disk/tier.h"
#include "kvstore/memory/row_set.h"
#include "kvstore/memory/shard.h"
#include "kvstore/reader/reader.h"
#include "kvstore/row/record_map.h"

#include <pthread.h>

/* Rows that are not yet admitted have a set of their own, so that they cost no vector. */
enum { SET_ADMITTED, SET_UNADMITTED, SETS };

/* A commit's uses that its hits' metadata still lacks: see uses.h. */
typedef struct deferred_uses {
    row_batch *batch; /* pinned, or NULL */
    row_uses uses;
} deferred_uses;

typedef struct probation probation;

typedef struct row_table {
    uint32_t number; /* in keys on disk; it stays the same when a config changes its order */
    row_shape shape; /* of its records. A cache's rows lack the state */
    decay_rule decay;
    uint32_t admit_after;
    row_set sets[SETS];
    row_batch *pinned; /* a list */
    deferred_uses deferred;
    bool sweeping;            /* only then are the rows' `pinned` bits set */
    uint64_t saves;           /* times that a checkpoint has marked its rows clean */
    expiry_rule pending_rule; /* of the round under way, which is yet to apply it on disk */
    bool has_probation;
    probation *probation; /* NULL until it is first needed */
    uint32_t early_step;  /* in which prefetched rows were last listed */
    uint64_t early_rows;  /* counted as read, and so not to be counted as hits */
    table_counters counters;
    uint64_t rows_added, bytes_added;
} row_table;

typedef struct row_capture row_capture;

struct row_shard {
    row_table *tables; /* in config order */
    uint32_t table_count, ranks;
    hash_range owned;
    disk_tier *tier;     /* a trainer's, which it owns */
    disk_reader *reader; /* a reader's, which it borrows */
    size_t buffer_bytes; /* of a write buffer, by which work is cut into pieces */
    upper_cache *upper;  /* or NULL */
    void *upper_context;
    row_capture *capture; /* NULL unless a checkpoint still needs rows from memory */
    uint64_t probation_bytes;

    /* A reader's. */
    size_t fill_limit;    /* 0 for a trainer */
    uint32_t cache_clock; /* see fill.h */
    uint64_t rows_since_tick;
    pthread_mutex_t fill_lock;
    record_map fill_queue; /* guarded by fill_lock; tables go by config order */
};

static inline void counter_add(uint64_t *counter, uint64_t count)
{
    __atomic_fetch_add(counter, count, __ATOMIC_RELAXED);
}

static inline const row_shape *table_shape(const row_table *table)
{
    return &table->shape;
}

static inline uint64_t table_rows(const row_table *table)
{
    return (uint64_t)table->sets[SET_ADMITTED].count + table->sets[SET_UNADMITTED].count;
}

static inline row_set *table_set_of(row_table *table, const row_record *record)
{
    return &table->sets[record_weights(record) ? SET_ADMITTED : SET_UNADMITTED];
}

/* As row_set_add, and counts the growth. */
uint32_t table_add(row_table *table, row_set *set, uint64_t hash);

/* Adds an absent row that the disk also holds, as clean, and gives its metadata. */
status table_load(row_table *table, uint64_t hash, const row_record *record, row_meta **meta);

/* Brings a batch's slots up to date after rows have moved. An entry that has NO_SLOT keeps it. */
void table_refresh_slots(const row_table *table, row_batch *batch);

/* How many rows of that size one tier_write should stay within. */
static inline size_t rows_per_write(const row_shard *shard, size_t record_bytes)
{
    return MAX(MIN(shard->buffer_bytes / 4, MIB) / record_bytes, 1);
}

/* Hands rows that are about to leave memory to the disk tier, all or none, and counts them.
 * `changes` is scratch for as many. */
status table_write_victims(row_table *table, disk_tier *tier, const scanned_row *victims,
                           size_t count, row_change *changes);

/* As tier_fetch, for a reader too. */
status shard_read_disk(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                       row_visitor visit, void *context);

status shard_take_back(row_shard *shard, uint32_t table, const uint64_t *hashes, size_t count,
                       bool only_to_read);
void shard_clear_upper_cache(row_shard *shard);
