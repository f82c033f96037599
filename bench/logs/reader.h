/* The rows of one or more logs of the same format, read as a stream. A bad line stops it. */
#pragma once

#include "bench/logs/layout.h"
#include "bench/logs/lines.h"

#include <stdio.h>

typedef struct log_reader {
    const char *const *paths;
    size_t path_count, opened;
    FILE *notes; /* for each guess, and each line that is skipped but not blank. May be NULL */
    bool graded; /* a label may be any number */
    bool noted_milliseconds;
    log_layout named; /* by --columns, if it has any columns */
    line_reader lines;
    log_layout layout;
    char *first_row; /* of a file without a header, until it has been read */
    char *spare;     /* a copy of the line being read */
} log_reader;

/* Opens the first file, and finds its layout. Close `reader` even if this fails. `columns` is
 * for layout_of_names, or NULL. */
status log_open(log_reader *reader, const char *const *paths, size_t count, const char *columns,
                bool graded, FILE *notes);

/* Writes a line to the notes, after the name of the file that is being read. */
void log_note(const log_reader *reader, const char *format, ...) PRINTF_LIKE(2);

void log_close(log_reader *reader);

status log_next(log_reader *reader, example *read, bool *found);

/* Puts the file and the line that was read last before the message of a failure. */
status log_locate(const log_reader *reader, status result);
