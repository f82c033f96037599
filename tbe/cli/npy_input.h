/* Reads an array in NumPy's .npy format, some rows at a time. */
#pragma once

#include "kvstore/base/files.h"

#include <stdio.h>

/* Zero it to start, and end with npy_input_close whatever happens. */
typedef struct npy_input {
    FILE *stream;
    const char *path;
    char kind; /* 'i', 'u' or 'f' */
    size_t item_bytes;
    uint64_t rows, columns;
    bool is_fortran; /* column after column */
    off_t start;     /* of the items */
    uint64_t rows_read;
    buffer raw;
} npy_input;

/* Ids are integers in one dimension, or in one column or row. Rows are floats in two. */
status npy_open_ids(npy_input *file, const char *path);
status npy_open_rows(npy_input *file, const char *path);
void npy_input_close(npy_input *file);

/* Negative ids keep their bits as int64. */
status npy_read_ids(npy_input *file, size_t count, uint64_t *ids);
status npy_read_rows(npy_input *file, size_t count, float *values);

/* Call it after the last read. Refuses a file that holds more than the one array. */
status npy_check_end(const npy_input *file);
