/* Which kind of log a file is, and what each of its columns means. */
#pragma once

#include "bench/logs/cells.h"

#include <stdbool.h>

enum { MAX_FIELDS = 64, MAX_FIELD_NAME = 48, NO_COLUMN = MAX_CELLS };

typedef enum log_format { LOG_MOVIELENS, LOG_CRITEO, LOG_AVAZU } log_format;

/* The same for all logs of a format, whatever the order and the letter case of their columns. */
typedef struct log_schema {
    const char *format_name;
    bool has_times;
    size_t field_count;
    char names[MAX_FIELDS][MAX_FIELD_NAME];
} log_schema;

/* One id for each field. */
typedef struct example {
    double label; /* a click, or a rating */
    double time;
    uint64_t ids[MAX_FIELDS];
} example;

typedef enum field_kind { FIELD_ID, FIELD_REQUIRED_ID, FIELD_COUNT, FIELD_HOUR } field_kind;

typedef struct log_layout {
    log_format format;
    log_schema schema;
    const char *separator;
    size_t columns, label_column, time_column;
    size_t field_columns[MAX_FIELDS];
    field_kind field_kinds[MAX_FIELDS];
} log_layout;

typedef enum line_kind {
    LINE_BLANK,
    LINE_HEADER,
    LINE_ROW, /* has as many columns as some log without a header */
    LINE_UNKNOWN
} line_kind;

/* Looks at a line near the top of a file. A header or a row fills `layout`. */
status layout_guess(const char *line, log_layout *layout, line_kind *kind);

status layout_read_row(const log_layout *layout, const cells *row, example *read);

bool schemas_match(const log_schema *a, const log_schema *b);
