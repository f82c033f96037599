/* Filling a shard from a checkpoint, in a stream, within its memory. One of the three load_from
 * calls picks the source, and load_rows then streams it. */
#pragma once

#include "kvstore/checkpoint/database.h"
#include "kvstore/checkpoint/reader.h"

typedef struct table_quota {
    bool first;   /* the caller's: this table gets memory before those without it */
    double share; /* of the marked rows that fit */
    resident_counts marked;
} table_quota;

typedef struct row_load {
    /* The caller sets these, and zeroes the rest. */
    row_shard *shard;
    const chosen_checkpoint *chosen;
    live_database *database; /* NULL for a reader */
    disk_settings settings;
    table_quota *tables;

    shard_manifest state; /* the step and the clock to resume at; it has no arrays */
    bool rewriting;       /* rows go from the checkpoint's databases into a new one */
    uint32_t first_rank, last_rank;
    uint64_t file_bytes; /* that will be rewritten */
    int64_t room;
    uint32_t *table_of_number; /* UINT32_MAX for a table that the store lacks */
    uint64_t rewritten;        /* rows */
} row_load;

/* For the same ranks as before: the live database starts as a clone of this rank's shard. Rows of
 * format 1 are written anew. */
status load_from_own_shard(row_load *load, uint32_t rank);

/* For other ranks than before: this rank's rows are written anew. */
status load_from_owners(row_load *load);

/* For a reader, whose shard already serves that checkpoint. */
void load_from_reader(row_load *load, const checkpoint_reader *served);

/* Puts the rows that were in memory back there, as far as `room` bytes go. */
status load_rows(row_load *load, int64_t room);
