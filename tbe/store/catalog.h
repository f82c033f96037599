/* A store's settings, with its tables and features by name. Nothing here changes after open. */
#pragma once

#include "tbe/config/settings.h"

typedef struct table_catalog {
    settings config;
    struct name_entry *tables_by_name, *features_by_name; /* sorted */
    const char **table_names;
    table_policy *policies;
    uint64_t *table_keys; /* from the seed and the name; they seed new rows and rounding */
} table_catalog;

/* Fills the rest from `config`. After a failure it can still be freed. */
status catalog_index(table_catalog *catalog);
void catalog_free(table_catalog *catalog);

/* STATUS_INVALID_ARGUMENT if there is none of that name. */
status catalog_find_table(const table_catalog *catalog, const char *name, uint32_t *index);
status catalog_find_feature(const table_catalog *catalog, const char *name, uint32_t *index);
