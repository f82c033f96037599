/* Makes a folder of table files a RocksDB database, by writing the two files that list them.
 *
 * RocksDB would write those itself if it ingested the files. But Debian's build aborts when a read
 * fails in an ingestion, and a database that has met an I/O error takes no more writes. So ebbkv
 * opens databases only to read them. */
#pragma once

#include "kvstore/disk/settings.h"

/* A table file, with the pages of one data file. */
typedef struct listed_table {
    uint64_t name, file_bytes; /* NAME.sst */
    uint32_t number;
    uint64_t last_page;
} listed_table;

/* Table files are named from here on, since RocksDB's manifest takes the number before. */
enum { FIRST_TABLE_NAME = 2, LISTING_FILES = 2 };

/* Sorts `tables`. `added` may be NULL, or is two zeroed files, which get their names and digests.
 */
status listing_write(const char *folder, listed_table *tables, size_t count, stored_file *added);
