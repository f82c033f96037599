/* The subcommands of `ebbkv`. */
#pragma once

#include "kvstore/base/json.h"

#include <ebbkv.h>

typedef struct request {
    const char *subject;   /* the config or the path */
    char *const *subjects; /* that, and any further configs or the destination; then NULL */
    bool json, help, skip_damaged, packed;
    uint64_t ranks;
    const uint64_t *step, *since; /* each is NULL, or points to one of the next two */
    uint64_t step_given, since_given;
    const char *out;
    const char *ids, *rows, *config; /* import's files. Only `rows` is never NULL */

    /* The options that may be repeated, with room for every argument. */
    const char **tables;
    ebb_pair *renames, *dtypes, *optimizers;
    size_t table_count, rename_count, dtype_count, optimizer_count;
    const char *dtype, *optimizer; /* of all tables, or NULL */
} request;

/* A subcommand writes both forms of its report, and main prints the one that was asked for, even if
 * the subcommand fails. main opens the outermost JSON object, and adds "ok" and any "error". */
typedef struct report {
    text plain;
    json_writer json;
} report;

status run_check(const request *asked, report *out);
status run_info(const request *asked, report *out);
status run_verify(const request *asked, report *out);
status run_export(const request *asked, report *out);
status run_import(const request *asked, report *out);
status run_convert(const request *asked, report *out);

/* Appends the JSON of settings_describe as YAML. */
status append_as_yaml(text *out, const char *json);
