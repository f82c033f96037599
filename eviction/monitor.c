#include "eviction/monitor.h"

#include "eviction/decide.h"
#include "kvstore/base/log.h"

#include <stdlib.h>

status monitor_init(memory_monitor *monitor, amount limit)
{
    TRY(ALLOC(monitor->marked_rows, shard_table_count(monitor->shard)));
    TRY(meminfo_read(monitor->source, 0, &monitor->reading));
    monitor->limit = amount_bytes(limit, monitor->reading.shared_total);
    return meminfo_read(monitor->source, monitor->limit, &monitor->reading);
}

void monitor_free(memory_monitor *monitor)
{
    free(monitor->marked_rows);
}

void monitor_set_limit(memory_monitor *monitor, amount limit)
{
    monitor->limit = amount_bytes(limit, monitor->reading.shared_total);
    monitor_read(monitor);
}

const memory_reading *monitor_read(memory_monitor *monitor)
{
    memory_reading fresh;
    if (meminfo_read(monitor->source, monitor->limit, &fresh) == STATUS_OK)
        monitor->reading = fresh;
    else if (log_is_due(&monitor->failed_readings))
        log_line(LOG_WARNING, "using an old reading of free memory: %s", status_message());
    return &monitor->reading;
}

int64_t monitor_share(const memory_monitor *monitor)
{
    return MIN(monitor->reading.limit, monitor->reading.shared_total / monitor->host_ranks);
}

int64_t monitor_budget(const memory_monitor *monitor)
{
    int64_t share = monitor_share(monitor);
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
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++)
        if (monitor->tables[t].action != ACTION_KEEP)
            bytes += shard_table_usage(monitor->shard, t).row_bytes;
    return bytes;
}

int64_t monitor_first_spill_cost(const memory_monitor *monitor)
{
    if (shard_uses_disk(monitor->shard) || !monitor_evictable_bytes(monitor)) return 0;
    return MIN((int64_t)(8 * MIB), reading_total(&monitor->reading) / 8);
}

row_growth monitor_growth(const memory_monitor *monitor)
{
    row_growth total = {0};
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++) {
        table_usage table = shard_table_usage(monitor->shard, t);
        total.added += table.bytes_added;
        total.created += table.bytes_created;
    }
    return total;
}

row_growth monitor_growth_per_step(const memory_monitor *monitor)
{
    uint64_t steps = MIN(monitor->steps_seen, GROWTH_WINDOW);
    if (!steps) return (row_growth){0};
    row_growth last = monitor->totals[monitor->steps_seen % COUNT_OF(monitor->totals)];
    row_growth first = monitor->totals[(monitor->steps_seen - steps) % COUNT_OF(monitor->totals)];
    return (row_growth){divide_up(last.added - first.added, steps),
                        divide_up(last.created - first.created, steps)};
}

void monitor_restart(memory_monitor *monitor)
{
    monitor->steps_seen = 0;
    monitor->totals[0] = monitor_growth(monitor);
    monitor_mark_rates(monitor);
}

void monitor_note_step(memory_monitor *monitor)
{
    monitor->totals[++monitor->steps_seen % COUNT_OF(monitor->totals)] = monitor_growth(monitor);
}

void monitor_mark_rates(memory_monitor *monitor)
{
    monitor->marked_step = monitor->now->step;
    monitor->marked_ids = monitor->ids;
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++)
        monitor->marked_rows[t] = shard_table_usage(monitor->shard, t).rows_added;
}

void monitor_fill_record(memory_monitor *monitor, const eviction_round *running,
                         uint32_t table_scale, rank_record *rank, table_record *tables)
{
    const row_shard *shard = monitor->shard;
    uint64_t steps = MAX(monitor->now->step - monitor->marked_step, 1);
    int64_t in_flight = (int64_t)shard_disk_usage(shard).in_flight_bytes;
    int64_t slack = 0;
    *rank = (rank_record){0};
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        table_usage table = shard_table_usage(shard, t);
        uint64_t rows = table.rows;
        uint64_t owed = running ? round_owed_rows(running, t) : 0;
        uint64_t added = divide_up(table.rows_added - monitor->marked_rows[t], steps);
        tables[t] = (table_record){(int64_t)(rows * table_scale), (int64_t)(owed * table_scale),
                                   (int64_t)(added * table_scale)};
        rank->rows += (int64_t)rows;
        if (owed) rank->owed_bytes += (int64_t)(table.row_bytes / rows * owed);
        slack += (int64_t)table.slab_bytes - (int64_t)table.row_bytes;
    }
    /* Write buffers drain, and new rows fill the slabs' slack first: neither calls for eviction. */
    const memory_reading *reading = monitor_read(monitor);
    int64_t in_passing = in_flight + slack - monitor_first_spill_cost(monitor);
    rank->shared_free = reading->shared_free + in_passing;
    rank->limit_free = monitor->limit ? reading->limit_free + in_passing : INT64_MAX;
    rank->pool = reading->pool;
    rank->total = reading_total(reading);
    rank->share = monitor_share(monitor);
    rank->store_bytes = (int64_t)monitor_store_bytes(monitor) - in_flight;
    rank->evictable_bytes = (int64_t)monitor_evictable_bytes(monitor);
    rank->growth_bytes = (int64_t)monitor_growth_per_step(monitor).added;
    rank->ids_per_step = (int64_t)((monitor->ids - monitor->marked_ids) / steps);
    rank->second = monitor->now->second;
}

status monitor_shed_buffers(memory_monitor *monitor)
{
    monitor->engine_bytes(monitor->engine, true);
    status result = shard_drain(monitor->shard);
    alloc_purge();
    return result;
}
