/* ebb_stats_text: the statistics as JSON or as Prometheus text, over the public calls alone. */
#include "eviction/policy.h"
#include "kvstore/base/text.h"
#include "tbe/config/units.h"

#include <ebbkv.h>
#include <inttypes.h>
#include <stdlib.h>

typedef struct table_report {
    const char *name;
    ebb_table_stats stats;
} table_report;

typedef struct report {
    ebb_store_stats store;
    table_report *tables;
    size_t table_count;
    ebb_round_stats *history;
} report;

/* Where a table's ids were found, or that they were not. */
enum { TIER_DEVICE, TIER_MEMORY, TIER_DISK, TIERS };
static const char *const tier_names[TIERS] = {"device", "memory", "disk"};

static uint64_t tier_hits(const ebb_table_stats *table, int tier)
{
    const uint64_t hits[TIERS] = {table->device_hits, table->memory_hits, table->disk_reads};
    return hits[tier];
}

static printed hit_rate(const ebb_table_stats *table, int tier)
{
    uint64_t total = table->inserts + table->unknown;
    for (int each = 0; each < TIERS; each++) total += tier_hits(table, each);
    return print_number(total ? (double)tier_hits(table, tier) / (double)total : 0);
}

static status gather(ebb_store *store, bool with_history, report *all)
{
    all->store.size = sizeof all->store;
    TRY((status)ebb_stats(store, &all->store));
    all->table_count = ebb_table_count(store);
    TRY(ALLOC(all->tables, all->table_count));
    for (size_t i = 0; i < all->table_count; i++) {
        ebb_table_info info = {.size = sizeof info};
        TRY((status)ebb_table_at(store, i, &info));
        all->tables[i] = (table_report){info.name, {.size = sizeof(ebb_table_stats)}};
        TRY((status)ebb_stats_table(store, info.name, &all->tables[i].stats));
    }
    if (!with_history) return STATUS_OK;
    TRY(ALLOC(all->history, all->store.history_len));
    for (size_t i = 0; i < all->store.history_len; i++) {
        all->history[i].size = sizeof *all->history;
        TRY((status)ebb_stats_round(store, i, &all->history[i]));
    }
    return STATUS_OK;
}

/* ---- JSON ---- */

#define JSON_COUNT(out, from, field)                                                               \
    text_append(out, "\"" #field "\": %" PRIu64 ", ", (from)->field)

static void json_table(text *out, const table_report *table)
{
    const ebb_table_stats *stats = &table->stats;
    text_append_json(out, table->name);
    text_append(out, ": {");
    JSON_COUNT(out, stats, rows_in_memory);
    JSON_COUNT(out, stats, row_bytes);
    JSON_COUNT(out, stats, inserts);
    JSON_COUNT(out, stats, device_hits);
    JSON_COUNT(out, stats, memory_hits);
    JSON_COUNT(out, stats, disk_reads);
    JSON_COUNT(out, stats, unknown);
    JSON_COUNT(out, stats, spilled);
    text_append(out, "\"dropped\": %" PRIu64 "}", stats->dropped);
}

static void json_round(text *out, const ebb_round_stats *past)
{
    text_append(out, "{\"triggers\": [");
    const char *separator = "";
    for (int bit = 0; bit < TRIGGER_KINDS; bit++) {
        if (!(past->triggers >> bit & 1)) continue;
        text_append(out, "%s\"%s\"", separator, trigger_name(bit));
        separator = ", ";
    }
    text_append(out, "], ");
    JSON_COUNT(out, past, start_step);
    JSON_COUNT(out, past, end_step);
    JSON_COUNT(out, past, rows);
    JSON_COUNT(out, past, bytes_freed);
    text_append(out, "\"cause_rank\": %d}", past->cause_rank);
}

static void json_report(text *out, const report *all)
{
    const ebb_store_stats *store = &all->store;
    text_append(out, "{");
    JSON_COUNT(out, store, step);
    text_append(out, "\"rank\": %d, \"world_size\": %d, ", store->rank, store->world_size);
    JSON_COUNT(out, store, open_batches);
    JSON_COUNT(out, store, disk_bytes);
    text_append(out, "\"disk_wait_seconds\": %s, \"rank_wait_seconds\": %s, \"memory\": {",
                print_number(store->disk_wait_seconds).chars,
                print_number(store->rank_wait_seconds).chars);
    JSON_COUNT(out, store, store_bytes);
    JSON_COUNT(out, store, free_bytes);
    text_append(out, "\"total_bytes\": %" PRIu64 "}, \"tables\": {", store->total_bytes);
    for (size_t i = 0; i < all->table_count; i++) {
        if (i) text_append(out, ", ");
        json_table(out, &all->tables[i]);
    }
    text_append(out, "}, \"eviction\": {");
    JSON_COUNT(out, store, checks);
    JSON_COUNT(out, store, rounds);
    JSON_COUNT(out, store, emergencies);
    text_append(out, "\"active\": %s, \"seconds\": %s, \"history\": [",
                store->round_active ? "true" : "false",
                print_number(store->eviction_seconds).chars);
    for (size_t i = 0; i < store->history_len; i++) {
        if (i) text_append(out, ", ");
        json_round(out, &all->history[i]);
    }
    text_append(out, "]}}");
}

/* ---- Prometheus ---- */

/* By Prometheus's convention, the counters are the names that end in _total. */
static void metric_header(text *out, const char *name, const char *help)
{
    const char *last_word = strrchr(name, '_');
    bool is_counter = last_word && strcmp(last_word, "_total") == 0;
    text_append(out, "# HELP ebbkv_%s %s\n# TYPE ebbkv_%s %s\n", name, help, name,
                is_counter ? "counter" : "gauge");
}

/* Names hold no control characters, so JSON's escapes are the same as Prometheus's. */
static void sample(text *out, const report *all, const char *name, const char *table,
                   const char *tier, printed value)
{
    text_append(out, "ebbkv_%s{rank=\"%d\"", name, all->store.rank);
    if (table) {
        text_append(out, ",table=");
        text_append_json(out, table);
    }
    if (tier) text_append(out, ",tier=\"%s\"", tier);
    text_append(out, "} %s\n", value.chars);
}

static void prometheus_store(text *out, const report *all)
{
    const ebb_store_stats *store = &all->store;
    const struct {
        const char *name, *help;
        double value;
    } metrics[] = {
        {"step", "Steps ended.", (double)store->step},
        {"world_size", "Ranks.", store->world_size},
        {"open_batches", "Batches that await a backward or release.", (double)store->open_batches},
        {"store_bytes", "Memory that the store holds.", (double)store->store_bytes},
        {"memory_free_bytes", "Free memory, as FREE_MEM sees it.", (double)store->free_bytes},
        {"memory_total_bytes", "The smallest memory limit.", (double)store->total_bytes},
        {"disk_bytes", "Size of the disk tier.", (double)store->disk_bytes},
        {"checks_total", "Eviction checks.", (double)store->checks},
        {"rounds_total", "Eviction rounds.", (double)store->rounds},
        {"emergencies_total", "Spills between checks.", (double)store->emergencies},
        {"round_active", "1 during a round.", store->round_active},
        {"disk_wait_seconds_total", "Time spent waiting on disk.", store->disk_wait_seconds},
        {"rank_wait_seconds_total", "Time spent waiting on other ranks.", store->rank_wait_seconds},
        {"eviction_seconds_total", "Time spent in checks and rounds.", store->eviction_seconds}};
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        metric_header(out, metrics[i].name, metrics[i].help);
        sample(out, all, metrics[i].name, NULL, NULL, print_number(metrics[i].value));
    }
}

static void prometheus_tables(text *out, const report *all)
{
#define FIELD(name) offsetof(ebb_table_stats, name)
    static const struct {
        const char *name, *help;
        size_t offset;
    } metrics[] = {{"rows_in_memory", "Rows in memory.", FIELD(rows_in_memory)},
                   {"row_bytes", "Memory that those rows take.", FIELD(row_bytes)},
                   {"inserts_total", "Rows created.", FIELD(inserts)},
                   {"unknown_total", "Ids looked up and not found.", FIELD(unknown)},
                   {"spilled_total", "Rows moved to disk.", FIELD(spilled)},
                   {"dropped_total", "Rows forgotten from memory.", FIELD(dropped)}};
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        metric_header(out, metrics[i].name, metrics[i].help);
        for (size_t t = 0; t < all->table_count; t++) {
            uint64_t count;
            memcpy(&count, (const char *)&all->tables[t].stats + metrics[i].offset, sizeof count);
            sample(out, all, metrics[i].name, all->tables[t].name, NULL,
                   print_number((double)count));
        }
    }
}

static printed hit_count(const ebb_table_stats *table, int tier)
{
    return print_number((double)tier_hits(table, tier));
}

static void prometheus_tiers(text *out, const report *all, const char *name, const char *help,
                             printed (*measure)(const ebb_table_stats *, int))
{
    metric_header(out, name, help);
    for (const table_report *table = all->tables; table < all->tables + all->table_count; table++)
        for (int tier = 0; tier < TIERS; tier++)
            sample(out, all, name, table->name, tier_names[tier], measure(&table->stats, tier));
}

static void prometheus_report(text *out, const report *all)
{
    prometheus_store(out, all);
    prometheus_tables(out, all);
    prometheus_tiers(out, all, "hits_total", "Ids found in each tier.", hit_count);
    prometheus_tiers(out, all, "hit_rate", "The share of all ids since open found in each tier.",
                     hit_rate);
}

ebb_status ebb_stats_text(ebb_store *store, ebb_stats_format format, char **string)
{
    if (!store || !string)
        return (ebb_status)FAIL(STATUS_INVALID_ARGUMENT, "ebb_stats_text: an argument is NULL");
    *string = NULL;
    if (format != EBB_STATS_JSON && format != EBB_STATS_PROMETHEUS)
        return (ebb_status)FAIL(STATUS_INVALID_ARGUMENT, "ebb_stats_text: unknown format %d",
                                format);
    report all = {0};
    status result = gather(store, format == EBB_STATS_JSON, &all);
    if (result == STATUS_OK) {
        text out = {0};
        (format == EBB_STATS_JSON ? json_report : prometheus_report)(&out, &all);
        result = text_finish(&out, string);
    }
    free(all.history);
    free(all.tables);
    return (ebb_status)result;
}
