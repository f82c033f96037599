/* The flags that every mode takes, and the store that they describe. */
#pragma once

#include "bench/base/flags.h"
#include "bench/base/report.h"
#include "kvstore/base/files.h"
#include "tbe/config/settings.h"

#include <ebbkv.h>

/* A result of the library as a status, with its message. */
status from_library(ebb_status result);
#define TRY_EBB(call) TRY(from_library(call))

/* The choices of a --dtype flag, in the order of ebb_dtype. */
#define DTYPES "fp32|fp16|bf16"

typedef struct common_options {
    bool json;
    const char *config_file;
    word_list settings; /* KEY=VALUE */
    const char *memory_limits;
    uint64_t threads;
    uint64_t seed;
    const char *last_layer; /* a mode's layer that overrides even the flags, or NULL */
} common_options;

extern const flag common_flags[];

/* A mode's own layers of config: see layer.h. In order, the layers are: `defaults`, the --config
 * file, `fixed`, and the flags. */
typedef struct mode_layers {
    const text *defaults;
    const text *fixed[2]; /* either may be NULL */
} mode_layers;

/* Whether the --config file gives any table a dim. */
status bench_config_has_tables(const common_options *options, bool *has_tables);

/* The settings that a store would open with. On failure there is nothing to free. */
status bench_config_resolve(const common_options *options, mode_layers layers, settings *resolved);

/* Collective. A new folder under `parent`, for a store's path. */
status bench_folder_create(const char *parent, file_path *path);

typedef struct bench_store {
    bool readonly; /* set by the caller, before bench_store_open */
    ebb_store *store;
    ebb_comm *comm;
    char *described;
} bench_store;

/* Collective. Zero `opened` first, and close it even if this fails. Refuses a config that does not
 * have the `features` and the `dim` that the mode will feed. A `dim` of 0 allows any. */
status bench_store_open(bench_store *opened, const common_options *options, mode_layers layers,
                        size_t features, uint32_t dim);

/* Collective. Closes the store, with a checkpoint if `result` is STATUS_OK. Returns the first
 * failure. */
status bench_store_close(bench_store *opened, status result);

/* Whether the store or any table has `key: word`. */
bool bench_store_has(const bench_store *opened, const char *key, const char *word);

status table_stats_at(ebb_store *store, size_t index, const char **name, ebb_table_stats *stats);

/* Sums over this rank's tables. */
status bench_store_totals(const bench_store *opened, ebb_table_stats *totals);

/* Adds this rank's memory limit and policy and, to JSON, every setting in force. */
status bench_store_report_settings(const bench_store *opened, report *results);

/* Collective. Adds a table with each rank's memory, rounds and disk traffic. */
status bench_store_report_ranks(const bench_store *opened, report *results);
