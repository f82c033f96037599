/* ebb_stats_text: the statistics as JSON or as Prometheus text, from the calls of stats.c. Both
 * formats are driven by the tables below, which have one row for each statistic. */
#include "eviction/policy.h"
#include "kvstore/base/json.h"
#include "tbe/api/call.h"
#include "tbe/config/units.h"
#include "tbe/config/words.h"

#include <ebbkv.h>
#include <stdlib.h>

/* COUNT is a uint64_t, INTEGER an int, REAL a double, and FLAG a bool. TRIGGERS is a uint32_t of
 * EBB_TRIGGER_ bits, BY_TRIGGER a uint64_t for each trigger, and CAUSES a round's table names.
 * TABLES and HISTORY mark where the JSON nests the other structs. */
typedef enum stat_type {
    COUNT,
    INTEGER,
    REAL,
    FLAG,
    TRIGGERS,
    BY_TRIGGER,
    CAUSES,
    TABLES,
    HISTORY
} stat_type;

/* A table of statistics ends with a row that has no name. */
typedef struct statistic {
    const char *name; /* of the field */
    size_t offset;
    stat_type type;
    const char *group;  /* the nested JSON object, or "". A group's rows are adjacent */
    const char *metric; /* the Prometheus name, or NULL. A counter's name ends in _total */
    const char *help;   /* NULL: the row adds samples to the metric of the row above */
    const char *key;    /* the JSON key, if it differs from `name` */
    const char *tier;   /* the `tier` label of a count of hits */
} statistic;

#define STORE(field) .name = #field, offsetof(ebb_store_stats, field)
#define TABLE(field) .name = #field, offsetof(ebb_table_stats, field)
#define ROUND(field) .name = #field, offsetof(ebb_round_stats, field)

static const statistic store_statistics[] = {
    {STORE(step), COUNT, "", "step", "Steps ended."},
    {STORE(rank), INTEGER, ""},
    {STORE(world_size), INTEGER, "", "world_size", "Ranks."},
    {STORE(clock), REAL, "", "clock_seconds", "The store's clock."},
    {STORE(seconds_in_calls), REAL, "", "seconds_in_calls_total",
     "Time spent in the store's calls."},
    {STORE(checkpoint_active), FLAG, "", "checkpoint_active", "1 during a background checkpoint."},
    {STORE(open_batches), COUNT, "", "open_batches", "Batches that await a backward or release."},
    {STORE(disk_bytes), COUNT, "", "disk_bytes", "Size of the disk tier."},
    {STORE(disk_wait_seconds), REAL, "", "disk_wait_seconds_total", "Time spent waiting on disk."},
    {STORE(rank_wait_seconds), REAL, "", "rank_wait_seconds_total",
     "Time spent waiting on other ranks."},
    {STORE(store_bytes), COUNT, "memory", "store_bytes", "Memory that the store holds."},
    {STORE(free_bytes), COUNT, "memory", "memory_free_bytes", "Free memory, as FREE_MEM sees it."},
    {STORE(total_bytes), COUNT, "memory", "memory_total_bytes", "The smallest memory limit."},
    {STORE(peak_bytes), COUNT, "memory", "memory_peak_bytes",
     "The part of free memory that the trainer takes within a step."},
    {STORE(growth_bytes), COUNT, "memory", "memory_growth_bytes",
     "Rows that come into memory in a step."},
    {STORE(device_bytes), COUNT, "device", "device_bytes", "Size of the GPU's cache.",
     .key = "bytes"},
    {STORE(device_used_bytes), COUNT, "device", "device_used_bytes",
     "The part of the GPU's cache that holds rows.", .key = "used_bytes"},
    {STORE(uncached_rows), COUNT, "device", "device_uncached_rows_total",
     "Rows of batches that found no room in the GPU's cache."},
    {STORE(disk_bytes), COUNT, "disk", .key = "bytes"},
    {STORE(disk_live_bytes), COUNT, "disk", "disk_live_bytes", "Size of the live rows on disk.",
     .key = "live_bytes"},
    {STORE(disk_checkpoint_bytes), COUNT, "disk", "disk_checkpoint_bytes",
     "Size of the files that only checkpoints hold.", .key = "checkpoint_bytes"},
    {STORE(disk_free_bytes), COUNT, "disk", "disk_free_bytes", "Room left on the scratch disk.",
     .key = "free_bytes"},
    {STORE(disk_written_bytes), COUNT, "disk", "disk_written_bytes_total",
     "Bytes written to new files.", .key = "written_bytes"},
    {STORE(disk_spilled_bytes), COUNT, "disk", "disk_spilled_bytes_total",
     "Bytes of rows sent to disk.", .key = "spilled_bytes"},
    {STORE(disk_forgotten_rows), COUNT, "disk", "disk_forgotten_rows_total",
     "Rows forgotten for disk.limit.", .key = "forgotten_rows"},
    {STORE(disk_limit_bytes), COUNT, "disk", "disk_limit_bytes", "disk.limit, or 0.",
     .key = "limit_bytes"},
    {STORE(disk_growth), REAL, "disk", "disk_growth_bytes_per_second",
     "Growth of the disk tier over about the last ten minutes.", .key = "growth"},
    {STORE(disk_seconds_until_full), REAL, "disk", "disk_seconds_until_full",
     "Time until the scratch disk is full at that rate, or -1 for never.",
     .key = "seconds_until_full"},
    {.name = "tables", .type = TABLES, ""},
    {STORE(checks), COUNT, "eviction", "checks_total", "Eviction checks."},
    {STORE(rounds), COUNT, "eviction", "rounds_total", "Eviction rounds."},
    {STORE(rounds_by_trigger), BY_TRIGGER, "eviction", "rounds_by_trigger_total",
     "Eviction rounds that each trigger had a part in starting."},
    {STORE(emergencies), COUNT, "eviction", "emergencies_total", "Spills between checks."},
    {STORE(round_active), FLAG, "eviction", "round_active", "1 during a round.", .key = "active"},
    {STORE(eviction_seconds), REAL, "eviction", "eviction_seconds_total",
     "Time spent in checks and rounds.", .key = "seconds"},
    {STORE(emergency_seconds), REAL, "eviction", "emergency_seconds_total",
     "Time spent in emergencies."},
    {.name = "history", .type = HISTORY, "eviction"},
    {.group = ""}};

static const statistic table_statistics[] = {
    {TABLE(rows_in_memory), COUNT, "", "rows_in_memory", "Rows in memory."},
    {TABLE(row_bytes), COUNT, "", "row_bytes", "Memory that those rows take."},
    {TABLE(inserts), COUNT, "", "inserts_total", "Rows created."},
    {TABLE(device_hits), COUNT, "", "hits_total", "Ids found in each tier.", .tier = "device"},
    {TABLE(memory_hits), COUNT, "", "hits_total", .tier = "memory"},
    {TABLE(disk_reads), COUNT, "", "hits_total", .tier = "disk"},
    {TABLE(unknown), COUNT, "", "unknown_total", "Ids looked up and not found."},
    {TABLE(spilled), COUNT, "", "spilled_total",
     "Rows moved to disk, or evicted from a reader's cache."},
    {TABLE(dropped), COUNT, "", "dropped_total", "Rows forgotten from memory."},
    {TABLE(rows_on_disk), COUNT, "", "rows_on_disk", "Rows on disk and not in memory."},
    {TABLE(expired), COUNT, "", "expired_total", "Rows that have expired, in memory or on disk."},
    {TABLE(added_bytes), COUNT, "", "added_bytes_total",
     "Rows that came into memory, new or from disk."},
    {TABLE(rounds_caused), COUNT, "", "rounds_caused_total",
     "Rounds that the table caused, by its count or by its growth."},
    {TABLE(rows_unadmitted), COUNT, "", "rows_unadmitted",
     "Rows in memory that have no vector yet."},
    {TABLE(zero_reads), COUNT, "", "zero_reads_total", "Ids that read as zeros."},
    {TABLE(lr), REAL, "", "lr", "The learning rate."},
    {TABLE(update_norm), REAL, "", "update_norm",
     "Root mean square length of recent rows' changes."},
    {.group = ""}};

/* Prometheus gets the latest round. */
static const statistic round_statistics[] = {
    {ROUND(triggers), TRIGGERS, "", "last_round_trigger",
     "1 for each trigger of the latest round."},
    {ROUND(start_step), COUNT, "", "last_round_start_step", "The step at which it started."},
    {ROUND(end_step), COUNT, "", "last_round_end_step", "The step at which it ends."},
    {ROUND(rows), COUNT, "", "last_round_rows", "Rows that it has taken out of memory."},
    {ROUND(bytes_freed), COUNT, "", "last_round_freed_bytes", "Memory that it has freed."},
    {ROUND(cause_rank), INTEGER, "", "last_round_cause_rank",
     "The first rank that was short of memory, or -1."},
    {ROUND(time), REAL, "", "last_round_time_seconds", "Its start, by the wall clock."},
    {ROUND(duration), REAL, "", "last_round_duration_seconds", "Time from its start to its end."},
    {ROUND(seconds), REAL, "", "last_round_work_seconds",
     "The part of that which the round itself took."},
    {ROUND(tables), CAUSES, "", "last_round_cause_table", "1 for each table that caused it."},
    {.group = ""},
};

typedef struct table_report {
    const char *name;
    ebb_table_stats stats;
} table_report;

typedef struct report {
    const char *store_label; /* or NULL */
    ebb_store_stats store;
    table_report *tables;
    size_t table_count;
    ebb_round_stats *history;
    size_t round_count;
} report;

static status gather(ebb_store *store, bool with_history, report *all)
{
    all->store.size = sizeof all->store;
    TRY((status)ebb_stats(store, &all->store));
    all->table_count = ebb_table_count(store);
    TRY(ALLOC(all->tables, all->table_count));
    for (size_t i = 0; i < all->table_count; i++) {
        const char *name = store->catalog.table_names[i];
        all->tables[i] = (table_report){name, {.size = sizeof(ebb_table_stats)}};
        TRY((status)ebb_stats_table(store, name, &all->tables[i].stats));
    }
    all->round_count = with_history ? all->store.history_len : MIN(all->store.history_len, 1);
    TRY(ALLOC(all->history, all->round_count));
    for (size_t i = 0; i < all->round_count; i++) {
        all->history[i].size = sizeof *all->history;
        TRY((status)ebb_stats_round(store, all->store.history_len - all->round_count + i,
                                    &all->history[i]));
    }
    return STATUS_OK;
}

#define FIELD(c_type, row, stats) (*(const c_type *)((const char *)(stats) + (row)->offset))

static double number_of(const statistic *row, const void *stats)
{
    if (row->type == COUNT) return (double)FIELD(uint64_t, row, stats);
    if (row->type == INTEGER) return FIELD(int, row, stats);
    return row->type == FLAG ? FIELD(bool, row, stats) : FIELD(double, row, stats);
}

static uint64_t of_trigger(const statistic *row, const void *stats, int bit)
{
    if (row->type == TRIGGERS) return FIELD(uint32_t, row, stats) >> bit & 1;
    return (&FIELD(uint64_t, row, stats))[bit];
}

/* NULL past the last. */
static const char *cause_at(const statistic *row, const void *stats, size_t index)
{
    return index < EBB_ROUND_TABLES ? ((const char *const *)&FIELD(char, row, stats))[index] : NULL;
}

static void put_struct(json_writer *json, const report *all, const char *struct_key,
                       const statistic *rows, const void *stats);

static void put_members(json_writer *json, const report *all, const statistic *row,
                        const void *stats)
{
    for (int bit = 0; row->type == TRIGGERS && bit < TRIGGER_KINDS; bit++)
        if (of_trigger(row, stats, bit)) json_string(json, NULL, trigger_name(bit));
    for (int bit = 0; row->type == BY_TRIGGER && bit < TRIGGER_KINDS; bit++)
        json_count(json, trigger_name(bit), of_trigger(row, stats, bit));
    for (size_t i = 0; row->type == CAUSES && cause_at(row, stats, i); i++)
        json_string(json, NULL, cause_at(row, stats, i));
    for (size_t i = 0; row->type == TABLES && i < all->table_count; i++)
        put_struct(json, all, all->tables[i].name, table_statistics, &all->tables[i].stats);
    for (size_t i = 0; row->type == HISTORY && i < all->round_count; i++)
        put_struct(json, all, NULL, round_statistics, &all->history[i]);
}

static void put_struct(json_writer *json, const report *all, const char *struct_key,
                       const statistic *rows, const void *stats)
{
    json_open(json, struct_key, JSON_OBJECT);
    for (const statistic *row = rows; row->name; row++) {
        if (*row->group && (row == rows || strcmp(row->group, row[-1].group) != 0))
            json_open(json, row->group, JSON_OBJECT);
        const char *key = row->key ? row->key : row->name;
        if (row->type == COUNT) {
            json_count(json, key, FIELD(uint64_t, row, stats));
        } else if (row->type == FLAG) {
            json_literal(json, key, FIELD(bool, row, stats) ? "true" : "false");
        } else if (row->type == INTEGER || row->type == REAL) {
            json_literal(json, key, print_number(number_of(row, stats)).chars);
        } else {
            json_open(json, key,
                      row->type == TABLES || row->type == BY_TRIGGER ? JSON_OBJECT : JSON_ARRAY);
            put_members(json, all, row, stats);
            json_close(json);
        }
        if (*row->group && strcmp(row->group, row[1].group) != 0) json_close(json);
    }
    json_close(json);
}

static void put_metric_header(text *out, const char *name, const char *help)
{
    const char *last_word = strrchr(name, '_');
    bool is_counter = last_word && strcmp(last_word, "_total") == 0;
    text_append(out, "# HELP ebbkv_%s %s\n# TYPE ebbkv_%s %s\n", name, help, name,
                is_counter ? "counter" : "gauge");
}

/* Labels hold no control characters, so JSON's escapes are the same as Prometheus's. */
static void put_sample(text *out, const report *all, const char *name, const char *table,
                       const char *label_name, const char *word, double value)
{
    text_append(out, "ebbkv_%s{rank=\"%d\"%s", name, all->store.rank,
                all->store_label ? ",store=" : "");
    if (all->store_label) text_append_json(out, all->store_label);
    if (table) text_append(out, ",table=");
    if (table) text_append_json(out, table);
    if (word) text_append(out, ",%s=\"%s\"", label_name, word);
    text_append(out, "} %s\n", print_number(value).chars);
}

static void put_hit_rates(text *out, const report *all, const table_report *table)
{
    const ebb_table_stats *stats = &table->stats;
    uint64_t ids = stats->inserts + stats->unknown;
    for (const statistic *row = table_statistics; row->name; row++)
        if (row->tier) ids += FIELD(uint64_t, row, stats);
    for (const statistic *row = table_statistics; row->name; row++)
        if (row->tier)
            put_sample(out, all, "hit_rate", table->name, "tier", row->tier,
                       number_of(row, stats) / (double)MAX(ids, 1));
}

static void put_struct_metrics(text *out, const report *all, const statistic *rows,
                               const void *stats)
{
    for (const statistic *row = rows; row->name; row++) {
        if (!row->metric) continue;
        put_metric_header(out, row->metric, row->help);
        if (row->type == TRIGGERS || row->type == BY_TRIGGER) {
            for (int bit = 0; bit < TRIGGER_KINDS; bit++)
                put_sample(out, all, row->metric, NULL, "trigger", trigger_name(bit),
                           (double)of_trigger(row, stats, bit));
        } else if (row->type == CAUSES) {
            for (size_t i = 0; cause_at(row, stats, i); i++)
                put_sample(out, all, row->metric, cause_at(row, stats, i), NULL, NULL, 1);
        } else {
            put_sample(out, all, row->metric, NULL, NULL, NULL, number_of(row, stats));
        }
    }
}

static void put_metrics(text *out, const report *all)
{
    put_struct_metrics(out, all, store_statistics, &all->store);
    if (all->round_count) put_struct_metrics(out, all, round_statistics, all->history);
    for (const statistic *row = table_statistics; row->name; row++) {
        if (row->help) put_metric_header(out, row->metric, row->help);
        for (size_t i = 0; row->metric && i < all->table_count; i++)
            put_sample(out, all, row->metric, all->tables[i].name, "tier", row->tier,
                       number_of(row, &all->tables[i].stats));
    }
    put_metric_header(out, "hit_rate", "The share of all ids since open found in each tier.");
    for (size_t i = 0; i < all->table_count; i++) put_hit_rates(out, all, &all->tables[i]);
}

static status print_report(ebb_store *store, ebb_stats_format format, const char *store_label,
                           char **string)
{
    TRY(require(string, "string"));
    *string = NULL;
    TRY(require(store, "the store"));
    if (format != EBB_STATS_JSON && format != EBB_STATS_PROMETHEUS)
        return FAIL(STATUS_INVALID_ARGUMENT, "ebb_stats_text: unknown format %d", format);
    if (store_label && !is_printable_text(store_label))
        return FAIL(STATUS_INVALID_ARGUMENT,
                    "the label `store` must be UTF-8 with no control characters");
    report all = {.store_label = store_label};
    status result = gather(store, format == EBB_STATS_JSON, &all);
    if (result == STATUS_OK) {
        json_writer json = {0};
        if (format == EBB_STATS_JSON)
            put_struct(&json, &all, NULL, store_statistics, &all.store);
        else
            put_metrics(&json.out, &all);
        result = text_finish(&json.out, string);
    }
    free(all.history);
    free(all.tables);
    return result;
}

ebb_status ebb_stats_text(ebb_store *store, ebb_stats_format format, char **string)
{
    return (ebb_status)print_report(store, format, NULL, string);
}

ebb_status ebb_prometheus(ebb_store *store, const ebb_prometheus_options *options, char **string)
{
    ebb_prometheus_options wanted;
    API_TRY(IMPORT(&wanted, options, "options"));
    return (ebb_status)print_report(store, EBB_STATS_PROMETHEUS, wanted.store, string);
}
