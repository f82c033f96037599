/* Measures one rank: its free memory, what the store holds, how fast that grows, and how much the
 * trainer takes beside it. */
#pragma once

#include "eviction/check_record.h"
#include "eviction/history.h"
#include "eviction/peak.h"
#include "eviction/round.h"

enum { GROWTH_WINDOW = 8 };

/* Bytes of rows that came into memory. */
typedef struct row_growth {
    uint64_t added;   /* by any route */
    uint64_t loaded;  /* the part that `write` brought */
    uint64_t created; /* the part that is training's new rows, and not rows back from disk */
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

    int64_t limit;
    memory_reading reading; /* the last that succeeded */
    uint64_t failed_readings;
    peak_watch peak;
    round_history history;

    /* What the last check told this rank. */
    int64_t peak_of_others; /* the other ranks in its pool */
    uint64_t *floors;       /* by table, its part of `min_rows` */
    uint64_t next_check;

    /* The store's own gross growth, never the change in free memory: that way a neighbour's
     * allocation cannot look like growth. A ring of running totals. */
    row_growth totals[GROWTH_WINDOW + 1];
    uint64_t steps_seen;
    uint64_t loaded, created_by_loads; /* since open */
    double burst;                      /* the highest growth per step, which fades */
    uint64_t freed_in_emergencies;

    /* The rates that pace a round run from the last regular check or checkpoint, so that a resumed
     * run has the same ones. */
    uint64_t ids; /* the caller adds each batch's ids */
    uint64_t marked_step, marked_ids;
    uint64_t *marked_rows;
} memory_monitor;

/* After a failure it can still be freed. */
status monitor_init(memory_monitor *monitor, amount limit, uint32_t ranks);
void monitor_free(memory_monitor *monitor);

/* Call it when the policy has changed. */
void monitor_set_policy(memory_monitor *monitor, amount limit, uint32_t ranks);

/* Falls back on the last reading, with a warning: a check must go on whatever happens. */
const memory_reading *monitor_read(memory_monitor *monitor);

/* The most that the store can come to hold. */
int64_t monitor_budget(const memory_monitor *monitor);

uint64_t monitor_store_bytes(const memory_monitor *monitor);
uint64_t monitor_evictable_bytes(const memory_monitor *monitor);

/* How much more than at the last reading the trainer may take within a step. */
int64_t monitor_peak_ahead(const memory_monitor *monitor);

/* RocksDB's code, threads and buffers, roughly. */
#define DISK_START_BYTES ((int64_t)(10 * MIB))

/* What a spill may take before it frees anything. The first takes the most. */
int64_t monitor_spill_reserve(const memory_monitor *monitor);

/* Since open. */
row_growth monitor_growth(const memory_monitor *monitor);

/* Per step, of late. A load counts only while it goes on from step to step. */
row_growth monitor_growth_per_step(const memory_monitor *monitor);

/* These go around a `write` to a table. The second takes what the first gave. */
table_usage monitor_begin_load(memory_monitor *monitor, uint32_t table);
void monitor_end_load(memory_monitor *monitor, uint32_t table, table_usage before);

/* Forgets the growth so far, as that of restoring rows. */
void monitor_restart(memory_monitor *monitor);
void monitor_note_step(memory_monitor *monitor);
void monitor_mark_rates(memory_monitor *monitor);

/* Fills in all but what a running round owes. Table counts are multiplied by `table_scale`, for a
 * rank that decides alone to stand in for all. */
void monitor_fill_record(memory_monitor *monitor, uint32_t table_scale, rank_record *rank,
                         table_record *tables);

/* Writes out and frees every buffer, and has the allocator return its free pages. */
status monitor_shed_buffers(memory_monitor *monitor);
