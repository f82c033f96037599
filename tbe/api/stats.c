/* Statistics, as structs. stats_text.c prints them. */
#include "tbe/api/call.h"

/* A reader has no checks or rounds. */
static const evictor *evictor_of(const ebb_store *store)
{
    static const evictor none;
    return store->trainer ? &store->trainer->eviction : &none;
}

ebb_status ebb_stats(ebb_store *store, ebb_store_stats *stats)
{
    API_TRY(api_enter(store, "stats", ACCESS_EXCLUSIVE));
    const evictor *eviction = evictor_of(store);
    const memory_reading *reading = monitor_read(&store->monitor);
    disk_usage disk = shard_disk_usage(store->parts.shard);
    const live_database *database = store->trainer ? &store->trainer->database : NULL;
    uint64_t kept_bytes = database ? database->checkpoint_bytes : 0;
    ebb_store_stats filled = {
        .step = store->progress.now.step - 1,
        .rank = (int)store->comm.rank,
        .world_size = (int)store->comm.ranks,
        .store_bytes = monitor_store_bytes(&store->monitor),
        .free_bytes = (uint64_t)MAX(reading_free(reading), 0),
        .total_bytes = (uint64_t)reading_total(reading),
        .disk_bytes = disk.file_bytes,
        .open_batches = store->engine->open_count,
        .checks = eviction->checks,
        .rounds = eviction->rounds,
        .emergencies = store->room.emergencies,
        .round_active = eviction->active,
        .history_len = MIN(eviction->rounds, HISTORY_ROUNDS),
        .disk_wait_seconds = disk.wait_seconds,
        .rank_wait_seconds = store->comm.wait_seconds,
        .eviction_seconds = eviction->seconds,
        .disk_live_bytes = disk.live_bytes,
        .disk_checkpoint_bytes = kept_bytes - MIN(disk.shared_bytes, kept_bytes),
        .disk_free_bytes = database ? database_free_bytes(database) : 0,
        .disk_written_bytes = disk.written_bytes,
        .disk_spilled_bytes = disk.spilled_bytes,
        .disk_forgotten_rows = disk.forgotten_rows,
    };
    return api_leave(store, EXPORT(stats, &filled, "stats"));
}

static status table_stats(const ebb_store *store, const char *name, ebb_table_stats *stats)
{
    uint32_t index;
    TRY(catalog_find_table(&store->catalog, name, &index));
    table_usage usage = shard_table_usage(store->parts.shard, index);
    const table_counters *counters = shard_counters(store->parts.shard, index);
    disk_rows disk = shard_disk_rows(store->parts.shard, index);
    ebb_table_stats filled = {.rows_in_memory = usage.rows,
                              .row_bytes = usage.row_bytes,
                              .inserts = counters->inserts,
                              .device_hits = counters->device_hits,
                              .memory_hits = counters->memory_hits,
                              .disk_reads = counters->disk_reads,
                              .unknown = counters->unknown,
                              .spilled = counters->spilled,
                              .dropped = counters->dropped,
                              .rows_on_disk = disk.only_on_disk,
                              .expired = counters->expired + disk.expired};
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
    return api_leave(store, round_stats(evictor_of(store), index, stats));
}
