/* An open RocksDB database, with ebbkv's options and errors.
 *
 * Data goes in as sorted table files, never through a memtable or a log. So a failed write leaves
 * it with the caller, and the database is whole in its files at any time. */
#pragma once

#include "kvstore/base/files.h"

#include <rocksdb/c.h>

/* About what RocksDB keeps in memory for each table file that it has open. */
enum { OPEN_FILE_BYTES = 16 * 1024, ALL_FILES = -1 };

typedef struct instance_options {
    size_t cache_bytes;
    int open_files; /* or ALL_FILES, which then survive their deletion */
    bool readonly, direct_reads;
} instance_options;

/* Zero it to start. */
typedef struct instance {
    rocksdb_t *rocks; /* NULL until it is open */
    rocksdb_column_family_handle_t *family;
    rocksdb_options_t *options;
    rocksdb_cache_t *cache;
    rocksdb_readoptions_t *reads, *uncached_reads;
} instance;

/* Table files that are written for ingestion must have these options too. */
rocksdb_options_t *instance_file_options(void);

/* Creates a writable database if need be. Close it even after a failure. */
status instance_open(const char *folder, const instance_options *options, instance *self);
void instance_close(instance *self);

/* Turns RocksDB's error, which may be NULL, into "cannot VERB the rows in FOLDER", and frees it. */
status instance_outcome(const char *folder, const char *verb, char *error);
