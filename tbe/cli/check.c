/* `ebbkv check`. Its text is itself a config: the settings in force, then comments. */
#include "eviction/decide.h"
#include "eviction/meminfo.h"
#include "tbe/cli/commands.h"
#include "tbe/config/settings.h"

#include <inttypes.h>
#include <stdlib.h>

/* The memory triggers on this machine, in bytes. */
typedef struct outlook {
    int64_t total, free;
    levels free_mem, mem_util;
    const char *bound; /* what sets the total */
} outlook;

static status read_memory(const meminfo *source, amount limit, memory_reading *reading)
{
    TRY(meminfo_read(source, 0, reading));
    return meminfo_read(source, amount_bytes(limit, reading->shared_total), reading);
}

static status look_at_machine(const settings *in_force, uint64_t ranks, outlook *view)
{
    meminfo *source;
    memory_reading reading;
    TRY(meminfo_open("", &source));
    status result = read_memory(source, in_force->memory_limit, &reading);
    meminfo_close(source);
    TRY(result);
    int64_t total = reading_total(&reading);
    int64_t share = MIN(reading.limit, reading.shared_total / (int64_t)ranks);
    *view = (outlook){.total = total,
                      .free = reading_free(&reading),
                      .free_mem = free_mem_levels(&in_force->eviction, total),
                      .mem_util = mem_util_levels(&in_force->eviction, share),
                      .bound = total == reading.limit ? "memory.limit" : "the host or its cgroups"};
    return STATUS_OK;
}

static void put_pair(json_writer *json, const char *key, const char *first_key, int64_t first,
                     const char *second_key, int64_t second)
{
    json_open(json, key, JSON_OBJECT);
    json_integer(json, first_key, first);
    json_integer(json, second_key, second);
    json_close(json);
}

static void report_free_mem(const outlook *view, report *out)
{
    int64_t below = view->free_mem.threshold, target = view->free_mem.target;
    put_pair(&out->json, "FREE_MEM", "below_bytes", below, "target_bytes", target);
    text_append(&out->plain, "# FREE_MEM   fires when under %s is free, and evicts until %s is.",
                size_label(below).chars, size_label(target).chars);
    if (target >= view->total)
        text_append(&out->plain, " Warning: that much can never be free.\n");
    else if (view->free < below)
        text_append(&out->plain, " Warning: it would fire at once.\n");
    else
        text_append(&out->plain, " That is %s from now.\n", size_label(view->free - below).chars);
}

static void report_mem_util(const outlook *view, report *out)
{
    int64_t above = view->mem_util.threshold, target = view->mem_util.target;
    put_pair(&out->json, "MEM_UTIL", "above_bytes", above, "target_bytes", target);
    text_append(&out->plain,
                "# MEM_UTIL   fires when a rank's store passes %s, and evicts down to %s.%s\n",
                size_label(above).chars, size_label(target).chars,
                above >= view->free ? " Warning: memory runs out first." : "");
}

static void report_id_count(const settings *in_force, report *out)
{
    bool any = false;
    json_open(&out->json, "ID_COUNT", JSON_OBJECT);
    for (uint32_t i = 0; i < MAX(in_force->table_count, 1); i++) {
        const table_settings *table =
            in_force->table_count ? &in_force->tables[i] : &in_force->defaults;
        int64_t above = (int64_t)table->policy.rows_above;
        int64_t target = (int64_t)table->policy.rows_target;
        if (!above) continue;
        if (table->name) put_pair(&out->json, table->name, "above", above, "target", target);
        text_append(&out->plain,
                    "# ID_COUNT   fires when %s passes %" PRId64
                    " rows in memory, and evicts down to %" PRId64 ".\n",
                    table->name ? table->name : "a table", above, target);
        any = true;
    }
    json_close(&out->json);
    if (!any) text_append(&out->plain, "# ID_COUNT   is off.\n");
}

static void report_triggers(const settings *in_force, const outlook *view, report *out)
{
    const eviction_policy *eviction = &in_force->eviction;
    json_open(&out->json, "triggers", JSON_OBJECT);
    if (eviction->free_mem.on)
        report_free_mem(view, out);
    else
        text_append(&out->plain, "# FREE_MEM   is off.\n");
    if (eviction->mem_util.on)
        report_mem_util(view, out);
    else
        text_append(&out->plain, "# MEM_UTIL   is off.\n");
    if (eviction->iteration_every) {
        json_open(&out->json, "ITERATION", JSON_OBJECT);
        json_count(&out->json, "every", eviction->iteration_every);
        json_close(&out->json);
    }
    report_id_count(in_force, out);
    if (eviction->iteration_every)
        text_append(&out->plain, "# ITERATION  fires every %" PRIu64 " steps.\n",
                    eviction->iteration_every);
    else
        text_append(&out->plain, "# ITERATION  is off.\n");
    json_close(&out->json);
}

static status report_settings(const request *asked, const settings *in_force, report *out)
{
    outlook view;
    char *described;
    TRY(look_at_machine(in_force, asked->ranks, &view));
    TRY(settings_describe(in_force, DESCRIBE_ALL, &described));
    described[strlen(described) - 1] = '\0'; /* drops the last line break */
    json_literal(&out->json, "settings", described);
    status result = append_as_yaml(&out->plain, described);
    free(described);
    TRY(result);
    put_pair(&out->json, "memory", "total_bytes", view.total, "free_bytes", view.free);
    text_append(&out->plain, "\n# The config is valid. Here %s of %s is free, as bounded by %s.\n",
                size_label(view.free).chars, size_label(view.total).chars, view.bound);
    report_triggers(in_force, &view, out);
    if (!in_force->table_count)
        text_append(&out->plain, "# This is a policy: code must add the tables.\n");
    for (uint32_t i = 0; i < in_force->table_count; i++)
        if (!in_force->tables[i].shape.dim)
            text_append(&out->plain, "# Table %s has no dim: code must add it.\n",
                        in_force->tables[i].name);
    return STATUS_OK;
}

status run_check(const request *asked, report *out)
{
    ebb_config *config;
    settings in_force;
    TRY((status)ebb_config_create(&config));
    status result = (status)ebb_config_load(config, asked->subject);
    if (result == STATUS_OK) result = settings_resolve_policy(config, &in_force);
    ebb_config_destroy(config);
    TRY(result);
    result = report_settings(asked, &in_force, out);
    settings_free(&in_force);
    return result;
}
