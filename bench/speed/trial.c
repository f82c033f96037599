#include "bench/speed/trial.h"

#include "bench/base/ranks.h"

static status add_table(ebb_store *store, size_t index, row_traffic *sum)
{
    ebb_table_info table = {.size = sizeof table};
    ebb_table_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_table_at(store, index, &table));
    TRY_EBB(ebb_stats_table(store, table.name, &stats));
    row_shape shape = {table.dim, (dtype)table.dtype, table.state_dim};
    size_t row_bytes = shape_packed_bytes(&shape) + shape_state_bytes(&shape);
    sum->hits += (double)(stats.device_hits + stats.memory_hits);
    sum->disk_reads += (double)stats.disk_reads;
    sum->inserts += (double)stats.inserts;
    sum->read_bytes += (double)(stats.disk_reads * row_bytes);
    return STATUS_OK;
}

status row_traffic_read(const store_engine *store, row_traffic *now)
{
    ebb_store *handle = store->opened.store;
    row_traffic mine = {0};
    for (size_t index = 0; index < ebb_table_count(handle); index++)
        TRY(add_table(handle, index, &mine));
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(handle, &stats));
    now->hits = ranks_sum(mine.hits);
    now->disk_reads = ranks_sum(mine.disk_reads);
    now->inserts = ranks_sum(mine.inserts);
    now->read_bytes = ranks_sum(mine.read_bytes);
    now->written_bytes = ranks_sum((double)stats.disk_written_bytes);
    now->rounds = ranks_max((double)stats.rounds);
    now->emergencies = ranks_sum((double)stats.emergencies);
    return STATUS_OK;
}

status row_traffic_since(const store_engine *store, row_traffic *reading)
{
    row_traffic now;
    TRY(row_traffic_read(store, &now));
    *reading = (row_traffic){.hits = now.hits - reading->hits,
                             .disk_reads = now.disk_reads - reading->disk_reads,
                             .inserts = now.inserts - reading->inserts,
                             .read_bytes = now.read_bytes - reading->read_bytes,
                             .written_bytes = now.written_bytes - reading->written_bytes,
                             .rounds = now.rounds - reading->rounds,
                             .emergencies = now.emergencies - reading->emergencies};
    return STATUS_OK;
}

static status measure(store_engine *store, timeline *line, const trial_options *options,
                      trial *result)
{
    const workload *load = store->load;
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(store->opened.store, &stats));
    if (ranks_max(2 * options->needed_bytes > (double)stats.free_bytes) > 0) return STATUS_OK;
    store->prefetch = options->prefetch;
    TRY(timeline_init(line, load->steps, 1));
    TRY(store_engine_fill(store));
    TRY(store_engine_run_untimed(store, load->warmup));
    row_traffic *traffic = &result->traffic;
    TRY(row_traffic_read(store, traffic));
    double evictions = traffic->rounds + traffic->emergencies;
    while (line->count < load->steps) TRY(timeline_step(line, store));
    TRY(row_traffic_since(store, traffic));
    result->evicted = evictions + traffic->rounds + traffic->emergencies > 0;
    result->seconds = timeline_summary(line, 0, line->count, ALL_STEPS);
    result->seconds.mean = ranks_max(result->seconds.mean);
    result->empty_resident = ranks_max((double)store->empty_resident);
    result->resident = ranks_max((double)line->residents[0]);
    result->ran = true;
    return STATUS_OK;
}

status trial_run(const workload *load, const common_options *common, const trial_options *options,
                 trial *result)
{
    *result = (trial){0};
    store_engine store = {0};
    timeline line = {0};
    alloc_purge(); /* what an earlier store left would count against this one's limit */
    status outcome = store_engine_open_empty(&store, load, common, options->device, NULL);
    if (outcome == STATUS_OK) outcome = measure(&store, &line, options, result);
    timeline_free(&line);
    return store_engine_close(&store, outcome);
}
