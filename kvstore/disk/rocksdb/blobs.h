/* Numbered strings of bytes that never change, each in a RocksDB table file of its own. No two
 * files overlap, so RocksDB never compacts them. It lists, checksums, links and deletes them.
 *
 * Each file's first and last pages are read both through RocksDB and straight from the file. If the
 * two agree, later reads take the fast path, which is one pread. Everything is thread-safe. */
#pragma once

#include "kvstore/base/alloc.h"

#include <stdint.h>

typedef struct blob_store blob_store;
typedef struct blob blob;
typedef struct blob_writer blob_writer;

typedef struct blob_options {
    size_t memory_bytes; /* for RocksDB's cache and open files */
    bool direct_reads, readonly;
    uint32_t file_count; /* of a readonly database, or more */
} blob_options;

/* A writable database is not opened or created until blobs_start or the first write. It also uses
 * names beside `folder` that start with it. Close the store even after a failure. */
status blobs_create(const char *folder, const blob_options *options, blob_store **created);
void blobs_close(blob_store *store);

/* Opens a database that exists. Claim its blobs with blob_attach, and then discard the rest. */
status blobs_start(blob_store *store);
status blob_attach(blob_store *store, uint32_t number, blob **attached);
void blobs_discard_unattached(blob_store *store);

/* Before any attach, between readonly stores: takes over what `previous` found out about the files
 * that are the same in both. */
void blobs_inherit(blob_store *store, const blob_store *previous,
                   bool (*is_same_file)(const void *context, const char *name),
                   const void *context);
bool blob_is_inherited(const blob *self);

/* Whether a readonly store has all its files open, and so survives their deletion. */
bool blobs_hold_files(const blob_store *store);

/* ---- Writing ---- */

/* A blob gets the next number, unless it is the root, by which the others are found. */
enum { ROOT_BLOB = 0 };

/* Call blob_end whatever the result. */
status blob_begin(blob_store *store, bool is_root, blob_writer **writer);
status blob_append(blob_writer *writer, const void *bytes, size_t count);

/* Frees the writer. If `so_far` is STATUS_OK, adds the blob to the database, whole or not at all.
 */
status blob_end(blob_writer *writer, status so_far, blob **written);

/* A discarded blob is deleted by the first blobs_sweep after its last release. */
void blob_discard(blob *self);
status blobs_sweep(blob_store *store);

/* Makes `folder`, on the same file system, a database with those blobs alone, by hard links where
 * it can. What it held is removed. */
status blobs_link(blob_store *store, blob *const *wanted, size_t count, const char *folder);

/* Notes that a checkpoint shares the blobs that were last linked, or that the store started with.
 */
void blobs_mark_shared(blob_store *store);

/* ---- Reading ---- */

void blob_retain(blob *self);
void blob_release(blob *self);
uint32_t blob_number(const blob *self);
uint64_t blob_bytes(const blob *self);
status blob_read(const blob *self, uint64_t offset, size_t count, void *out);

/* Fails with STATUS_CORRUPT: "FILE is damaged: WHAT". */
status blob_damaged(const blob *self, const char *what);

typedef struct blob_usage {
    uint64_t files, file_bytes;
    uint64_t slow_files;    /* read through RocksDB's API */
    uint64_t shared_bytes;  /* in files that a checkpoint links too */
    uint64_t written_bytes; /* since open */
    uint64_t memory_bytes;
} blob_usage;

blob_usage blobs_measure(blob_store *store);

/* Whether a database needs a file of that name to open, and whether the file never changes. */
bool database_file_is_needed(const char *name);
bool database_file_is_immutable(const char *name);
