/* What the disk tier is given, and what it reports. */
#pragma once

#include "kvstore/row/hash.h"
#include "kvstore/row/record.h"

typedef struct disk_settings {
    size_t budget;  /* the store's memory, of which each of the tier's buffers gets a share */
    uint64_t limit; /* on a trainer's files; 0 for none */
    bool direct_reads;
} disk_settings;

typedef struct tier_options {
    const row_shape *shapes;
    uint32_t table_count;
    disk_settings settings;
} tier_options;

typedef bool (*same_file_test)(const void *context, const char *name);

/* One of a checkpoint's databases. */
typedef struct stored_shard {
    const char *folder;
    hash_range held;
    uint32_t file_count;
    const expiry_rule *format1_rules; /* by table; NULL for format 2 */
    bool only_streamed;               /* so it needs no index */

    /* Optional: the tier that a reader is leaving, and which files are the same as that one's. */
    const struct cold_tier *previous;
    same_file_test is_same_file;
    const void *context;
} stored_shard;

typedef struct disk_usage {
    uint64_t memory_bytes;       /* buffers, and all that finds a row */
    uint64_t in_flight_bytes;    /* the part of memory_bytes that is on its way to disk */
    uint64_t write_buffer_bytes; /* the size of one write buffer, and so of a new file */
    double wait_seconds;         /* for reads, summed over threads */

    uint64_t files, file_bytes;
    uint64_t slow_files;   /* read through RocksDB's API */
    uint64_t shared_bytes; /* the part of file_bytes that a checkpoint links too */
    uint64_t live_bytes;

    /* Since open. */
    uint64_t written_bytes, spilled_bytes, forgotten_rows;
} disk_usage;

typedef struct disk_rows {
    uint64_t only_on_disk;
    uint64_t expired; /* since open */
} disk_rows;
