/* Statistics, as structs. stats_text.c prints them.
 *
 * These calls share the store's lock with lookups, and read files only once they have let it go. */
#include "tbe/api/call.h"
#include "tbe/checkpoint/save.h"

#include <sys/statvfs.h>

_Static_assert((int)EBB_ROUND_TABLES == (int)ROUND_TABLES, "a round names that many tables");

static void fill_rounds(const round_history *history, ebb_store_stats *filled)
{
    filled->rounds = history->rounds;
    filled->history_len = history_length(history);
    filled->eviction_seconds = history->seconds;
    _Static_assert(COUNT_OF(filled->rounds_by_trigger) >= TRIGGER_KINDS,
                   "each trigger has a place");
    memcpy(filled->rounds_by_trigger, history->by_trigger, sizeof history->by_trigger);
}

static void fill_trainer(const store_trainer *trainer, const disk_usage *disk,
                         ebb_store_stats *filled)
{
    uint64_t kept_bytes = trainer->database.checkpoint_bytes;
    filled->checks = trainer->eviction.checks;
    filled->round_active = trainer->eviction.active;
    filled->disk_checkpoint_bytes = kept_bytes - MIN(disk->shared_bytes, kept_bytes);
    filled->disk_growth = disk_watch_growth(&trainer->disk, disk);
    filled->disk_limit_bytes = (uint64_t)trainer->disk.limit->value;
}

static ebb_store_stats read_under_lock(const ebb_store *store)
{
    const training_progress *progress = &store->progress;
    disk_usage disk = shard_disk_usage(store->parts.shard);
    ebb_store_stats filled = {
        .step = progress->now.step - 1,
        .rank = (int)store->comm.rank,
        .world_size = (int)store->comm.ranks,
        .store_bytes = monitor_store_bytes(&store->monitor),
        .disk_bytes = disk.file_bytes,
        .open_batches = store->engine->open_count,
        .emergencies = store->room.emergencies,
        .disk_wait_seconds = disk.wait_seconds,
        .rank_wait_seconds = store->comm.wait_seconds,
        .disk_live_bytes = disk.live_bytes,
        .disk_written_bytes = disk.written_bytes,
        .disk_spilled_bytes = disk.spilled_bytes,
        .disk_forgotten_rows = disk.forgotten_rows,
        .clock = progress->clock_origin + progress->now.second,
        .seconds_in_calls = (double)store->nanoseconds_in_calls * 1e-9,
        .emergency_seconds = store->room.emergency_seconds,
        .growth_bytes = monitor_growth_per_step(&store->monitor).added,
    };
    fill_rounds(&store->room.history, &filled);
    if (store->engine->calls->add_stats) store->engine->calls->add_stats(store->engine, &filled);
    if (store->trainer) fill_trainer(store->trainer, &disk, &filled);
    return filled;
}

ebb_status ebb_stats(ebb_store *store, ebb_store_stats *stats)
{
    API_TRY(api_enter(store, "stats", ACCESS_WATCHER));
    ebb_store_stats filled = read_under_lock(store);
    filled.checkpoint_active = store->saver && saver_is_active(store->saver);
    memory_reading reading = store->monitor.reading, fresh;
    int64_t limit = store->monitor.limit;
    peak_watch peak = store->monitor.peak;
    file_path scratch = store->trainer ? store->trainer->database.scratch.path : (file_path){""};
    api_leave(store, STATUS_OK);

    if (meminfo_read(store->memory, limit, &fresh) == STATUS_OK) reading = fresh;
    filled.free_bytes = (uint64_t)MAX(reading_free(&reading), 0);
    filled.total_bytes = (uint64_t)reading_total(&reading);
    filled.peak_bytes =
        (uint64_t)peak_ahead(&peak, reading.process.resident - (int64_t)filled.store_bytes);
    struct statvfs system;
    if (statvfs(scratch.chars, &system) == 0)
        filled.disk_free_bytes = (uint64_t)system.f_bavail * system.f_frsize;
    filled.disk_seconds_until_full = seconds_until_full(
        filled.disk_growth, filled.disk_bytes, filled.disk_free_bytes, filled.disk_limit_bytes);
    return (ebb_status)EXPORT(stats, &filled, "stats");
}

#define COUNTER(name) __atomic_load_n(&counters->name, __ATOMIC_RELAXED)

static status table_stats(const ebb_store *store, const char *name, ebb_table_stats *stats)
{
    uint32_t index;
    TRY(catalog_find_table(&store->catalog, name, &index));
    table_usage usage = shard_table_usage(store->parts.shard, index);
    const table_counters *counters = shard_counters(store->parts.shard, index);
    disk_rows disk = shard_disk_rows(store->parts.shard, index);
    ebb_table_stats filled = {.rows_in_memory = usage.rows,
                              .row_bytes = usage.row_bytes,
                              .inserts = COUNTER(inserts),
                              .device_hits = COUNTER(device_hits),
                              .memory_hits = COUNTER(memory_hits),
                              .disk_reads = COUNTER(disk_reads),
                              .unknown = COUNTER(unknown),
                              .spilled = COUNTER(spilled),
                              .dropped = COUNTER(dropped),
                              .rows_on_disk = disk.only_on_disk,
                              .expired = COUNTER(expired) + disk.expired,
                              .added_bytes = usage.bytes_added,
                              .rounds_caused = store->room.history.by_table[index],
                              .rows_unadmitted = usage.rows_unadmitted,
                              .zero_reads = COUNTER(zero_reads),
                              .lr = store->progress.learning_rates[index],
                              .update_norm = sqrt(store->engine->update_norms[index].mean_square)};
    return EXPORT(stats, &filled, "stats");
}

ebb_status ebb_stats_table(ebb_store *store, const char *table, ebb_table_stats *stats)
{
    API_TRY(api_enter(store, "stats", ACCESS_WATCHER));
    return api_leave(store, table_stats(store, table, stats));
}

static status round_stats(const ebb_store *store, size_t index, ebb_round_stats *stats)
{
    const round_history *history = &store->room.history;
    TRY(check_index(index, history_length(history), "rounds in the history"));
    const round_report *report = history_at(history, index);
    ebb_round_stats filled = {.triggers = report->triggers,
                              .cause_rank = report->cause_rank,
                              .start_step = report->start_step,
                              .end_step = report->end_step,
                              .rows = report->rows,
                              .bytes_freed = report->bytes_freed,
                              .time = report->time,
                              .duration = report->duration,
                              .seconds = report->seconds_at_work,
                              .table_count = report->table_count};
    for (uint32_t i = 0; i < MIN(report->table_count, ROUND_TABLES); i++)
        filled.tables[i] = store->catalog.table_names[report->tables[i]];
    return EXPORT(stats, &filled, "stats");
}

ebb_status ebb_stats_round(ebb_store *store, size_t index, ebb_round_stats *stats)
{
    API_TRY(api_enter(store, "stats", ACCESS_WATCHER));
    return api_leave(store, round_stats(store, index, stats));
}
