/* Writes an array in NumPy's .npy format, row by row, without knowing its length at the start. The
 * file takes its name only once it is whole. */
#pragma once

#include "kvstore/base/files.h"

#include <stdio.h>

typedef enum npy_type { NPY_ID, NPY_FLOAT, NPY_BYTE } npy_type;

/* Zero it to start, and end with npy_close whatever happens. */
typedef struct npy_file {
    FILE *stream;
    file_path path, partial_path;
    npy_type type;
    uint32_t columns; /* 0: the array has one dimension */
    uint64_t rows;
} npy_file;

status npy_create(npy_file *file, const char *path, npy_type type, uint32_t columns);
status npy_append(npy_file *file, const void *row);

/* npy_finish completes and syncs the contents. npy_publish then gives the file its name. */
status npy_finish(npy_file *file);
status npy_publish(npy_file *file);

/* Removes a file that was not published. */
void npy_close(npy_file *file);
