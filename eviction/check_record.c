#include "eviction/check_record.h"

#include "eviction/min_free.h"

void record_fill(const memory_monitor *monitor, uint32_t table_scale, rank_record *rank,
                 table_record *tables)
{
    const row_shard *shard = monitor->shard;
    uint64_t steps = MAX(monitor->now->step - monitor->marked_step, 1);
    row_holdings held = monitor_holdings(monitor);
    *rank = (rank_record){0};
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        table_usage table = shard_table_usage(shard, t);
        uint64_t added = table.rows_added - monitor->marked_rows[t];
        tables[t] = (table_record){
            .rows = (int64_t)(table.rows * table_scale),
            .growth_rows = (int64_t)(divide_up(added, steps) * table_scale),
            .growth_bytes = (int64_t)(table.row_bytes / MAX(table.rows, 1) * added / steps)};
        rank->rows += (int64_t)table.rows;
    }
    /* Write buffers drain, and new rows fill the slabs' slack first: neither calls for eviction. */
    const memory_reading *reading = &monitor->reading;
    int64_t in_flight = (int64_t)shard_disk_usage(shard).in_flight_bytes;
    min_free kept = min_free_bytes(monitor, false);
    int64_t change = in_flight + held.slack - kept.disk;
    rank->shared_free = reading->shared_free + change;
    rank->limit_free =
        reading->limit == INT64_MAX ? INT64_MAX : reading->limit_free + change - kept.code;
    rank->pool = reading->pool;
    rank->total = reading_total(reading);
    rank->share = reading_share(reading);
    rank->peak_bytes = kept.peak;
    rank->store_bytes = (int64_t)monitor_store_bytes(monitor) - in_flight;
    rank->evictable_bytes = held.evictable;
    rank->growth_bytes = (int64_t)monitor_growth_per_step(monitor).added;
    rank->ids_per_step = (int64_t)((monitor->ids - monitor->marked_ids) / steps);
    rank->second = monitor->now->second;
}
