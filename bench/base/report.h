/* A mode's results, written once and printed as JSON or as indented text and tables. */
#pragma once

#include "kvstore/base/json.h"

enum { REPORT_MAX_DEPTH = 8 };

typedef enum report_scope { SCOPE_SECTION, SCOPE_TABLE, SCOPE_ROW } report_scope;

/* To start a report, set `json` and zero the other fields. */
typedef struct report {
    bool json;
    json_writer writer; /* the output, if `json` is set */
    text out;           /* the output otherwise */
    text cells; /* of the open table, each ended by a NUL; its first row names the columns */
    text first_row;
    size_t columns, rows;
    report_scope scopes[REPORT_MAX_DEPTH];
    size_t depth;
} report;

/* A section holds values, sections and tables. A table holds rows, which all hold values with the
 * same keys. report_end closes any of the three. */
void report_section(report *results, const char *key);
void report_table(report *results, const char *key);
void report_row(report *results);
void report_end(report *results);

void report_string(report *results, const char *key, const char *value);
/* `value` is JSON already. */
void report_json(report *results, const char *key, const char *value);
void report_flag(report *results, const char *key, bool value);
void report_count(report *results, const char *key, uint64_t value);
void report_bytes(report *results, const char *key, uint64_t value);
/* NaN stands for a figure that could not be taken: null in JSON. */
void report_real(report *results, const char *key, double value);

/* Prints the report if `wanted`, and frees it. */
status report_finish(report *results, bool wanted);
