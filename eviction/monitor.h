/* Measures one rank: its free memory, what the store holds, and how fast that grows. */
#pragma once

#include "eviction/check_record.h"
#include "eviction/meminfo.h"
#include "eviction/round.h"

enum { GROWTH_WINDOW = 8 };

/* Bytes of rows that came into memory; and of new rows alone, without those back from disk. */
typedef struct row_growth {
    uint64_t added, created;
} row_growth;

typedef struct memory_monitor {
    /* Set these, then call monitor_init. */
    const eviction_policy *policy;
    const table_policy *tables;
    const char *const *table_names;
    row_shard *shard;
    moment *now; /* the step under way, and the store's clock */
    /* The bytes in the engine's buffers. With `freeing`, it first frees those that it can. */
    size_t (*engine_bytes)(void *engine, bool freeing);
    void *engine;
    const meminfo *source;
    uint32_t host_ranks;

    int64_t limit;
    memory_reading reading; /* the last that succeeded */
    uint64_t failed_readings;

    /* The store's own gross growth, never the change in free memory: that way a neighbour's
     * allocation cannot look like growth. A ring of running totals. */
    row_growth totals[GROWTH_WINDOW + 1];
    uint64_t steps_seen;

    /* The rates that pace a round run from the last regular check or checkpoint, so that a resumed
     * run has the same ones. */
    uint64_t ids; /* the caller adds each batch's ids */
    uint64_t marked_step, marked_ids;
    uint64_t *marked_rows;
} memory_monitor;

/* After a failure it can still be freed. */
status monitor_init(memory_monitor *monitor, amount limit);
void monitor_free(memory_monitor *monitor);

void monitor_set_limit(memory_monitor *monitor, amount limit);

/* Falls back on the last reading, with a warning: a check must go on whatever happens. */
const memory_reading *monitor_read(memory_monitor *monitor);

/* This rank's share of the total, and the most that the store can come to hold. */
int64_t monitor_share(const memory_monitor *monitor);
int64_t monitor_budget(const memory_monitor *monitor);

uint64_t monitor_store_bytes(const memory_monitor *monitor);
uint64_t monitor_evictable_bytes(const memory_monitor *monitor);

/* What the first spill will take before it frees anything: RocksDB's code, threads and buffers. */
int64_t monitor_first_spill_cost(const memory_monitor *monitor);

/* Since open, and per step of late. */
row_growth monitor_growth(const memory_monitor *monitor);
row_growth monitor_growth_per_step(const memory_monitor *monitor);

/* Forgets the growth so far, as that of loading rows. */
void monitor_restart(memory_monitor *monitor);
void monitor_note_step(memory_monitor *monitor);
void monitor_mark_rates(memory_monitor *monitor);

/* `running` may be NULL. Table counts are multiplied by `table_scale`, for a rank that decides
 * alone to stand in for all. */
void monitor_fill_record(memory_monitor *monitor, const eviction_round *running,
                         uint32_t table_scale, rank_record *rank, table_record *tables);

/* Writes out and frees every buffer, and has the allocator return its free pages. */
status monitor_shed_buffers(memory_monitor *monitor);
