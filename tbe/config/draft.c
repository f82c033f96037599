#include "tbe/config/draft.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_POOL_BYTES = 1 << 30 };

status pool_append(pool *to, const void *bytes, size_t count)
{
    if (to->used + count > MAX_POOL_BYTES)
        return FAIL(STATUS_BAD_CONFIG, "the config's layers add up to more than 1 GiB");
    TRY(buffer_extend(&to->bytes, to->used + count));
    if (count) memcpy((char *)to->bytes.data + to->used, bytes, count);
    to->used += count;
    return STATUS_OK;
}

status draft_add_string(ebb_config *config, const char *string, uint32_t *offset)
{
    *offset = (uint32_t)config->strings.used;
    return pool_append(&config->strings, string, strlen(string) + 1);
}

scope *layer_find_table(const ebb_config *config, const layer *keys, const char *name)
{
    for (uint32_t i = 0; i < layer_table_count(keys); i++) {
        scope *table = layer_table(keys, i);
        if (strcmp(draft_string(config, table->values[KEY_NAME].string), name) == 0) return table;
    }
    return NULL;
}

static bool clears_its_keys(const given *section)
{
    return section->is_set && (!section->on || section->was_off);
}

static void merge_scope(scope *into, const scope *added)
{
    for (config_key key = KEY_ROOT + 1; key < KEY_COUNT; key++) {
        bool was_off = key_is_section(key) && (clears_its_keys(&into->values[key]) ||
                                               clears_its_keys(&added->values[key]));
        if (added->values[key].is_set)
            into->values[key] = added->values[key];
        else if (clears_its_keys(&added->values[key_rules[key].parent]))
            into->values[key] = (given){0};
        into->values[key].was_off = was_off;
    }
}

status draft_merge(ebb_config *config, const layer *added)
{
    layer *merged = &config->merged;
    uint32_t count = layer_table_count(merged);
    for (uint32_t i = 0; i < layer_table_count(added); i++) {
        const scope *table = layer_table(added, i);
        count += !layer_find_table(config, merged, scope_name(config, table));
        if (count > MAX_TABLES)
            return REFUSE(config, table->values[KEY_NAME].from, NULL, KEY_TABLES,
                          "too many tables: the limit is %d", MAX_TABLES);
    }
    TRY(buffer_extend(&merged->tables.bytes, count * sizeof(scope)));

    merge_scope(&merged->top, &added->top);
    for (uint32_t i = 0; i < layer_table_count(added); i++) {
        const scope *table = layer_table(added, i);
        scope *into = layer_find_table(config, merged, scope_name(config, table));
        if (!into) {
            into = layer_table(merged, layer_table_count(merged));
            *into = (scope){0};
            merged->tables.used += sizeof(scope);
        }
        if (table->values[KEY_DIM].is_set && !into->values[KEY_DIM].is_set)
            into->position = config->tables_with_dims++;
        merge_scope(into, table);
    }
    return STATUS_OK;
}

status config_create(ebb_config **config)
{
    uint32_t none;
    TRY(ALLOC(*config, 1));
    status result = draft_add_string(*config, "", &none);
    if (result == STATUS_OK) return result;
    config_free(*config);
    *config = NULL;
    return result;
}

static status copy_pools(const ebb_config *from, ebb_config *to)
{
    to->merged.top = from->merged.top;
    to->tables_with_dims = from->tables_with_dims;
    TRY(pool_append(&to->merged.tables, from->merged.tables.bytes.data, from->merged.tables.used));
    TRY(pool_append(&to->strings, from->strings.bytes.data, from->strings.used));
    TRY(pool_append(&to->sources, from->sources.bytes.data, from->sources.used));
    return pool_append(&to->features, from->features.bytes.data, from->features.used);
}

status config_copy(const ebb_config *config, ebb_config **copy)
{
    TRY(ALLOC(*copy, 1));
    status result = copy_pools(config, *copy);
    if (result == STATUS_OK) return result;
    config_free(*copy);
    *copy = NULL;
    return result;
}

void config_free(ebb_config *config)
{
    if (!config) return;
    buffer_free(&config->merged.tables.bytes);
    buffer_free(&config->strings.bytes);
    buffer_free(&config->features.bytes);
    buffer_free(&config->sources.bytes);
    free(config);
}

uint32_t config_defined_tables(const ebb_config *config)
{
    return config->tables_with_dims;
}

void draft_set_message(const ebb_config *config, origin from, const char *table, config_key key,
                       const char *format, ...)
{
    char problem[STATUS_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);

    text place = {0};
    const char *source = draft_string(config, from.source);
    if (*source && from.line)
        text_append(&place, "%s:%u: ", source, from.line);
    else if (*source)
        text_append(&place, "%s: ", source);
    key_append_path(&place, table, key);
    if (table || key != KEY_ROOT) text_append(&place, ": ");
    char *prefix;
    (void)text_finish(&place, &prefix); /* out of memory, the problem alone will do */
    status_set_message("%s%s", prefix ? prefix : "", problem);
    free(prefix);
}
