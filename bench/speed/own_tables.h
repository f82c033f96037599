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

/* They go with log_flags, whose values are source.clicks. */
extern const flag own_table_flags[];

/* Collective. Once the flags are parsed, gives `load` the user's tables if they ask for that, and
 * checks it. With `fits_log`, steps that no flag has set are fitted to the length of the log. Zero
 * `own` before parsing, and close it after the last use of `load`, even if this fails. */
status own_tables_open(own_tables *own, invocation *call, workload *load, bool fits_log);
void own_tables_close(own_tables *own);

/* Adds the workload, which is called `name` if it is a named one. */
void own_tables_report(const own_tables *own, const workload *load, const char *name,
                       report *results);
