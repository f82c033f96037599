/* `ebbkv check`. Its text is itself a config: the settings in force, then comments. */
#include "kvstore/disk/row_file.h"
#include "kvstore/memory/shard.h"
#include "tbe/cli/commands.h"
#include "tbe/config/review.h"
#include "tbe/config/source.h"

#include <inttypes.h>
#include <stdlib.h>

/* The memory triggers on this machine, in bytes. */
typedef struct outlook {
    memory_reading reading;
    uint32_t ranks;
    int64_t total, free;
    levels free_mem, mem_util;
    int64_t room;      /* the most that a rank's store holds before a memory round */
    const char *bound; /* what sets the total */
} outlook;

static status read_memory(const meminfo *source, amount limit, memory_reading *reading)
{
    TRY(meminfo_read(source, 0, reading));
    return meminfo_read(source, amount_bytes(limit, reading->shared_total), reading);
}

static int64_t room_for_store(const eviction_policy *policy, const outlook *view)
{
    int64_t reserve = policy->free_mem.on ? view->free_mem.threshold : 0;
    int64_t room = MIN(view->reading.limit_free - reserve,
                       (view->reading.shared_free - reserve) / view->ranks);
    return CLAMP(room, 0, policy->mem_util.on ? view->mem_util.threshold : INT64_MAX);
}

static status look_at_machine(const settings *in_force, uint32_t ranks, outlook *view)
{
    meminfo *source;
    memory_reading reading;
    TRY(meminfo_open("", &source));
    meminfo_assume_ranks(source, ranks);
    status result = read_memory(source, in_force->memory_limit, &reading);
    meminfo_close(source);
    TRY(result);
    int64_t total = reading_total(&reading);
    *view =
        (outlook){.reading = reading,
                  .ranks = ranks,
                  .total = total,
                  .free = reading_free(&reading),
                  .free_mem = free_mem_levels(&in_force->eviction, total),
                  .mem_util = mem_util_levels(&in_force->eviction, reading_share(&reading)),
                  .bound = total == reading.limit ? reading.limit_name : "the host or its cgroups"};
    view->room = room_for_store(&in_force->eviction, view);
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
    if (view->free >= below)
        text_append(&out->plain, " That is %s from now.", size_label(view->free - below).chars);
    text_append(&out->plain, "\n");
}

static void report_mem_util(const outlook *view, report *out)
{
    int64_t above = view->mem_util.threshold, target = view->mem_util.target;
    put_pair(&out->json, "MEM_UTIL", "above_bytes", above, "target_bytes", target);
    text_append(&out->plain,
                "# MEM_UTIL   fires when a rank's store passes %s, and evicts down to %s.\n",
                size_label(above).chars, size_label(target).chars);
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
        if (!above || table->policy.action == ACTION_KEEP) continue;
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

/* ---- What the limits come to ---- */

static int64_t bytes_of(uint64_t rows, size_t row_bytes)
{
    return (int64_t)fmin((double)rows * (double)row_bytes, 0x1p62);
}

static void report_rows(const char *key, const char *words, uint64_t rows, size_t row_bytes,
                        report *out)
{
    put_pair(&out->json, key, "rows", (int64_t)rows, "bytes", bytes_of(rows, row_bytes));
    text_append(&out->plain, "#   %-26s %" PRIu64 " rows, %s\n", words, rows,
                size_label(bytes_of(rows, row_bytes)).chars);
}

static void report_table(const settings *in_force, const table_settings *table, const outlook *view,
                         report *out)
{
    const table_policy *policy = &table->policy;
    size_t in_memory = shard_row_bytes(&table->shape), on_disk = stored_size(&table->shape, true);
    json_open(&out->json, table->name, JSON_OBJECT);
    json_count(&out->json, "row_bytes", in_memory);
    json_count(&out->json, "disk_row_bytes", on_disk);
    text_append(&out->plain, "# A row of %s takes %zu bytes in memory, and %zu on disk.\n",
                table->name, in_memory, on_disk);
    report_rows("memory", "alone in a rank's memory:", (uint64_t)view->room / in_memory, in_memory,
                out);
    if (policy->rows_above && policy->action != ACTION_KEEP) {
        report_rows("above", "ID_COUNT's above:", policy->rows_above, in_memory, out);
        report_rows("target", "ID_COUNT's target:", policy->rows_target, in_memory, out);
    }
    if (policy->min_rows) report_rows("min_rows", "min_rows:", policy->min_rows, in_memory, out);
    if (in_force->disk_limit.value > 0) {
        report_rows("disk", "alone in disk.limit:", (uint64_t)in_force->disk_limit.value / on_disk,
                    on_disk, out);
        if (policy->action == ACTION_SPILL)
            text_append(&out->plain, "#   Past disk.limit, its oldest rows are forgotten.\n");
    }
    json_close(&out->json);
}

static void report_tables(const settings *in_force, const outlook *view, report *out)
{
    json_integer(&out->json, "room_bytes", view->room);
    text_append(&out->plain,
                "# So a rank's store has room for %s, less what the trainer itself takes.\n",
                size_label(view->room).chars);
    if (!in_force->table_count)
        text_append(&out->plain, "# This is a policy: code must add the tables.\n");
    json_open(&out->json, "tables", JSON_OBJECT);
    for (const table_settings *table = in_force->tables;
         table < in_force->tables + in_force->table_count; table++) {
        if (table->shape.dim)
            report_table(in_force, table, view, out);
        else
            text_append(&out->plain, "# Table %s has no dim: code must add it.\n", table->name);
    }
    json_close(&out->json);
}

/* ---- Warnings ---- */

static void put_warning(void *context, const char *warning)
{
    report *out = context;
    json_string(&out->json, NULL, warning);
    text_append(&out->plain, "# Warning: %s.\n", warning);
}

static void report_warnings(const settings *in_force, const outlook *view, report *out)
{
    const eviction_policy *policy = &in_force->eviction;
    json_open(&out->json, "warnings", JSON_ARRAY);
    review_policy(in_force, put_warning, out);
    review_memory(in_force, &view->reading, view->ranks, put_warning, out);
    /* A store cannot say these at open, as free memory comes and goes. */
    if (policy->free_mem.on && view->free_mem.target < view->total &&
        view->free < view->free_mem.threshold)
        put_warning(out, "FREE_MEM would fire at once");
    if (policy->mem_util.on && view->mem_util.threshold < reading_share(&view->reading) &&
        view->mem_util.threshold > view->room)
        put_warning(out, "with what is free now, memory runs out first, before MEM_UTIL fires");
    const char *scratch = in_force->scratch ? in_force->scratch : in_force->path;
    review_scratch(scratch ? scratch : default_scratch(), put_warning, out);
    json_close(&out->json);
}

static status report_settings(const request *asked, const settings *in_force, report *out)
{
    outlook view;
    char *described;
    TRY(look_at_machine(in_force, (uint32_t)asked->ranks, &view));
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
    report_tables(in_force, &view, out);
    report_warnings(in_force, &view, out);
    return STATUS_OK;
}

/* A file that sets nothing is valid YAML, but most often the remains of a failed write. */
static status add_file(ebb_config *config, const char *file)
{
    ebb_config *alone;
    TRY((status)ebb_config_create(&alone));
    status result = (status)ebb_config_load(alone, file);
    if (result == STATUS_OK && config_is_empty(alone))
        result =
            FAIL(STATUS_BAD_CONFIG, "%s sets nothing: it is empty, or has only comments", file);
    if (result == STATUS_OK) result = config_add_layers(config, alone);
    ebb_config_destroy(alone);
    return result;
}

status run_check(const request *asked, report *out)
{
    ebb_config *config;
    settings in_force;
    TRY((status)ebb_config_create(&config));
    status result = STATUS_OK;
    for (char *const *file = asked->subjects; *file && result == STATUS_OK; file++)
        result = add_file(config, *file);
    if (result == STATUS_OK) result = settings_resolve_policy(config, &in_force);
    ebb_config_destroy(config);
    TRY(result);
    result = report_settings(asked, &in_force, out);
    settings_free(&in_force);
    return result;
}
