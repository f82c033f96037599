/* A store's settings, with its tables and features by name. After open only the policy changes,
 * under the store's lock. */
#pragma once

#include "tbe/config/overlay.h"

typedef struct table_catalog {
    ebb_config *given; /* the layers that `config` was resolved from */
    settings config;
    struct name_entry *tables_by_name, *features_by_name; /* sorted */
    const char **table_names;
    table_policy *policies;
    uint64_t *table_keys; /* from the seed and the name; they seed new rows and rounding */
} table_catalog;

/* Fills the rest from `config`. After a failure it can still be freed. */
status catalog_index(table_catalog *catalog, bool for_reader);
void catalog_free(table_catalog *catalog);

/* Takes the overlay's policy and its layers. Names and pointers stay valid. */
void catalog_take_policy(table_catalog *catalog, overlay *laid, bool for_reader);

/* STATUS_INVALID_ARGUMENT if there is none of that name. */
status catalog_find_table(const table_catalog *catalog, const char *name, uint32_t *index);
status catalog_find_feature(const table_catalog *catalog, const char *name, uint32_t *index);
