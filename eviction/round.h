/* One rank's part in a round: a sweep over every table's hash range, done in slices.
 *
 * A row's hash picks its slice, so which rows go never depends on where they lie in memory. */
#pragma once

#include "eviction/cutoff.h"
#include "eviction/policy.h"

typedef enum round_kind {
    ROUND_PACED,     /* rows used after it began stay */
    ROUND_AT_ONCE,   /* the same rules, inside one call */
    ROUND_EMERGENCY, /* only spills */
    ROUND_DISCARD    /* empties a reader's cache, whose rows the disk already has */
} round_kind;

typedef struct round_goal {
    round_kind kind;
    uint32_t triggers;
    moment at;
    double leave_share;        /* of the bytes of each table that is not kept */
    double drop_share;         /* of those of a `drop` table; the rest of what leaves it spills */
    bool drop_is_enough;       /* so that nothing spills from a `drop` table */
    const uint64_t *keep_rows; /* by table, the most that ID_COUNT lets stay. May be NULL */
} round_goal;

enum { CUT_LEAVE, CUT_DROP, CUTS };

typedef struct table_sweep {
    row_ranking ranking;
    cutoff cuts[CUTS];
    uint64_t origin; /* the position at which it starts */
    uint64_t swept;  /* positions from there */
    bool triggered;  /* one of the table's `expire.triggers` started this round */
    bool finished;
} table_sweep;

typedef struct round_tally {
    uint64_t spilled, dropped, expired, bytes;
} round_tally;

typedef struct eviction_round {
    row_shard *shard;
    const table_policy *policies;
    round_kind kind;
    table_sweep *sweeps;
    sweep_range *ranges;
    round_tally tally;
    row_scan scan;
    buffer sample;
} eviction_round;

/* After a failure it can still be freed. */
status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies);
void round_free(eviction_round *sweep);

/* Fixes the cut-offs. If the last round was cut short by this one, takes over what it owed and
 * starts where it stopped. After a failure the round is still valid, but may free too little. */
status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over);

/* Sweeps up to the end of the `done`th of `slices` equal parts. After a failure the next call goes
 * on from there. */
status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices);

/* Applies the expiry rules to the rows on disk, and gives what was freed back to the OS. */
void round_end(eviction_round *sweep);

uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table);
