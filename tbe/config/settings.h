/* A config, resolved: checked as a whole, with defaults and per-table overrides filled in. */
#pragma once

#include "eviction/policy.h"
#include "kvstore/base/status.h"
#include "tbe/kernels/model.h"

#include <ebbkv.h>

enum { MAX_TABLES = 4096, MAX_FEATURES = 65536, MAX_NAME_BYTES = 255, MAX_THREADS = 1024 };

typedef struct table_settings {
    char *name;
    row_shape shape;
    uint64_t expected_rows; /* on all ranks. A hint for a GPU's cache, or 0 */
    initializer init;
    optimizer_settings optimizer;
    table_policy policy;
    bool names_lr; /* if not, a trainer takes the rate of the checkpoint that it resumes */
} table_settings;

typedef struct feature_settings {
    char *name;
    uint32_t table;
    pooling pool;
    bool names_pooling;
} feature_settings;

typedef struct settings {
    char *path;                /* or NULL */
    char *scratch;             /* or NULL */
    uint32_t keep_checkpoints; /* 0: auto, which is what the path records */
    uint64_t seed;
    uint32_t threads; /* 0: auto */
    int cuda_device;  /* -1: cpu */
    bool caller_routes;
    bool mean_gradients;
    double timeout_seconds;
    amount memory_limit; /* a fraction is of the host or cgroup. 0: auto */
    amount device_memory;
    amount disk_limit; /* in bytes. 0: none */
    bool direct_reads;
    eviction_policy eviction;
    table_settings defaults; /* what a table inherits; it has no name or dim */
    table_settings *tables;
    uint32_t table_count;
    feature_settings *features; /* table by table, in config order */
    uint32_t feature_count;
} settings;

status config_create(ebb_config **config);
status config_copy(const ebb_config *config, ebb_config **copy);
void config_free(ebb_config *config);

/* Counts the tables that have a dim. A policy may leave a table's dim to a later layer. */
uint32_t config_defined_tables(const ebb_config *config);

/* The config may have no tables. On failure there is nothing to free. */
status settings_resolve(const ebb_config *config, settings *resolved);

/* As settings_resolve, but accepts tables that have no dim yet. They come last, with a dim of 0. */
status settings_resolve_policy(const ebb_config *config, settings *resolved);

void settings_free(settings *resolved);

typedef enum describe_scope {
    DESCRIBE_ALL,
    DESCRIBE_SHARED, /* what all ranks must agree on: no path, scratch, threads, device, memory,
                        disk or rows */
    DESCRIBE_TABLES  /* the `tables` key alone, with what they inherit, but no `eviction` */
} describe_scope;

/* JSON that ebb_config_parse accepts, with one top-level key or table on each line. Equal settings
 * give equal text. */
status settings_describe(const settings *resolved, describe_scope scope, char **json);

/* The names that a config uses. */
const char *dtype_name(dtype type);
const char *optimizer_name(optimizer_type type);
