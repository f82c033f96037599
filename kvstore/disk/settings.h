/* What the disk tier is given, and what it reports. */
#pragma once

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

/* ---- Shares of the budget ---- */

/* Two write buffers fill at once when spilling starts, and must take well under what FREE_MEM keeps
 * free. `disk.limit` forgets a file at a time, so a file must be a small part of the limit. */
static inline size_t write_buffer_share(const disk_settings *disk)
{
    size_t share = MIN(disk->budget / 40, disk->limit ? disk->limit / 16 : SIZE_MAX);
    return CLAMP(share, 64 * KIB, 32 * MIB);
}

static inline size_t prefetch_share(size_t budget)
{
    return CLAMP(budget / 32, 64 * KIB, 128 * MIB);
}

/* A trainer's locator and filters together. The locator takes what the filters leave. */
static inline size_t index_share(size_t budget)
{
    return budget / 4;
}

static inline size_t filter_share(size_t budget)
{
    return budget / 5;
}

static inline size_t locator_least_share(size_t budget)
{
    return budget / 32;
}

static inline size_t reader_filter_share(size_t budget)
{
    return budget / 16;
}

/* For sorting the keys of rows that are indexed from their files. */
static inline size_t indexing_share(size_t budget)
{
    return budget / 128;
}

/* RocksDB's cache, for the files that are read through its API. */
static inline size_t api_cache_share(size_t budget)
{
    return CLAMP(budget / 32, 64 * KIB, GIB);
}

/* Each of the two filters of erased ids. One that overflows only makes a purge rewrite more. */
static inline size_t erased_share(size_t budget)
{
    return CLAMP(budget / 512, 16 * KIB, 16 * MIB);
}
