/* A RocksDB database, open for reading, with ebbkv's options and errors. */
#pragma once

#include "kvstore/base/files.h"

#include <rocksdb/c.h>

/* OPEN_FILE_BYTES is about what RocksDB keeps in memory for each table file that it has open. */
enum { OPEN_FILE_BYTES = 16 * 1024, ALL_FILES = -1 };

typedef struct instance_options {
    size_t cache_bytes;
    int open_files; /* or ALL_FILES, which then survive their deletion */
    bool direct_reads;
} instance_options;

/* Zero it to start. */
typedef struct instance {
    rocksdb_t *rocks; /* NULL until it is open */
    rocksdb_column_family_handle_t *family;
    rocksdb_options_t *options;
    rocksdb_cache_t *cache;
    rocksdb_readoptions_t *reads, *uncached_reads;
} instance;

/* The options with which table files are written. */
rocksdb_options_t *instance_file_options(void);

/* Close it even after a failure. */
status instance_open(const char *folder, const instance_options *options, instance *self);
void instance_close(instance *self);

/* Turns RocksDB's error, which may be NULL, into "cannot VERB the rows in FOLDER", and frees it. */
status instance_outcome(const char *folder, const char *verb, char *error);
