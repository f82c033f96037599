/* Which rows leave a group of tables. A memory round has one group of all tables, and ID_COUNT one
 * for each table that is over.
 *
 * The group's tables of one `order` share a cut-off: the oldest step, or the lowest count or score
 * for each byte. Orders share out the goal by their rows' last use. The cut-offs come from one
 * sample, whose size does not depend on the number of tables. Every row under a cut-off leaves and
 * no other, so the error is in how much leaves, and not in the choice of rows. */
#pragma once

#include "eviction/sample.h"

/* In a group's unit: rows, or bytes. */
typedef struct amounts {
    double leave;
    double drop; /* the coldest part of what leaves. The rest spills */
} amounts;

/* Set the first two fields, and zero the rest. */
typedef struct table_cutoff {
    bool takes_part;
    uint64_t min_rows;                /* that must stay */
    uint64_t leave_below, drop_below; /* as keys of this table */
    uint64_t min_rows_key;            /* from this key on, rows are among those that must stay */
    uint32_t crowding;                /* see table_sample. 0 until it is sampled */
} table_cutoff;

typedef struct table_group {
    row_shard *shard;
    uint32_t first, count; /* its tables */
    bool counts_rows;      /* or else bytes */
    amounts goal;          /* with the rows that expire */
    uint32_t most_sample_rows;
    uint64_t seed; /* picks the sample */

    /* These have a place for each table of the shard. */
    const row_ranking *rankings;
    table_cutoff *cutoffs;
    sweep_range *ranges;

    sample_space *space;
} table_group;

/* Sets the ranges that the sample will come from. Pass them to shard_flush next. */
void group_pick_sample(const table_group *group);

/* Draws the sample, and sets each table's cut-offs. After a failure some are still 0. */
status group_set_cutoffs(const table_group *group);
