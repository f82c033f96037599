/* The subcommands of `ebbkv`. */
#pragma once

#include "kvstore/base/json.h"

typedef struct request {
    const char *subject;   /* the config or the path */
    char *const *subjects; /* that and, for `check`, further configs; then NULL */
    bool json, help, skip_damaged;
    uint64_t ranks;
    const uint64_t *step; /* &step_given, or NULL */
    uint64_t step_given;
    const char *table; /* or NULL */
    const char *out;
    const char *ids, *rows, *config; /* import's files. The last may be NULL */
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

/* Appends the JSON of settings_describe as YAML. */
status append_as_yaml(text *out, const char *json);
