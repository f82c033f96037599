/* The lines of a file or of standard input, plain or gzipped, with LF, CRLF or CR between them. */
#pragma once

#include "kvstore/base/status.h"

#include <stdbool.h>
#include <stdint.h>
#include <zlib.h>

enum { MAX_LINE_BYTES = 65536 };

typedef struct line_reader {
    gzFile file;
    char *bytes; /* [start, end) has not been given out yet */
    size_t start, end;
    bool exhausted;
    bool after_cr;   /* an LF that comes next belongs to the last line */
    uint64_t number; /* of the line given out or refused last, from 1 */
} line_reader;

/* "-" is standard input. Close `reader` even if this fails. Messages do not name the file. */
status lines_open(line_reader *reader, const char *path);
void lines_close(line_reader *reader);

/* Gives `ahead` the next lines, as far as `reader` has buffered them, so the last may be cut short.
 * Close `ahead` even if this fails. */
status lines_preview(const line_reader *reader, line_reader *ahead);

/* *line is NULL at the end. It may be changed, and is valid until the next call. */
status lines_next(line_reader *reader, char **line);
