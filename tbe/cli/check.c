/* `ebbkv check`. Its text is itself a config: the settings in force, then comments. */
#include "eviction/decide.h"
#include "eviction/meminfo.h"
#include "tbe/cli/commands.h"
#include "tbe/cli/yaml_text.h"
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

static void explain_free_mem(text *report, const outlook *view)
{
    text_append(report, "# FREE_MEM   fires when under %s is free, and evicts until %s is.",
                size_label(view->free_mem.threshold).chars,
                size_label(view->free_mem.target).chars);
    if (view->free_mem.target >= view->total)
        text_append(report, " Warning: that much can never be free.\n");
    else if (view->free < view->free_mem.threshold)
        text_append(report, " Warning: it would fire at once.\n");
    else
        text_append(report, " That is %s from now.\n",
                    size_label(view->free - view->free_mem.threshold).chars);
}

static void explain_mem_util(text *report, const outlook *view)
{
    text_append(report,
                "# MEM_UTIL   fires when a rank's store passes %s, and evicts down to %s.%s\n",
                size_label(view->mem_util.threshold).chars, size_label(view->mem_util.target).chars,
                view->mem_util.threshold >= view->free ? " Warning: memory runs out first." : "");
}

static void explain_id_count(text *report, const settings *in_force)
{
    bool any = false;
    for (uint32_t i = 0; i < MAX(in_force->table_count, 1); i++) {
        const table_settings *table =
            in_force->table_count ? &in_force->tables[i] : &in_force->defaults;
        if (!table->policy.rows_above) continue;
        text_append(report,
                    "# ID_COUNT   fires when %s passes %" PRIu64
                    " rows in memory, and evicts down to %" PRIu64 ".\n",
                    table->name ? table->name : "a table", table->policy.rows_above,
                    table->policy.rows_target);
        any = true;
    }
    if (!any) text_append(report, "# ID_COUNT   is off.\n");
}

static status report_text(const settings *in_force, const char *json, const outlook *view,
                          text *report)
{
    const eviction_policy *eviction = &in_force->eviction;
    TRY(append_as_yaml(report, json));
    text_append(report, "\n# The config is valid. Here %s of %s is free, as bounded by %s.\n",
                size_label(view->free).chars, size_label(view->total).chars, view->bound);
    if (eviction->free_mem.on)
        explain_free_mem(report, view);
    else
        text_append(report, "# FREE_MEM   is off.\n");
    if (eviction->mem_util.on)
        explain_mem_util(report, view);
    else
        text_append(report, "# MEM_UTIL   is off.\n");
    explain_id_count(report, in_force);
    if (eviction->iteration_every)
        text_append(report, "# ITERATION  fires every %" PRIu64 " steps.\n",
                    eviction->iteration_every);
    else
        text_append(report, "# ITERATION  is off.\n");
    if (!in_force->table_count)
        text_append(report, "# This is a policy: code must add the tables.\n");
    for (uint32_t i = 0; i < in_force->table_count; i++)
        if (!in_force->tables[i].shape.dim)
            text_append(report, "# Table %s has no dim: code must add it.\n",
                        in_force->tables[i].name);
    return STATUS_OK;
}

static void report_json(const settings *in_force, const char *json, const outlook *view,
                        text *report)
{
    const eviction_policy *eviction = &in_force->eviction;
    text_append(report,
                "\"settings\": %.*s, \"memory\": {\"total_bytes\": %" PRId64
                ", \"free_bytes\": %" PRId64 "}, \"triggers\": {",
                (int)strlen(json) - 1, json, view->total, view->free);
    if (eviction->free_mem.on)
        text_append(report,
                    "\"FREE_MEM\": {\"below_bytes\": %" PRId64 ", \"target_bytes\": %" PRId64 "}, ",
                    view->free_mem.threshold, view->free_mem.target);
    if (eviction->mem_util.on)
        text_append(report,
                    "\"MEM_UTIL\": {\"above_bytes\": %" PRId64 ", \"target_bytes\": %" PRId64 "}, ",
                    view->mem_util.threshold, view->mem_util.target);
    if (eviction->iteration_every)
        text_append(report, "\"ITERATION\": {\"every\": %" PRIu64 "}, ", eviction->iteration_every);
    text_append(report, "\"ID_COUNT\": {");
    const char *separator = "";
    for (uint32_t i = 0; i < in_force->table_count; i++) {
        const table_policy *policy = &in_force->tables[i].policy;
        if (!policy->rows_above) continue;
        text_append(report, "%s", separator);
        text_append_json(report, in_force->tables[i].name);
        text_append(report, ": {\"above\": %" PRIu64 ", \"target\": %" PRIu64 "}",
                    policy->rows_above, policy->rows_target);
        separator = ", ";
    }
    text_append(report, "}}, ");
}

static status report_settings(const request *asked, const settings *in_force, text *report)
{
    outlook view;
    char *json;
    TRY(look_at_machine(in_force, asked->ranks, &view));
    TRY(settings_describe(in_force, DESCRIBE_ALL, &json));
    status result = STATUS_OK;
    if (asked->json)
        report_json(in_force, json, &view, report);
    else
        result = report_text(in_force, json, &view, report);
    free(json);
    return result;
}

status run_check(const request *asked, text *report)
{
    ebb_config *config;
    settings in_force;
    TRY((status)ebb_config_create(&config));
    status result = (status)ebb_config_load(config, asked->subject);
    if (result == STATUS_OK) result = settings_resolve_policy(config, &in_force);
    ebb_config_destroy(config);
    TRY(result);
    result = report_settings(asked, &in_force, report);
    settings_free(&in_force);
    return result;
}
