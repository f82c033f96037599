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

static void explain_free_mem(text *out, const outlook *view)
{
    text_append(out, "# FREE_MEM   fires when under %s is free, and evicts until %s is.",
                size_label(view->free_mem.threshold).chars,
                size_label(view->free_mem.target).chars);
    if (view->free_mem.target >= view->total)
        text_append(out, " Warning: that much can never be free.\n");
    else if (view->free < view->free_mem.threshold)
        text_append(out, " Warning: it would fire at once.\n");
    else
        text_append(out, " That is %s from now.\n",
                    size_label(view->free - view->free_mem.threshold).chars);
}

static void explain_mem_util(text *out, const outlook *view)
{
    text_append(out, "# MEM_UTIL   fires when a rank's store passes %s, and evicts down to %s.%s\n",
                size_label(view->mem_util.threshold).chars, size_label(view->mem_util.target).chars,
                view->mem_util.threshold >= view->free ? " Warning: memory runs out first." : "");
}

static void explain_id_count(text *out, const settings *in_force)
{
    bool any = false;
    for (uint32_t i = 0; i < MAX(in_force->table_count, 1); i++) {
        const table_settings *table =
            in_force->table_count ? &in_force->tables[i] : &in_force->defaults;
        if (!table->policy.rows_above) continue;
        text_append(out,
                    "# ID_COUNT   fires when %s passes %" PRIu64
                    " rows in memory, and evicts down to %" PRIu64 ".\n",
                    table->name ? table->name : "a table", table->policy.rows_above,
                    table->policy.rows_target);
        any = true;
    }
    if (!any) text_append(out, "# ID_COUNT   is off.\n");
}

static void report_text(const settings *in_force, const outlook *view, text *out)
{
    const eviction_policy *eviction = &in_force->eviction;
    text_append(out, "\n# The config is valid. Here %s of %s is free, as bounded by %s.\n",
                size_label(view->free).chars, size_label(view->total).chars, view->bound);
    if (eviction->free_mem.on)
        explain_free_mem(out, view);
    else
        text_append(out, "# FREE_MEM   is off.\n");
    if (eviction->mem_util.on)
        explain_mem_util(out, view);
    else
        text_append(out, "# MEM_UTIL   is off.\n");
    explain_id_count(out, in_force);
    if (eviction->iteration_every)
        text_append(out, "# ITERATION  fires every %" PRIu64 " steps.\n",
                    eviction->iteration_every);
    else
        text_append(out, "# ITERATION  is off.\n");
    if (!in_force->table_count) text_append(out, "# This is a policy: code must add the tables.\n");
    for (uint32_t i = 0; i < in_force->table_count; i++)
        if (!in_force->tables[i].shape.dim)
            text_append(out, "# Table %s has no dim: code must add it.\n",
                        in_force->tables[i].name);
}

static void put_pair(json_writer *json, const char *key, const char *first_key, int64_t first,
                     const char *second_key, int64_t second)
{
    json_open(json, key, JSON_OBJECT);
    json_integer(json, first_key, first);
    json_integer(json, second_key, second);
    json_close(json);
}

static void report_json(const settings *in_force, const outlook *view, json_writer *json)
{
    const eviction_policy *eviction = &in_force->eviction;
    put_pair(json, "memory", "total_bytes", view->total, "free_bytes", view->free);
    json_open(json, "triggers", JSON_OBJECT);
    if (eviction->free_mem.on)
        put_pair(json, "FREE_MEM", "below_bytes", view->free_mem.threshold, "target_bytes",
                 view->free_mem.target);
    if (eviction->mem_util.on)
        put_pair(json, "MEM_UTIL", "above_bytes", view->mem_util.threshold, "target_bytes",
                 view->mem_util.target);
    if (eviction->iteration_every) {
        json_open(json, "ITERATION", JSON_OBJECT);
        json_count(json, "every", eviction->iteration_every);
        json_close(json);
    }
    json_open(json, "ID_COUNT", JSON_OBJECT);
    for (uint32_t i = 0; i < in_force->table_count; i++) {
        const table_settings *table = &in_force->tables[i];
        if (table->policy.rows_above)
            put_pair(json, table->name, "above", (int64_t)table->policy.rows_above, "target",
                     (int64_t)table->policy.rows_target);
    }
    json_close(json);
    json_close(json);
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
    report_json(in_force, &view, &out->json);
    report_text(in_force, &view, &out->plain);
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
