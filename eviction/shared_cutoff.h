/* Who leaves in a memory round. The tables of one `order` share a cut-off: the oldest step, or the
 * lowest count or score for each byte. Orders share out the bytes by their rows' last use.
 *
 * It comes from one sample of all tables, whose size does not depend on their number. Every row
 * under it leaves and no other, so the error is in the bytes freed, and not in the choice of rows.
 */
#pragma once

#include "eviction/sample.h"

/* A table in the contest. The caller sets the first three fields. */
typedef struct contender {
    bool takes_part;
    row_ranking ranking;
    uint64_t floor;                   /* rows that must stay */
    uint64_t leave_below, drop_below; /* the cut-offs, as keys of this table */
    uint64_t floor_key;               /* from this key on, rows are among those that must stay */
    uint32_t crowding;                /* see table_sample. 0 until it is sampled */
} contender;

typedef struct shared_sample {
    row_shard *shard;
    contender *tables;
    size_t rows;   /* about how many to draw */
    uint64_t seed; /* picks them */

    /* Scratch. `ranges` has a place for each table. */
    sweep_range *ranges;
    sample_space *space;
} shared_sample;

/* Sets each table's cut-offs, so that about that many bytes of all tables lie under each. Expired
 * rows count. `usage_only` is for shard_flush. After a failure some cut-offs are 0. */
status shared_cutoffs_find(const shared_sample *sample, double leave_bytes, double drop_bytes,
                           bool usage_only);
