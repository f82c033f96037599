/* Filling a shard from a checkpoint, in a stream, within its memory. One of the three load_from
 * calls picks the source, and load_rows then streams it. */
#pragma once

#include "kvstore/checkpoint/database.h"
#include "kvstore/checkpoint/reader.h"

typedef struct table_quota {
    /* The caller sets these two. */
    uint32_t source; /* its number in the checkpoint, or NO_TABLE */
    bool first;      /* it gets memory before those without this */

    double share; /* of the marked rows that fit */
    resident_counts marked;
} table_quota;

/* Gives a checkpoint's row the number and the record that it has in the store. The number is
 * NO_TABLE if the store takes no such row. The record lasts until the next call. */
typedef status (*row_converter)(void *context, streamed_row *row);

typedef struct row_load {
    /* The caller sets these, and zeroes the rest. */
    row_shard *shard;
    const chosen_checkpoint *chosen;
    live_database *database; /* NULL for a reader */
    disk_settings settings;
    table_quota *tables;
    row_converter convert; /* NULL if the checkpoint's rows fit as they are */
    void *conversion;

    shard_manifest state; /* the step and the clock to resume at; it has no arrays */
    bool rewriting;       /* rows go from the checkpoint's databases into a new one */
    uint32_t first_rank, last_rank;
    uint64_t file_bytes; /* that will be rewritten */
    int64_t room;
    uint32_t *table_of_number; /* NO_TABLE for a table that the store lacks */
    uint64_t rewritten;        /* rows */
} row_load;

/* For the same ranks as before: the live database starts as a clone of this rank's shard. Rows that
 * are converted, or are of format 1, are written anew. */
status load_from_own_shard(row_load *load, uint32_t rank);

/* For other ranks than before: this rank's rows are written anew. */
status load_from_owners(row_load *load);

/* For a reader, whose shard already serves that checkpoint. */
void load_from_reader(row_load *load, const checkpoint_reader *served);

/* Puts the rows that were in memory back there, as far as `room` bytes go. */
status load_rows(row_load *load, int64_t room);
