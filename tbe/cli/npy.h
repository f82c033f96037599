/* Writes an array in NumPy's .npy format, row by row, without knowing its length at the start. The
 * file takes its name only once it is whole. */
#pragma once

#include "kvstore/base/files.h"

#include <stdio.h>

/* Zero it to start, and end with npy_close whatever happens. */
typedef struct npy_file {
    FILE *stream;
    file_path path, partial_path;
    uint32_t dim; /* floats in a row. 0: one uint64 */
    uint64_t rows;
} npy_file;

status npy_create(npy_file *file, const char *path, uint32_t dim);
status npy_append(npy_file *file, const void *row);

/* npy_finish completes and syncs the contents. npy_publish then gives the file its name. */
status npy_finish(npy_file *file);
status npy_publish(npy_file *file);

/* Removes a file that was not published. */
void npy_close(npy_file *file);
