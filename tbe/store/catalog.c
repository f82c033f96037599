#include "tbe/store/catalog.h"

#include "kvstore/base/alloc.h"
#include "kvstore/row/hash.h"

#include <stdlib.h>

typedef struct name_entry {
    const char *name;
    uint32_t index;
} name_entry;

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const name_entry *)a)->name, ((const name_entry *)b)->name);
}

static void list_policies(table_catalog *catalog, bool for_reader)
{
    for (uint32_t t = 0; t < catalog->config.table_count; t++) {
        catalog->policies[t] = catalog->config.tables[t].policy;
        /* A reader's memory is a cache, which must stay in budget whatever the trainer keeps. */
        if (!for_reader) continue;
        catalog->policies[t].action = ACTION_SPILL;
        catalog->policies[t].min_rows = 0;
    }
}

void catalog_take_policy(table_catalog *catalog, overlay *laid, bool for_reader)
{
    config_free(catalog->given);
    catalog->given = laid->given;
    laid->given = NULL;
    settings_take_policy(&catalog->config, &laid->resolved);
    list_policies(catalog, for_reader);
}

status catalog_index(table_catalog *catalog, bool for_reader)
{
    const settings *config = &catalog->config;
    TRY(ALLOC(catalog->tables_by_name, config->table_count));
    TRY(ALLOC(catalog->features_by_name, config->feature_count));
    TRY(ALLOC(catalog->table_names, config->table_count));
    TRY(ALLOC(catalog->policies, config->table_count));
    TRY(ALLOC(catalog->table_keys, config->table_count));
    for (uint32_t t = 0; t < config->table_count; t++) {
        const table_settings *table = &config->tables[t];
        catalog->tables_by_name[t] = (name_entry){table->name, t};
        catalog->table_names[t] = table->name;
        catalog->table_keys[t] = hash_of_string(config->seed, table->name);
    }
    list_policies(catalog, for_reader);
    for (uint32_t f = 0; f < config->feature_count; f++)
        catalog->features_by_name[f] = (name_entry){config->features[f].name, f};
    qsort(catalog->tables_by_name, config->table_count, sizeof(name_entry), compare_names);
    qsort(catalog->features_by_name, config->feature_count, sizeof(name_entry), compare_names);
    return STATUS_OK;
}

void catalog_free(table_catalog *catalog)
{
    free(catalog->tables_by_name);
    free(catalog->features_by_name);
    free(catalog->table_names);
    free(catalog->policies);
    free(catalog->table_keys);
    settings_free(&catalog->config);
    config_free(catalog->given);
}

static status find_name(const name_entry *sorted, uint32_t count, const char *kind,
                        const char *name, uint32_t *index)
{
    if (!name) return FAIL(STATUS_INVALID_ARGUMENT, "a %s's name is NULL", kind);
    const name_entry *found =
        bsearch(&(name_entry){name, 0}, sorted, count, sizeof *sorted, compare_names);
    if (!found)
        return FAIL(STATUS_INVALID_ARGUMENT, "there is no %s named \"%.255s\"; there %s \"%s\"%s",
                    kind, name, count > 1 ? "are" : "is only", sorted[0].name,
                    count > 1 ? " and others" : "");
    *index = found->index;
    return STATUS_OK;
}

status catalog_find_table(const table_catalog *catalog, const char *name, uint32_t *index)
{
    return find_name(catalog->tables_by_name, catalog->config.table_count, "table", name, index);
}

status catalog_find_feature(const table_catalog *catalog, const char *name, uint32_t *index)
{
    return find_name(catalog->features_by_name, catalog->config.feature_count, "feature", name,
                     index);
}
