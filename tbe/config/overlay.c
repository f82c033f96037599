#include "tbe/config/overlay.h"

#include "tbe/config/source.h"

#include <stdlib.h>

#define ONLY_POLICY                                                                                \
    "set_policy changes only `eviction`, the tables' `eviction`, `memory.limit` and `disk.limit`"

void settings_take_policy(settings *into, const settings *from)
{
    into->memory_limit = from->memory_limit;
    into->disk_limit = from->disk_limit;
    into->eviction = from->eviction;
    into->defaults.policy = from->defaults.policy;
    for (uint32_t t = 0; t < into->table_count; t++)
        into->tables[t].policy = from->tables[t].policy;
}

static status check_tables(const ebb_config *base, const ebb_config *policy)
{
    for (uint32_t i = 0; i < layer_table_count(&policy->merged); i++) {
        const scope *table = layer_table(&policy->merged, i);
        const char *name = scope_name(policy, table);
        if (!layer_find_table(base, &base->merged, name))
            return REFUSE(policy, table->values[KEY_NAME].from, name, KEY_ROOT,
                          "the store has no such table, and set_policy cannot add one");
    }
    return STATUS_OK;
}

static status check_none_is_gone(const ebb_config *base, const ebb_config *laid)
{
    if (layer_table_count(&laid->merged) == layer_table_count(&base->merged)) return STATUS_OK;
    const char *name = NULL;
    for (uint32_t i = 0; !name || layer_find_table(laid, &laid->merged, name); i++)
        name = scope_name(base, layer_table(&base->merged, i));
    return FAIL(STATUS_BAD_CONFIG, ONLY_POLICY ", but the file no longer has table %s", name);
}

/* A description has a line for each top-level key and for each table. */
static status compare_descriptions(const char *before, const char *after)
{
    const char *line = after;
    for (; *after && *after == *before; before++, after++)
        if (*after == '\n') line = after + 1;
    if (*after == *before) return STATUS_OK;
    line += strspn(line, " ");
    size_t length = strcspn(line, "\n");
    const char *policy = memmem(line, length, ", \"eviction\"", strlen(", \"eviction\""));
    if (policy) length = (size_t)(policy - line);
    if (line[length - 1] == ',') length--;
    return FAIL(STATUS_BAD_CONFIG, ONLY_POLICY ", but this config would also change %.*s",
                (int)MIN(length, 600), line);
}

/* A setting that the policy only repeats is no change, so a store's whole file can be read anew. */
static status check_the_rest(const ebb_config *base, const settings *running, settings *resolved)
{
    settings allowed;
    char *before = NULL, *after = NULL;
    TRY(settings_resolve(base, &allowed));
    settings_take_policy(&allowed, resolved);
    for (uint32_t t = 0; t < allowed.table_count; t++) {
        double lr = allowed.tables[t].optimizer.lr = running->tables[t].optimizer.lr;
        if (!allowed.tables[t].names_lr && !resolved->tables[t].names_lr)
            resolved->tables[t].optimizer.lr = lr;
    }
    status result = settings_describe(&allowed, DESCRIBE_ALL, &before);
    if (result == STATUS_OK) result = settings_describe(resolved, DESCRIBE_ALL, &after);
    if (result == STATUS_OK) result = compare_descriptions(before, after);
    free(before);
    free(after);
    settings_free(&allowed);
    return result;
}

status overlay_create(const ebb_config *base, const settings *running, const ebb_config *policy,
                      overlay *laid)
{
    TRY(check_tables(base, policy));
    TRY(config_lay_over(base, policy, &laid->given));
    TRY(check_none_is_gone(base, laid->given));
    TRY(settings_resolve(laid->given, &laid->resolved));
    return check_the_rest(base, running, &laid->resolved);
}

void overlay_free(overlay *laid)
{
    config_free(laid->given);
    settings_free(&laid->resolved);
}
