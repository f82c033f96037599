#include "eviction/monitor.h"

#include "eviction/decide.h"
#include "kvstore/base/log.h"

#include <stdlib.h>

status gauge_init(memory_gauge *gauge, amount limit)
{
    TRY(ALLOC(gauge->marked_rows, gauge->shard->table_count));
    TRY(meminfo_read(gauge->source, 0, &gauge->reading));
    gauge->limit = amount_bytes(limit, gauge->reading.shared_total);
    return meminfo_read(gauge->source, gauge->limit, &gauge->reading);
}

void gauge_free(memory_gauge *gauge)
{
    free(gauge->marked_rows);
}

const memory_reading *gauge_read(memory_gauge *gauge)
{
    memory_reading fresh;
    if (meminfo_read(gauge->source, gauge->limit, &fresh) == STATUS_OK)
        gauge->reading = fresh;
    else if (log_is_due(&gauge->failed_readings))
        log_line(LOG_WARNING, "using an old reading of free memory: %s", status_message());
    return &gauge->reading;
}

int64_t gauge_share(const memory_gauge *gauge)
{
    return MIN(gauge->reading.limit, gauge->reading.shared_total / gauge->host_ranks);
}

int64_t gauge_budget(const memory_gauge *gauge)
{
    int64_t share = gauge_share(gauge);
    if (!gauge->policy->mem_util.on) return share;
    return MIN(share, mem_util_levels(gauge->policy, share).threshold);
}

uint64_t gauge_store_bytes(const memory_gauge *gauge)
{
    const row_shard *shard = gauge->shard;
    uint64_t bytes = tier_measure(shard->cold).memory_bytes;
    if (gauge->hooks.buffer_bytes) bytes += gauge->hooks.buffer_bytes(gauge->hooks.context);
    for (uint32_t t = 0; t < shard->table_count; t++) bytes += table_bytes(&shard->tables[t]);
    return bytes;
}

uint64_t gauge_evictable_bytes(const memory_gauge *gauge)
{
    uint64_t bytes = 0;
    for (uint32_t t = 0; t < gauge->shard->table_count; t++)
        if (gauge->tables[t].action != ACTION_KEEP)
            bytes += table_row_bytes(&gauge->shard->tables[t]);
    return bytes;
}

int64_t gauge_first_spill_cost(const memory_gauge *gauge)
{
    if (!tier_is_empty(gauge->shard->cold) || !gauge_evictable_bytes(gauge)) return 0;
    return MIN((int64_t)(8 * MIB), reading_total(&gauge->reading) / 8);
}

row_growth gauge_growth(const memory_gauge *gauge)
{
    row_growth total = {0};
    for (uint32_t t = 0; t < gauge->shard->table_count; t++) {
        const row_table *table = &gauge->shard->tables[t];
        total.added += table->bytes_added;
        total.created += table->counters.inserts * row_set_row_bytes(&table->sets[SET_ADMITTED]);
    }
    return total;
}

row_growth gauge_growth_per_step(const memory_gauge *gauge)
{
    uint64_t steps = MIN(gauge->steps_seen, GROWTH_WINDOW);
    if (!steps) return (row_growth){0};
    row_growth last = gauge->totals[gauge->steps_seen % COUNT_OF(gauge->totals)];
    row_growth first = gauge->totals[(gauge->steps_seen - steps) % COUNT_OF(gauge->totals)];
    return (row_growth){divide_up(last.added - first.added, steps),
                        divide_up(last.created - first.created, steps)};
}

void gauge_restart(memory_gauge *gauge)
{
    gauge->steps_seen = 0;
    gauge->totals[0] = gauge_growth(gauge);
    gauge_mark_rates(gauge);
}

void gauge_note_step(memory_gauge *gauge)
{
    gauge->totals[++gauge->steps_seen % COUNT_OF(gauge->totals)] = gauge_growth(gauge);
}

void gauge_mark_rates(memory_gauge *gauge)
{
    gauge->marked_step = gauge->shard->now.step;
    gauge->marked_ids = gauge->ids;
    for (uint32_t t = 0; t < gauge->shard->table_count; t++)
        gauge->marked_rows[t] = gauge->shard->tables[t].rows_added;
}

void gauge_fill_record(memory_gauge *gauge, const eviction_round *running, uint32_t table_scale,
                       rank_record *rank, table_record *tables)
{
    const row_shard *shard = gauge->shard;
    uint64_t steps = MAX(shard->now.step - gauge->marked_step, 1);
    int64_t in_flight = (int64_t)tier_measure(shard->cold).in_flight_bytes;
    int64_t slack = 0;
    *rank = (rank_record){0};
    for (uint32_t t = 0; t < shard->table_count; t++) {
        const row_table *table = &shard->tables[t];
        uint64_t rows = table_rows(table);
        uint64_t owed = running ? round_owed_rows(running, t) : 0;
        uint64_t added = divide_up(table->rows_added - gauge->marked_rows[t], steps);
        tables[t] = (table_record){(int64_t)(rows * table_scale), (int64_t)(owed * table_scale),
                                   (int64_t)(added * table_scale)};
        rank->rows += (int64_t)rows;
        if (owed) rank->owed_bytes += (int64_t)(table_row_bytes(table) / rows * owed);
        slack += (int64_t)table_bytes(table) - (int64_t)table_row_bytes(table);
    }
    /* Write buffers drain, and new rows fill the slabs' slack first: neither calls for eviction. */
    const memory_reading *reading = gauge_read(gauge);
    int64_t in_passing = in_flight + slack - gauge_first_spill_cost(gauge);
    rank->shared_free = reading->shared_free + in_passing;
    rank->limit_free = gauge->limit ? reading->limit_free + in_passing : INT64_MAX;
    rank->pool = reading->pool;
    rank->total = reading_total(reading);
    rank->share = gauge_share(gauge);
    rank->store_bytes = (int64_t)gauge_store_bytes(gauge) - in_flight;
    rank->evictable_bytes = (int64_t)gauge_evictable_bytes(gauge);
    rank->growth_bytes = (int64_t)gauge_growth_per_step(gauge).added;
    rank->ids_per_step = (int64_t)((gauge->ids - gauge->marked_ids) / steps);
    rank->second = shard->now.second;
}

status gauge_shed_buffers(memory_gauge *gauge)
{
    if (gauge->hooks.release_buffers) gauge->hooks.release_buffers(gauge->hooks.context);
    status result = tier_drain(gauge->shard->cold);
    alloc_purge();
    return result;
}
