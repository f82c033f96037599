/* Splits a line into cells, and reads the values in them. Messages say what was expected. */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_CELLS = 256 };

typedef struct cells {
    char *at[MAX_CELLS];
    size_t count;
    size_t filled; /* cells up to the last that is not empty */
} cells;

/* Splits `line` in place. Takes off quotes, and the spaces around each cell. libcsv would need as
 * much code, and has no separator of two bytes, such as MovieLens's "::". */
status cells_split(char *line, const char *separator, cells *row);

/* A number with a decimal point or a decimal comma. */
status cell_number(const char *cell, double *value);

/* 0 or 1. */
status cell_click(const char *cell, double *value);

/* Seconds since 1970: from seconds, from milliseconds, or from an ISO 8601 date. */
status cell_time(const char *cell, double *seconds);

/* Whether cell_time takes the cell as milliseconds. */
bool cell_is_milliseconds(const char *cell);

/* Seconds since 1970, from YYMMDDHH. */
status cell_hour(const char *cell, double *seconds);

/* A whole number that fits 64 bits is its own id, however it is padded. Other text is hashed. */
status cell_id(const char *cell, uint64_t *id);

/* Buckets a count by its logarithm, so that large counts that are close share an id. */
status cell_count_id(const char *cell, uint64_t *id);
