/* Reads some shards of a checkpoint, in any format. Each is a snapshot that never changes, so no
 * lookup takes a lock. Tables go by their stored numbers. */
#pragma once

#include "kvstore/disk/settings.h"
#include "kvstore/disk/visitor.h"

typedef struct disk_reader disk_reader;

typedef struct reader_options {
    const disk_tables *tables; /* it copies them */
    disk_settings settings;
    uint32_t shard_count;
    bool only_streamed;          /* so it needs no index */
    const disk_reader *previous; /* or NULL: the reader that this one is to replace */
} reader_options;

/* Add the shards in the order of their ranks. Close it even after a failure. */
status reader_create(const reader_options *options, disk_reader **created);
status reader_add_shard(disk_reader *self, const stored_shard *stored);
void reader_close(disk_reader *self);

/* Whether it has all its files open, and so survives their deletion. */
bool reader_has_files_open(const disk_reader *self);

/* ---- As the tier's calls of these names. All are thread-safe ---- */

status reader_fetch(disk_reader *self, uint32_t table, const uint64_t *hashes, size_t count,
                    row_visitor visit, void *context);
status reader_prefetch(disk_reader *self, uint32_t table, const uint64_t *hashes, size_t count);
status reader_list(disk_reader *self, uint32_t table, hash_range *range, size_t limit,
                   buffer *items, size_t *count);
disk_usage reader_measure(disk_reader *self);
disk_rows reader_count(const disk_reader *self, uint32_t table);
void reader_drain(disk_reader *self);

/* ---- Streaming, on one thread at a time ---- */

/* Visits each row once: of shards that overlap, the first to have a row counts. It passes over the
 * rows that `base`, which may be NULL, has in the same files. That is the one test of what has
 * changed between two checkpoints. It goes by tables' numbers, and not by their names. */
status reader_stream(disk_reader *self, const row_stream *stream, const disk_reader *base);

/* The rows in the files that `base` lacks, or more. */
uint64_t reader_count_new(const disk_reader *self, const disk_reader *base);

/* ---- Refreshing a cache. This works until reader_end_loading ---- */

/* A row as the previous reader gave it. */
typedef struct known_row {
    uint64_t hash;
    uint32_t address_low; /* half of its address */
    row_usage usage;
    const void *weights; /* or NULL */
} known_row;

typedef enum row_verdict { ROW_SAME, ROW_EXPIRED, ROW_MAY_DIFFER } row_verdict;

/* It reads no file. */
row_verdict reader_compare(const disk_reader *self, uint32_t table, const known_row *row);

void reader_end_loading(disk_reader *self);
