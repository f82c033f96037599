/* A config as it was given: each key's latest value and where that came from, with no defaults.
 *
 *     YAML -> document -> layer --merge--> ebb_config --resolve--> settings
 *
 * Values refer to strings and features by offset, so a config is copied buffer by buffer. The
 * pools only grow, so a refused layer is undone by cutting them back. */
#pragma once

#include "tbe/config/keys.h"
#include "tbe/config/settings.h"
#include "tbe/config/units.h"

typedef struct origin {
    uint32_t source; /* the layer's name in the strings, so later layers have higher ones */
    uint32_t line;   /* 0: not from a text */
} origin;

typedef struct given {
    bool is_set;
    bool was_off; /* a section that some layer has turned off, which cleared its keys */
    origin from;
    union {
        bool on;         /* a section */
        uint32_t string; /* a name or a path. 0: none */
        int choice;      /* or a CUDA device */
        uint64_t count;
        double number;
        amount size;
        duration span;
        struct {
            uint32_t first, count;
        } features;
    };
} given;

/* The top level, or a table. */
typedef struct scope {
    given values[KEY_COUNT];
    /* Tables are in the order in which they got their dims, so that a policy file that only
     * mentions some does not reorder the output of the code that defines them. */
    uint32_t position;
} scope;

typedef struct given_feature {
    given name, pool;
} given_feature;

typedef struct pool {
    buffer bytes;
    size_t used;
} pool;

typedef struct layer {
    scope top;
    pool tables; /* of scope */
} layer;

struct ebb_config {
    layer merged;
    uint32_t tables_with_dims;
    pool strings;
    pool features; /* of given_feature */
    pool sources;  /* see source.h */
};

status pool_append(pool *to, const void *bytes, size_t count);
status draft_add_string(ebb_config *config, const char *string, uint32_t *offset);

static inline const char *draft_string(const ebb_config *config, uint32_t offset)
{
    return (const char *)config->strings.bytes.data + offset;
}

/* NULL for the top level. */
static inline const char *scope_name(const ebb_config *config, const scope *keys)
{
    const given *name = &keys->values[KEY_NAME];
    return name->is_set ? draft_string(config, name->string) : NULL;
}

static inline uint32_t layer_table_count(const layer *keys)
{
    return (uint32_t)(keys->tables.used / sizeof(scope));
}

static inline scope *layer_table(const layer *keys, uint32_t index)
{
    return (scope *)keys->tables.bytes.data + index;
}

scope *layer_find_table(const ebb_config *config, const layer *keys, const char *name);

/* Merges `added` into the config. A failure leaves the config as it was. */
status draft_merge(ebb_config *config, const layer *added);

/* Sets the message to "FILE:LINE: KEY: " and the rest. `table` may be NULL. */
void draft_set_message(const ebb_config *config, origin from, const char *table, config_key key,
                       const char *format, ...) PRINTF_LIKE(5);
#define REFUSE(...) (draft_set_message(__VA_ARGS__), STATUS_BAD_CONFIG)
