/* The RocksDB table file that holds one data file: writing it, and reading it without RocksDB.
 *
 * A data file is cut into pages, each under the key (file number, page number). A page is larger
 * than a block, so each gets a block of its own. In this plain layout its place can be computed:
 *
 *     | 3 lengths | key | sequence | page 0 | restart point | trailer | 3 lengths | key | ...
 */
#pragma once

#include "kvstore/base/files.h"

enum { PAGE_BYTES = 60 * 1024 };

typedef struct table_writer table_writer;

/* Starts a draft at `path`. Free the writer even after a failure. */
status table_writer_open(const char *path, uint32_t number, table_writer **opened);
status table_writer_append(table_writer *self, const void *bytes, size_t count);

/* Syncs the draft, and renames it to `path`. The digest is of the bytes as they were written. */
status table_writer_finish(table_writer *self, const char *path, file_digest *digest);

/* Removes a draft that was not finished. */
void table_writer_free(table_writer *self);

/* Where a byte of a page lies in the file. The page has `page_bytes` in all. */
uint64_t table_file_place(uint64_t page, size_t page_bytes, size_t offset);

/* ---- Both set errno if they fail. A `direct` file was opened with O_DIRECT ---- */

/* Reads a part of one page. */
bool table_file_read(int file, bool direct, void *out, size_t count, uint64_t at);

/* Gives the page's size, or 0 if the page is not where the plain layout has it. */
bool table_file_find_page(int file, bool direct, uint32_t number, uint64_t page,
                          size_t *page_bytes);
