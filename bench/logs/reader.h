/* The rows of one or more logs of the same format, read as a stream. A bad line stops it. */
#pragma once

#include "bench/logs/layout.h"
#include "bench/logs/lines.h"

#include <stdio.h>

typedef struct log_reader {
    const char *const *paths;
    size_t path_count, opened;
    FILE *notes; /* names each line that is neither blank nor a row nor the header. May be NULL */
    line_reader lines;
    log_layout layout;
    char *first_row; /* of a file without a header, until it has been read */
    char *spare;     /* a copy of the line being read */
} log_reader;

/* Opens the first file, and finds its layout. Close `reader` even if this fails. */
status log_open(log_reader *reader, const char *const *paths, size_t count, FILE *notes);
void log_close(log_reader *reader);

status log_next(log_reader *reader, example *read, bool *found);

/* Puts the file and the line that was read last before the message of a failure. */
status log_locate(const log_reader *reader, status result);
