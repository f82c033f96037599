/* The user's own tables in place of a named workload's: from --config, or for the fields of --log.
 */
#pragma once

#include "bench/modes.h"
#include "bench/speed/replay.h"
#include "bench/speed/workload.h"

typedef struct own_tables {
    word_list rows_of, bags_of; /* NAME=N */
    source_options source;

    const char *origin; /* "config" or "log", or NULL if the workload is a named one */
    settings resolved;
    workload *parts;
    workload_feature *features;
    replay log;
    text table_layer;
} own_tables;

/* A mode that takes these flags must also take log_flags, with source.clicks for their values. */
extern const flag own_table_flags[];

/* Collective. Call it after parsing the flags. Gives `load` the tables of --config or --log, if
 * any, and checks `load`. With `fits_log`, the defaults of --steps and --warmup follow the log's
 * length. Zero `own` before parsing, and close it after the last use of `load`, even if this fails.
 */
status own_tables_open(own_tables *own, invocation *call, workload *load, bool fits_log);
void own_tables_close(own_tables *own);

/* Reports the workload. `name` is used unless the tables are the user's own. */
void own_tables_report(const own_tables *own, const workload *load, const char *name,
                       report *results);
