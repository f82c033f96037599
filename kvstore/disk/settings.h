/* What the disk tier is given, and what it reports. */
#pragma once

#include "kvstore/base/budget.h"
#include "kvstore/base/files.h"
#include "kvstore/row/hash.h"
#include "kvstore/row/record.h"

typedef struct disk_settings {
    size_t budget;  /* the store's memory, of which each of the tier's buffers gets a share */
    uint64_t limit; /* on a trainer's rows that are only on disk; 0 for none */
    bool direct_reads;
} disk_settings;

/* Tables go by their stored numbers. The arrays must outlive whatever is given them. */
typedef struct disk_tables {
    uint32_t count;
    const row_shape *shapes;
    const char *const *names; /* for messages. A reader needs none */
} disk_tables;

/* A file of a checkpoint. */
typedef struct stored_file {
    char *name;
    file_digest digest;

    /* What a table file holds, from format 3 on: see data_file. `bytes` is 0 for other files. */
    uint64_t bytes;
    uint32_t number;
    bool plain;

    uint64_t device, inode; /* once it has been verified. They are not stored */
} stored_file;

/* One rank's part of a checkpoint. */
typedef struct stored_shard {
    const char *folder;
    hash_range hashes; /* that it may have */
    uint32_t format;
    const stored_file *files;
    uint32_t file_count;
    const expiry_rule *format1_rules; /* by table */
} stored_shard;

typedef struct disk_usage {
    uint64_t memory_bytes;       /* buffers, and all that finds a row */
    uint64_t in_flight_bytes;    /* the part of memory_bytes that is on its way to disk */
    uint64_t write_buffer_bytes; /* the size of one write buffer, and so of a new file */
    double wait_seconds;         /* for reads, summed over threads */

    uint64_t files, file_bytes;
    bool reads_slowly;     /* through RocksDB's API */
    uint64_t shared_bytes; /* the part of file_bytes that a checkpoint links too */
    uint64_t live_bytes;

    /* Since open. */
    uint64_t written_bytes, spilled_bytes, forgotten_rows;
} disk_usage;

typedef struct disk_rows {
    uint64_t only_on_disk;
    uint64_t expired; /* since open */
} disk_rows;

/* `disk.limit` forgets a file at a time, so a file must be a small part of the limit. */
static inline size_t write_buffer_share(const disk_settings *disk)
{
    size_t share = MIN(disk->budget / WRITE_BUFFER_DIVISOR,
                       disk->limit ? disk->limit / FILE_OF_LIMIT_DIVISOR : SIZE_MAX);
    return CLAMP(share, LEAST_BUFFER_BYTES, MOST_WRITE_BUFFER_BYTES);
}
