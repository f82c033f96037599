/* Data files: numbered strings of bytes that never change, each in a RocksDB table file of its own.
 * A read is one pread. If a table file lacks the plain layout of table_file.h, as a later RocksDB's
 * might, it goes through RocksDB's API instead. Everything here is thread-safe. */
#pragma once

#include "kvstore/base/read_ring.h"
#include "kvstore/disk/rocksdb/listing.h"

#include <stdatomic.h>

/* A folder of data files. */
typedef struct file_store file_store;

typedef struct data_file {
    file_store *store;
    uint64_t name;   /* NAME.sst */
    uint32_t number; /* in its keys */
    uint64_t bytes;
    file_digest digest; /* of the table file, as it was written */
    bool plain;
    atomic_bool damaged; /* a read or a checksum has shown it. It is never cleared */

    /* The store's own. */
    int descriptor; /* or NO_DESCRIPTOR: each read then opens the file */
    atomic_uint references;
    atomic_bool shared;
    bool is_listed; /* for RocksDB's API */
} data_file;

/* A writable store creates its folder with the first file, and again if the folder is deleted. */
status files_create(const char *folder, const disk_settings *settings, bool readonly,
                    file_store **created);

/* Release every file first. It deletes none. */
void files_close(file_store *store);

/* Takes in a shard's table files, which lie in the store's folder. Claim them with files_find, and
 * then call files_end_adoption, even after a failure. */
status files_adopt(file_store *store, const stored_shard *stored);
status files_find(file_store *store, uint32_t number, data_file **found);
void files_end_adoption(file_store *store);

/* Whether all files are open, and so survive their deletion. */
bool files_are_open(file_store *store);

/* Closes the files that nothing refers to any more and, in a writable store, deletes them. */
status files_sweep(file_store *store);

/* Adds the store's part of memory_bytes, shared_bytes, written_bytes and reads_slowly. */
void files_measure(file_store *store, disk_usage *usage);

/* ---- One file ---- */

data_file *data_file_retain(data_file *self);
void data_file_release(data_file *self);
status data_file_read(data_file *self, uint64_t offset, size_t count, void *out);

/* The same, but it may leave the read in `ring`, unless that is NULL. */
status data_file_queue_read(data_file *self, uint64_t offset, size_t count, void *out,
                            read_ring *ring);

/* Marks the file, and fails with STATUS_CORRUPT: "FILE is damaged: WHAT". */
status data_file_damaged(data_file *self, const char *what);

/* Reads the whole table file, and compares it with the digest. */
status data_file_verify(data_file *self);

/* Whether two files, perhaps of different stores, have the same name and contents. */
bool data_files_match(const data_file *one, const data_file *other);

/* ---- Writing ---- */

/* A data file gets the next number, unless it is a checkpoint's directory. */
enum { DIRECTORY_NUMBER = 0 };

typedef struct data_writer data_writer;

/* Call data_writer_end whatever the result. */
status data_writer_begin(file_store *store, bool is_directory, data_writer **writer);
status data_writer_append(data_writer *writer, const void *bytes, size_t count);

/* Frees the writer, which may be NULL. If `so_far` is STATUS_OK, gives the file, retained. */
status data_writer_end(data_writer *writer, status so_far, data_file **written);

/* ---- Checkpoints ---- */

/* Fills in what a checkpoint records of the file. Free stored->name. */
status data_file_describe(const data_file *self, stored_file *stored);

/* Makes a hard link at `path`. False if it cannot. */
bool data_file_link(data_file *self, const char *path);
status data_file_copy(data_file *self, const char *path);

/* Notes, for the statistics, that a checkpoint links the file. */
void data_file_mark_shared(data_file *self);

/* Makes `folder`, which has these files, a RocksDB database. See listing_write for `added`.
 */
status files_write_database(data_file *const *files, size_t count, const char *folder,
                            stored_file added[LISTING_FILES]);

/* Whether a checkpoint's file of that name is a table file, which checkpoints may share. */
bool is_table_file(const char *name);
