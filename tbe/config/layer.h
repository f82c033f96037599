/* Turns a document into a layer, checking each key and value by itself. */
#pragma once

#include "tbe/config/document.h"
#include "tbe/config/draft.h"

/* Where a document goes: the top level by default, or one dotted key of it or of a table. */
typedef struct layer_target {
    const char *table;
    const char *dotted_key;
} layer_target;

/* Adds to the config's pools, and to *read, which starts as zeros. */
status layer_read(ebb_config *config, const document *tree, uint32_t source, layer_target target,
                  layer *read);

/* Whether a table has that dotted key. */
bool is_table_key(const char *dotted_key);
