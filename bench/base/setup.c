#include "bench/base/setup.h"

#include "bench/base/measure.h"
#include "bench/base/ranks.h"
#include "kvstore/base/arith.h"
#include "tbe/config/source.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AT(field) offsetof(common_options, field)

const flag common_flags[] = {
    {"config", FLAG_STRING, AT(config_file), "FILE", "a store config; flags override it", 0, 0},
    {"set", FLAG_LIST, AT(settings), "KEY=VALUE", "one config key, such as eviction.action=drop", 0,
     0},
    {"memory-limit", FLAG_STRING, AT(memory_limits), "SIZE,...",
     "memory.limit, by rank; the last holds for the rest", 0, 0},
    {"threads", FLAG_COUNT, AT(threads), "N", "threads of each rank (1)", 1, 1024},
    {"seed", FLAG_COUNT, AT(seed), "N", "of generated ids (0)", 0, 1e12},
    {"json", FLAG_SWITCH, AT(json), "", "print the results as JSON", 0, 0},
    {0}};

status from_library(ebb_status result)
{
    return result == EBB_OK ? STATUS_OK : FAIL((status)result, "%s", ebb_last_error());
}

static status add_layer(ebb_config *config, const text *yaml)
{
    TRY(yaml->result);
    return yaml->length ? from_library(ebb_config_parse(config, yaml->bytes.data)) : STATUS_OK;
}

static status add_setting(ebb_config *config, const char *setting)
{
    const char *equals = strchr(setting, '=');
    if (!equals) return FAIL(STATUS_BAD_CONFIG, "--set: expected KEY=VALUE, not '%s'", setting);
    char *key;
    TRY(alloc_string(&key, setting));
    key[equals - setting] = '\0';
    status result = from_library(ebb_config_set(config, key, equals + 1));
    free(key);
    return result;
}

/* `limits` has a size for each rank. Ranks past the end of the list take the last size. */
static status add_memory_limit(ebb_config *config, const char *limits)
{
    for (unsigned rank = 0; rank < ranks_self() && strchr(limits, ','); rank++)
        limits = strchr(limits, ',') + 1;
    char size[64];
    (void)snprintf(size, sizeof size, "%.*s", (int)strcspn(limits, ","), limits);
    return from_library(ebb_config_set(config, "memory.limit", size));
}

/* The file is read once, since it may be a pipe, and a mode may open many stores. */
static status config_of_file(const char *file, const ebb_config **config)
{
    static ebb_config *kept;
    if (!kept) TRY_EBB(ebb_config_create(&kept));
    static bool is_read;
    if (!is_read) TRY_EBB(ebb_config_load(kept, file));
    is_read = true;
    *config = kept;
    return STATUS_OK;
}

status bench_config_has_tables(const common_options *options, bool *has_tables)
{
    const ebb_config *file = NULL;
    if (options->config_file) TRY(config_of_file(options->config_file, &file));
    *has_tables = file && config_defined_tables(file) > 0;
    return STATUS_OK;
}

static status build_config(ebb_config *config, const common_options *options, mode_layers layers)
{
    TRY(add_layer(config, layers.defaults));
    const ebb_config *file = NULL;
    if (options->config_file) TRY(config_of_file(options->config_file, &file));
    if (file) TRY(config_add_layers(config, file));
    for (size_t i = 0; i < COUNT_OF(layers.fixed); i++)
        if (layers.fixed[i]) TRY(add_layer(config, layers.fixed[i]));
    label threads;
    (void)snprintf(threads.chars, sizeof threads.chars, "%" PRIu64, options->threads);
    TRY_EBB(ebb_config_set(config, "threads", threads.chars));
    if (options->memory_limits) TRY(add_memory_limit(config, options->memory_limits));
    for (size_t i = 0; i < options->settings.count; i++)
        TRY(add_setting(config, options->settings.words[i]));
    if (options->last_layer) TRY_EBB(ebb_config_parse(config, options->last_layer));
    return STATUS_OK;
}

status bench_config_resolve(const common_options *options, mode_layers layers, settings *resolved)
{
    ebb_config *config;
    TRY_EBB(ebb_config_create(&config));
    status result = build_config(config, options, layers);
    if (result == STATUS_OK) result = settings_resolve(config, resolved);
    ebb_config_destroy(config);
    return result;
}

static status check_tables(ebb_store *store, size_t features, uint32_t dim)
{
    if (ebb_feature_count(store) != features)
        return FAIL(STATUS_BAD_CONFIG,
                    "the config adds tables or features, but this run feeds its own %zu; give a "
                    "policy alone, or name only the run's tables",
                    features);
    for (size_t index = 0; dim && index < ebb_table_count(store); index++) {
        ebb_table_info table = {.size = sizeof table};
        TRY_EBB(ebb_table_at(store, index, &table));
        if (table.dim != dim)
            return FAIL(STATUS_BAD_CONFIG, "the config changes the dim of table %s; use --dim",
                        table.name);
    }
    return STATUS_OK;
}

status bench_folder_create(const char *parent, file_path *path)
{
    TRY(path_format(path, "%s/ebbkv-bench-XXXXXX", parent));
    if (ranks_self() == 0 && !mkdtemp(path->chars)) return file_error("create a folder in", parent);
    ranks_broadcast(path, sizeof *path);
    return STATUS_OK;
}

status bench_store_open(bench_store *opened, const common_options *options, mode_layers layers,
                        size_t features, uint32_t dim)
{
    TRY(ranks_comm_create(&opened->comm));
    ebb_config *config;
    TRY_EBB(ebb_config_create(&config));
    ebb_open_options open_options = {
        .size = sizeof open_options, .comm = opened->comm, .readonly = opened->readonly};
    status result = build_config(config, options, layers);
    if (result == STATUS_OK) result = from_library(ebb_open(config, &open_options, &opened->store));
    ebb_config_destroy(config);
    TRY(result);
    TRY(check_tables(opened->store, features, dim));
    return from_library(ebb_describe(opened->store, &opened->described));
}

status bench_store_close(bench_store *opened, status result)
{
    if (opened->store && result == STATUS_OK) result = from_library(ebb_close(opened->store, true));
    if (opened->store && result != STATUS_OK) (void)ebb_close(opened->store, false);
    /* After a failure the other ranks may not be there to take part. */
    if (result == STATUS_OK) ranks_comm_destroy(opened->comm);
    ebb_free(opened->described);
    *opened = (bench_store){0};
    return result;
}

bool bench_store_has(const bench_store *opened, const char *key, const char *word)
{
    char pair[128];
    (void)snprintf(pair, sizeof pair, "\"%s\": \"%s\"", key, word);
    return strstr(opened->described, pair) != NULL;
}

status table_stats_at(ebb_store *store, size_t index, const char **name, ebb_table_stats *stats)
{
    ebb_table_info table = {.size = sizeof table};
    TRY_EBB(ebb_table_at(store, index, &table));
    *name = table.name;
    *stats = (ebb_table_stats){.size = sizeof *stats};
    return from_library(ebb_stats_table(store, table.name, stats));
}

status bench_store_totals(const bench_store *opened, ebb_table_stats *totals)
{
    *totals = (ebb_table_stats){0};
    for (size_t index = 0; index < ebb_table_count(opened->store); index++) {
        const char *name;
        ebb_table_stats stats;
        TRY(table_stats_at(opened->store, index, &name, &stats));
        totals->rows_in_memory += stats.rows_in_memory;
        totals->rows_on_disk += stats.rows_on_disk;
        totals->row_bytes += stats.row_bytes;
        totals->disk_reads += stats.disk_reads;
        totals->spilled += stats.spilled;
        totals->dropped += stats.dropped;
    }
    return STATUS_OK;
}

status bench_store_report_settings(const bench_store *opened, report *results)
{
    static const char policy_key[] = "\n  \"eviction\": ";
    ebb_store_stats stats = {.size = sizeof stats};
    TRY_EBB(ebb_stats(opened->store, &stats));
    report_bytes(results, "memory_limit", stats.total_bytes);
    /* Each top-level key has a line of its own. `eviction` is not the last, so a comma ends its
     * line. */
    char *policy;
    TRY(alloc_string(&policy, strstr(opened->described, policy_key) + strlen(policy_key)));
    *strstr(policy, ",\n") = '\0';
    report_json(results, "policy", policy);
    free(policy);
    if (results->json) report_json(results, "config", opened->described);
    return STATUS_OK;
}

typedef struct rank_figures {
    ebb_store_stats store;
    ebb_table_stats tables;
    uint64_t peak_resident;
} rank_figures;

status bench_store_report_ranks(const bench_store *opened, report *results)
{
    rank_figures mine = {.store.size = sizeof mine.store, .peak_resident = peak_resident_bytes()};
    TRY_EBB(ebb_stats(opened->store, &mine.store));
    TRY(bench_store_totals(opened, &mine.tables));
    rank_figures *all;
    TRY(ALLOC(all, ranks_count()));
    ranks_gather(&mine, sizeof mine, all);
    report_table(results, "ranks");
    for (unsigned rank = 0; rank < ranks_count(); rank++) {
        const rank_figures *figures = &all[rank];
        report_row(results);
        report_count(results, "rank", rank);
        report_bytes(results, "peak_resident", figures->peak_resident);
        report_count(results, "rounds", figures->store.rounds);
        report_count(results, "emergencies", figures->store.emergencies);
        report_count(results, "rows_in_memory", figures->tables.rows_in_memory);
        report_count(results, "spilled", figures->tables.spilled);
        report_count(results, "dropped", figures->tables.dropped);
        report_count(results, "disk_reads", figures->tables.disk_reads);
        report_end(results);
    }
    report_end(results);
    free(all);
    return STATUS_OK;
}
