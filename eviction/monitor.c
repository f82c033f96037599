#include "eviction/monitor.h"

#include "eviction/decide.h"
#include "kvstore/base/log.h"

#include <stdlib.h>

/* A burst of growth keeps the checks close together, by half as much after 2,000 steps. */
static const double BURST_KEPT_PER_STEP = 0.99965;

/* The stacks and the allocator's arenas of the disk tier's threads, which are mapped but unused. */
static const int64_t THREADS_ADDRESS_SPACE = 400 * MIB;

/* RocksDB 11 maps 13 MiB for a moment to start a file, and aborts if it cannot. The writer and the
 * collector may do so at once. */
static const int64_t NEW_FILES_ADDRESS_SPACE = 26 * MIB;

static int64_t room_for_threads(const memory_reading *reading)
{
    return MIN(THREADS_ADDRESS_SPACE, reading_total(reading) / 3);
}

status monitor_init(memory_monitor *monitor, amount limit, uint32_t ranks)
{
    uint32_t table_count = shard_table_count(monitor->shard);
    TRY(ALLOC(monitor->marked_rows, table_count));
    TRY(ALLOC(monitor->floors, table_count));
    TRY(history_init(&monitor->history, table_count));
    TRY(peak_init(&monitor->peak, monitor->source));
    TRY(meminfo_read(monitor->source, 0, &monitor->reading));
    /* With no room set aside for it, a thread's arena could take all that is free at any moment. */
    if (monitor->reading.mappings_count &&
        room_for_threads(&monitor->reading) < THREADS_ADDRESS_SPACE)
        alloc_share_arenas();
    monitor_set_policy(monitor, limit, ranks);
    return meminfo_read(monitor->source, monitor->limit, &monitor->reading);
}

void monitor_free(memory_monitor *monitor)
{
    peak_free(&monitor->peak);
    history_free(&monitor->history);
    free(monitor->floors);
    free(monitor->marked_rows);
}

void monitor_set_policy(memory_monitor *monitor, amount limit, uint32_t ranks)
{
    monitor->limit = amount_bytes(limit, monitor->reading.shared_total);
    monitor_read(monitor);
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++)
        monitor->floors[t] = divide_up(monitor->tables[t].min_rows, ranks);
}

/* ---- Memory ---- */

const memory_reading *monitor_read(memory_monitor *monitor)
{
    memory_reading fresh;
    if (meminfo_read(monitor->source, monitor->limit, &fresh) == STATUS_OK)
        monitor->reading = fresh;
    else if (log_is_due(&monitor->failed_readings))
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
        bytes += shard_table_usage(shard, t).slab_bytes;
    return bytes;
}

uint64_t monitor_evictable_bytes(const memory_monitor *monitor)
{
    uint64_t bytes = 0;
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++) {
        table_usage table = shard_table_usage(monitor->shard, t);
        if (monitor->tables[t].action != ACTION_KEEP && table.rows > monitor->floors[t])
            bytes += table.row_bytes - table.row_bytes / table.rows * monitor->floors[t];
    }
    return bytes;
}

int64_t monitor_peak_ahead(const memory_monitor *monitor)
{
    if (!peak_known(&monitor->peak)) return 0;
    return peak_ahead(&monitor->peak,
                      monitor->reading.resident - (int64_t)monitor_store_bytes(monitor));
}

int64_t monitor_spill_reserve(const memory_monitor *monitor)
{
    const memory_reading *reading = &monitor->reading;
    bool started = shard_uses_disk(monitor->shard);
    if ((started && !reading->mappings_count) || !monitor_evictable_bytes(monitor)) return 0;
    if (!started && reading->mappings_count) return room_for_threads(reading);
    return MIN(started ? NEW_FILES_ADDRESS_SPACE : DISK_START_BYTES, reading_total(reading) / 6);
}

status monitor_shed_buffers(memory_monitor *monitor)
{
    monitor->engine_bytes(monitor->engine, true);
    status result = shard_drain(monitor->shard);
    alloc_purge();
    return result;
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
    /* The short mean follows the start of a burst, and the long one evens out the steps. */
    row_growth one = mean_growth(monitor, 1), two = mean_growth(monitor, 2);
    row_growth growth = mean_growth(monitor, GROWTH_WINDOW);
    uint64_t loaded_before = 2 * two.loaded - MIN(one.loaded, 2 * two.loaded);
    growth.loaded = monitor->steps_seen < 2 ? 0 : MIN(one.loaded, loaded_before);
    growth.added = MAX(growth.added, two.added) + growth.loaded;
    growth.created = MAX(growth.created, two.created);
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
    monitor->totals[0] = monitor_growth(monitor);
    monitor->peak.watching = false;
    monitor_mark_rates(monitor);
}

static void watch_peak(memory_monitor *monitor)
{
    const memory_reading *last = &monitor->reading;
    levels free_mem = free_mem_levels(monitor->policy, reading_total(last));
    peak_end_step(&monitor->peak, (int64_t)monitor_store_bytes(monitor), last,
                  reading_free(last) - free_mem.threshold / 2, 2 * free_mem.target);
}

void monitor_note_step(memory_monitor *monitor)
{
    monitor->totals[++monitor->steps_seen % COUNT_OF(monitor->totals)] = monitor_growth(monitor);
    monitor->burst = fmax(monitor->burst * BURST_KEPT_PER_STEP,
                          (double)mean_growth(monitor, GROWTH_WINDOW).added);
    watch_peak(monitor);
}

void monitor_mark_rates(memory_monitor *monitor)
{
    monitor->marked_step = monitor->now->step;
    monitor->marked_ids = monitor->ids;
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++)
        monitor->marked_rows[t] = shard_table_usage(monitor->shard, t).rows_added;
}

/* ---- The record ---- */

void monitor_fill_record(memory_monitor *monitor, uint32_t table_scale, rank_record *rank,
                         table_record *tables)
{
    const row_shard *shard = monitor->shard;
    uint64_t steps = MAX(monitor->now->step - monitor->marked_step, 1);
    int64_t in_flight = (int64_t)shard_disk_usage(shard).in_flight_bytes;
    int64_t slack = 0;
    *rank = (rank_record){0};
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        table_usage table = shard_table_usage(shard, t);
        uint64_t added = table.rows_added - monitor->marked_rows[t];
        tables[t] = (table_record){
            .rows = (int64_t)(table.rows * table_scale),
            .growth_rows = (int64_t)(divide_up(added, steps) * table_scale),
            .growth_bytes = (int64_t)(table.row_bytes / MAX(table.rows, 1) * added / steps)};
        rank->rows += (int64_t)table.rows;
        slack += (int64_t)table.slab_bytes - (int64_t)table.row_bytes;
    }
    /* Write buffers drain, and new rows fill the slabs' slack first: neither calls for eviction. */
    const memory_reading *reading = monitor_read(monitor);
    int64_t in_passing = in_flight + slack - monitor_spill_reserve(monitor);
    rank->shared_free = reading->shared_free + in_passing;
    rank->limit_free = reading->limit == INT64_MAX ? INT64_MAX : reading->limit_free + in_passing;
    rank->pool = reading->pool;
    rank->total = reading_total(reading);
    rank->share = reading_share(reading);
    rank->peak_bytes = monitor_peak_ahead(monitor);
    rank->store_bytes = (int64_t)monitor_store_bytes(monitor) - in_flight;
    rank->evictable_bytes = (int64_t)monitor_evictable_bytes(monitor);
    rank->growth_bytes = (int64_t)monitor_growth_per_step(monitor).added;
    rank->burst_bytes = (int64_t)monitor->burst;
    rank->ids_per_step = (int64_t)((monitor->ids - monitor->marked_ids) / steps);
    rank->second = monitor->now->second;
}
