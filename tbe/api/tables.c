/* The calls that describe a store: its tables, its settings and its statistics. */
#include "tbe/api/call.h"

size_t ebb_table_count(const ebb_store *store)
{
    return store ? store->config.table_count : 0;
}

size_t ebb_feature_count(const ebb_store *store)
{
    return store ? store->config.feature_count : 0;
}

static status check_index(size_t index, size_t count, const char *things)
{
    if (index < count) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "index %zu is out of range: there are %zu %s", index,
                count, things);
}

ebb_status ebb_table_at(ebb_store *store, size_t index, ebb_table_info *info)
{
    API_TRY(check_index(index, ebb_table_count(store), "tables"));
    API_TRY(api_enter(store, "table_at", ACCESS_SHARED));
    const table_settings *table = &store->config.tables[index];
    ebb_table_info filled = {.name = table->name,
                             .dim = table->shape.dim,
                             .state_dim = table->shape.state_floats +
                                          optimizer_is_rowwise(table->optimizer.type),
                             .dtype = (ebb_dtype)table->shape.type,
                             .lr = store->learning_rates[index]};
    return api_leave(store, EXPORT(info, &filled, "info"));
}

ebb_status ebb_feature_at(ebb_store *store, size_t index, ebb_feature_info *info)
{
    API_TRY(check_index(index, ebb_feature_count(store), "features"));
    const feature_settings *feature = &store->config.features[index];
    const table_settings *table = &store->config.tables[feature->table];
    ebb_feature_info filled = {.name = feature->name,
                               .table = table->name,
                               .dim = table->shape.dim,
                               .pooling = (ebb_pooling)feature->pool};
    return (ebb_status)EXPORT(info, &filled, "info");
}

ebb_status ebb_describe(ebb_store *store, char **json)
{
    API_TRY(require(store, "the store"));
    API_TRY(require(json, "json"));
    return (ebb_status)settings_describe(&store->config, DESCRIBE_ALL, json);
}

ebb_status ebb_owner(const ebb_store *store, const uint64_t *ids, size_t count, int32_t *ranks)
{
    API_TRY(require(store, "the store"));
    API_TRY(require_ids(ids, count));
    if (count) API_TRY(require(ranks, "ranks"));
    for (size_t i = 0; i < count; i++)
        ranks[i] = (int32_t)hash_owner(hash_of_id(ids[i]), store->comm.ranks);
    return EBB_OK;
}

ebb_status ebb_stats(ebb_store *store, ebb_store_stats *stats)
{
    API_TRY(api_enter(store, "stats", ACCESS_EXCLUSIVE));
    const evictor *eviction = &store->eviction;
    const memory_reading *reading = monitor_read(&store->monitor);
    ebb_store_stats filled = {
        .step = store->shard.now.step - 1,
        .rank = (int)store->comm.rank,
        .world_size = (int)store->comm.ranks,
        .store_bytes = monitor_store_bytes(&store->monitor),
        .free_bytes = (uint64_t)MAX(reading_free(reading), 0),
        .total_bytes = (uint64_t)reading_total(reading),
        .disk_bytes = tier_disk_bytes(store->shard.cold),
        .open_batches = store->bags->open_batches(store->bags),
        .checks = eviction->checks,
        .rounds = eviction->rounds,
        .emergencies = store->room.emergencies,
        .round_active = eviction->active,
        .history_len = MIN(eviction->rounds, HISTORY_ROUNDS),
        .disk_wait_seconds = tier_measure(store->shard.cold).wait_seconds,
        .rank_wait_seconds = store->comm.wait_seconds,
        .eviction_seconds = eviction->seconds,
    };
    return api_leave(store, EXPORT(stats, &filled, "stats"));
}

static status table_stats(const ebb_store *store, const char *name, ebb_table_stats *stats)
{
    uint32_t index;
    TRY(store_find_table(store, name, &index));
    const row_table *table = &store->shard.tables[index];
    const table_counters *counters = &table->counters;
    ebb_table_stats filled = {.rows_in_memory = table_rows(table),
                              .row_bytes = table_row_bytes(table),
                              .inserts = counters->inserts,
                              .device_hits = counters->device_hits,
                              .memory_hits = counters->memory_hits,
                              .disk_reads = counters->disk_reads,
                              .unknown = counters->unknown,
                              .spilled = counters->spilled,
                              .dropped = counters->dropped};
    return EXPORT(stats, &filled, "stats");
}

ebb_status ebb_stats_table(ebb_store *store, const char *table, ebb_table_stats *stats)
{
    API_TRY(api_enter(store, "stats", ACCESS_EXCLUSIVE));
    return api_leave(store, table_stats(store, table, stats));
}

static status round_stats(const evictor *eviction, size_t index, ebb_round_stats *stats)
{
    TRY(check_index(index, MIN(eviction->rounds, HISTORY_ROUNDS), "rounds in the history"));
    round_report report = evictor_report(eviction, index);
    ebb_round_stats filled = {.triggers = report.triggers,
                              .cause_rank = report.cause_rank,
                              .start_step = report.start_step,
                              .end_step = report.end_step,
                              .rows = report.rows,
                              .bytes_freed = report.bytes_freed};
    return EXPORT(stats, &filled, "stats");
}

ebb_status ebb_stats_round(ebb_store *store, size_t index, ebb_round_stats *stats)
{
    API_TRY(api_enter(store, "stats", ACCESS_SHARED));
    return api_leave(store, round_stats(&store->eviction, index, stats));
}
