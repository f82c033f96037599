#include "eviction/monitor.h"

#include "kvstore/base/log.h"

#include <stdlib.h>

status monitor_init(memory_monitor *monitor, amount limit, uint32_t ranks)
{
    uint32_t table_count = shard_table_count(monitor->shard);
    TRY(ALLOC(monitor->marked_rows, table_count));
    TRY(ALLOC(monitor->min_rows, table_count));
    TRY(peak_init(&monitor->peak, monitor->source));
    TRY(meminfo_read(monitor->source, 0, &monitor->reading));
    monitor_set_policy(monitor, limit, ranks);
    return meminfo_read(monitor->source, monitor->limit, &monitor->reading);
}

void monitor_free(memory_monitor *monitor)
{
    peak_free(&monitor->peak);
    free(monitor->min_rows);
    free(monitor->marked_rows);
}

void monitor_set_policy(memory_monitor *monitor, amount limit, uint32_t ranks)
{
    monitor->limit = amount_bytes(limit, monitor->reading.shared_total);
    monitor_read(monitor);
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++)
        monitor->min_rows[t] = divide_up(monitor->tables[t].min_rows, ranks);
}

/* ---- Memory ---- */

bool monitor_try_read(memory_monitor *monitor)
{
    memory_reading fresh;
    if (meminfo_read(monitor->source, monitor->limit, &fresh) != STATUS_OK) return false;
    monitor->reading = fresh;
    return true;
}

const memory_reading *monitor_read(memory_monitor *monitor)
{
    if (!monitor_try_read(monitor) && log_is_due(&monitor->failed_readings))
        log_line(LOG_WARNING, "using an old reading of free memory: %s", status_message());
    return &monitor->reading;
}

int64_t monitor_budget(const memory_monitor *monitor)
{
    int64_t share = reading_share(&monitor->reading);
    if (!monitor->policy->mem_util.on) return share;
    return MIN(share, mem_util_levels(monitor->policy, share).threshold);
}

uint64_t monitor_store_bytes(const memory_monitor *monitor)
{
    const row_shard *shard = monitor->shard;
    uint64_t bytes = shard_disk_usage(shard).memory_bytes;
    bytes += monitor->engine_bytes(monitor->engine, false);
    for (uint32_t t = 0; t < shard_table_count(shard); t++)
        bytes += shard_table_usage(shard, t).slab_bytes + BYTES_PER_TABLE;
    return bytes;
}

int64_t monitor_outside_bytes(const memory_monitor *monitor)
{
    return monitor->reading.process.resident - (int64_t)monitor_store_bytes(monitor);
}

row_holdings monitor_holdings(const memory_monitor *monitor)
{
    row_holdings held = {0};
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++) {
        table_usage table = shard_table_usage(monitor->shard, t);
        held.slack += (int64_t)table.slab_bytes - (int64_t)table.row_bytes;
        if (monitor->tables[t].action == ACTION_KEEP || !table.rows) {
            held.kept += (int64_t)table.row_bytes;
            continue;
        }
        uint64_t free_to_go = table.rows - MIN(monitor->min_rows[t], table.rows);
        int64_t evictable =
            (int64_t)((double)table.row_bytes * (double)free_to_go / (double)table.rows);
        held.evictable += evictable;
        held.min_rows += (int64_t)table.row_bytes - evictable;
        if (!monitor->tables[t].drops_for_memory) held.spilled_rows += (int64_t)free_to_go;
    }
    return held;
}

/* ---- Growth ---- */

row_growth monitor_growth(const memory_monitor *monitor)
{
    row_growth total = {.loaded = monitor->loaded};
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++) {
        table_usage table = shard_table_usage(monitor->shard, t);
        total.added += table.bytes_added;
        total.created += table.bytes_created;
    }
    total.created -= MIN(monitor->created_by_loads, total.created);
    return total;
}

/* The mean of the last steps, with the loads left out of `added`. */
static row_growth mean_growth(const memory_monitor *monitor, uint64_t steps)
{
    steps = MIN(steps, monitor->steps_seen);
    if (!steps) return (row_growth){0};
    row_growth last = monitor->totals[monitor->steps_seen % COUNT_OF(monitor->totals)];
    row_growth first = monitor->totals[(monitor->steps_seen - steps) % COUNT_OF(monitor->totals)];
    uint64_t loaded = last.loaded - first.loaded;
    return (row_growth){divide_up(last.added - first.added - loaded, steps), loaded / steps,
                        divide_up(last.created - first.created, steps)};
}

row_growth monitor_growth_per_step(const memory_monitor *monitor)
{
    row_growth last = mean_growth(monitor, 1), recent = mean_growth(monitor, SHORT_GROWTH_STEPS);
    row_growth growth = mean_growth(monitor, LONG_GROWTH_STEPS);
    uint64_t loaded_before = SHORT_GROWTH_STEPS * recent.loaded;
    loaded_before -= MIN(last.loaded, loaded_before);
    growth.loaded = monitor->steps_seen < SHORT_GROWTH_STEPS ? 0 : MIN(last.loaded, loaded_before);
    growth.added = MAX(growth.added, recent.added) + growth.loaded;
    growth.created = MAX(growth.created, recent.created);
    return growth;
}

table_usage monitor_begin_load(memory_monitor *monitor, uint32_t table)
{
    /* The caller's arrays are no part of the trainer's steps. */
    if (monitor->peak.watching) peak_pause(&monitor->peak, (int64_t)monitor_store_bytes(monitor));
    return shard_table_usage(monitor->shard, table);
}

void monitor_end_load(memory_monitor *monitor, uint32_t table, table_usage before)
{
    table_usage after = shard_table_usage(monitor->shard, table);
    monitor->loaded += after.bytes_added - before.bytes_added;
    monitor->created_by_loads += after.bytes_created - before.bytes_created;
}

void monitor_restart(memory_monitor *monitor)
{
    monitor->steps_seen = 0;
    monitor->loaded = monitor_growth(monitor).added;
    monitor->totals[0] = monitor_growth(monitor);
    monitor->peak.watching = false;
    monitor_mark_rates(monitor);
}

void monitor_note_step(memory_monitor *monitor)
{
    monitor->totals[++monitor->steps_seen % COUNT_OF(monitor->totals)] = monitor_growth(monitor);
    const memory_reading *reading = monitor_read(monitor);
    peak_end_step(&monitor->peak, (int64_t)monitor_store_bytes(monitor), reading,
                  free_mem_levels(monitor->policy, reading_total(reading)));
}

void monitor_mark_rates(memory_monitor *monitor)
{
    monitor->marked_step = monitor->now->step;
    monitor->marked_ids = monitor->ids;
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++)
        monitor->marked_rows[t] = shard_table_usage(monitor->shard, t).rows_added;
}
