/* Which kind of log a file is, and what each of its columns means. */
#pragma once

#include "bench/logs/cells.h"

#include <stdbool.h>

enum { MAX_FIELDS = 64, MAX_FIELD_NAME = 48, NO_COLUMN = MAX_CELLS };

typedef enum log_format {
    LOG_MOVIELENS,
    LOG_CRITEO,
    LOG_AVAZU,
    LOG_CATEGORIES, /* any other header */
    LOG_COLUMNS     /* as --columns says */
} log_format;

/* The same for all logs of a format, whatever the order and the letter case of their columns. */
typedef struct log_schema {
    const char *format_name;
    bool has_times;
    size_t field_count;
    char names[MAX_FIELDS][MAX_FIELD_NAME];
} log_schema;

/* One id for each field. */
typedef struct example {
    double label; /* a click, or a rating. 1 in a log that has neither */
    double time;
    uint64_t ids[MAX_FIELDS];
} example;

typedef enum field_kind { FIELD_ID, FIELD_REQUIRED_ID, FIELD_COUNT, FIELD_HOUR } field_kind;

typedef struct log_layout {
    log_format format;
    log_schema schema;
    const char *separator;
    bool has_ratings;     /* in label_column, in place of clicks */
    uint64_t header_hash; /* of the header's line, or 0 if there is none */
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

/* Looks at a line near the top of a file. A header or a row fills `layout`. `named` is from
 * layout_of_names, or NULL. */
status layout_guess(const char *line, const log_layout *named, log_layout *layout, line_kind *kind);

/* `names` has a name for each column, in order, as in "label,user,-,item". */
status layout_of_names(const char *names, log_layout *layout);

/* Takes a line of two or more words as a header, though none of them is a known name. Such a line
 * may as well be a title. `spare` has room for a copy of the line. */
bool layout_of_words(const char *line, char *spare, log_layout *layout);

/* Whether the line has the layout's number of columns. Splits `line` in place. */
bool layout_has_width(const log_layout *layout, char *line);

/* Whether a column named `label` may hold ratings. */
static inline bool layout_may_be_graded(const log_layout *layout)
{
    return layout->format != LOG_CRITEO && layout->format != LOG_AVAZU;
}

/* The field with that name, whatever its letter case and punctuation, or else MAX_FIELDS. */
size_t schema_find(const log_schema *schema, const char *name);

/* The first field with one of the usual names for a user, or for an item, or else MAX_FIELDS. */
typedef enum field_role { ROLE_USER, ROLE_ITEM } field_role;
size_t schema_find_role(const log_schema *schema, field_role role);

/* With `graded`, a label may be any number. */
status layout_read_row(const log_layout *layout, const cells *row, bool graded, example *read);

/* Writes the fields' names, with commas between them. */
void schema_list(const log_schema *schema, char *names, size_t size);

bool schemas_match(const log_schema *a, const log_schema *b);
