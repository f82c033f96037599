/* The table file that holds one blob: writing it, and reading it without RocksDB.
 *
 * A blob is cut into pages, each under the key (blob number, page number). A page is larger than a
 * block, so each gets a block of its own, and its place in the file can be computed:
 *
 *     | 3 lengths | key | sequence | page 0 | restart point | trailer | 3 lengths | key | ...
 */
#pragma once

#include "kvstore/base/files.h"

enum { PAGE_BYTES = 60 * 1024 };

typedef struct table_writer table_writer;

/* Starts a new file at `path`. Free the writer even after a failure. */
status table_writer_open(const char *path, uint32_t blob_number, table_writer **opened);
status table_writer_append(table_writer *self, const void *bytes, size_t count);
status table_writer_finish(table_writer *self);

/* Removes `path` too, so link the file elsewhere first. */
void table_writer_free(table_writer *self);

/* Reads part of one page, which has `page_bytes` in all. Sets errno if it fails. A `direct` file
 * was opened with O_DIRECT. */
bool table_file_read(int file, bool direct, uint64_t page, size_t page_bytes, size_t offset,
                     size_t count, void *out);
