/* Measures one rank: its free memory, what the store holds, how fast that grows, and how much the
 * trainer takes beside it. It decides nothing, and changes nothing in the store. */
#pragma once

#include "eviction/peak.h"
#include "kvstore/base/budget.h"
#include "kvstore/memory/shard.h"

/* Bytes of rows that came into memory. */
typedef struct row_growth {
    uint64_t added;   /* by any route */
    uint64_t loaded;  /* the part that `write` or a checkpoint brought */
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
    uint64_t *min_rows;     /* by table, this rank's part of the setting, as of the last check */
    memory_reading reading; /* the last that succeeded */
    uint64_t failed_readings;
    peak_watch peak;

    /* The store's own gross growth, never the change in free memory: that way a neighbour's
     * allocation cannot look like growth. A ring of running totals. */
    row_growth totals[LONG_GROWTH_STEPS + 1];
    uint64_t steps_seen;
    uint64_t loaded, created_by_loads; /* since open */

    /* The rates that pace a round run from the last regular check or checkpoint, so that a resumed
     * run has the same ones. */
    uint64_t ids; /* the caller adds each batch's ids */
    uint64_t marked_step, marked_ids;
    uint64_t *marked_rows;
} memory_monitor;

/* After a failure the monitor can still be freed. */
status monitor_init(memory_monitor *monitor, amount limit, uint32_t ranks);
void monitor_free(memory_monitor *monitor);

/* Call this when the policy has changed. */
void monitor_set_policy(memory_monitor *monitor, amount limit, uint32_t ranks);

/* Falls back on the last reading, with a warning: a check must go on whatever happens. */
const memory_reading *monitor_read(memory_monitor *monitor);

/* The same, but it returns false in place of a warning. */
bool monitor_try_read(memory_monitor *monitor);

/* The most that the store can come to hold. */
int64_t monitor_budget(const memory_monitor *monitor);

uint64_t monitor_store_bytes(const memory_monitor *monitor);

/* The process's use at the last reading, less the store's. */
int64_t monitor_outside_bytes(const memory_monitor *monitor);

/* The bytes of the rows in memory, by what may become of them. */
typedef struct row_holdings {
    int64_t evictable; /* in a memory round */
    int64_t min_rows;  /* only in an emergency that would otherwise fail */
    int64_t kept;
    int64_t slack;        /* the room that the slabs have to grow into */
    int64_t spilled_rows; /* not bytes: how many of the evictable rows would go to disk */
} row_holdings;

row_holdings monitor_holdings(const memory_monitor *monitor);

/* Since open. */
row_growth monitor_growth(const memory_monitor *monitor);

/* Per step, of late. A load counts only while it goes on from step to step. */
row_growth monitor_growth_per_step(const memory_monitor *monitor);

/* These go around a `write`. Pass monitor_begin_load's result to monitor_end_load. */
table_usage monitor_begin_load(memory_monitor *monitor, uint32_t table);
void monitor_end_load(memory_monitor *monitor, uint32_t table, table_usage before);

/* Call this after opening or restoring: all rows so far count as a load. */
void monitor_restart(memory_monitor *monitor);

/* Takes the step's reading, and notes its growth and its peak. */
void monitor_note_step(memory_monitor *monitor);
void monitor_mark_rates(memory_monitor *monitor);
