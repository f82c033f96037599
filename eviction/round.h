/* One rank's part in a round: a sweep over every table's hash range, done in slices.
 *
 * A row's hash picks its slice, so which rows go never depends on where they lie in memory. A row
 * leaves if it has expired, for its table's count (cutoff.h), or for memory (shared_cutoff.h). */
#pragma once

#include "eviction/cutoff.h"
#include "eviction/policy.h"
#include "eviction/shared_cutoff.h"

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
    uint64_t ids_per_step;
    uint32_t spread;     /* the steps that a paced round takes */
    double leave_bytes;  /* for memory, from all tables that are not kept */
    double drop_bytes;   /* the coldest part of those: all else that leaves a `drop` table spills */
    bool drop_is_enough; /* so that nothing spills from a `drop` table */

    /* By table. Either may be NULL. */
    const uint64_t *keep_rows; /* the most that ID_COUNT lets stay */
    const uint64_t *floors;    /* the fewest that must stay, whatever memory needs */
} round_goal;

enum { CUT_LEAVE, CUT_DROP, CUTS };

typedef struct table_sweep {
    cutoff cuts[CUTS]; /* for ID_COUNT */
    uint64_t origin;   /* the position at which it starts */
    uint64_t swept;    /* positions from there */
    bool triggered;    /* one of the table's `expire.triggers` started this round */
    bool unsampled;    /* `cuts` have only their quotas so far, and the sweep waits */
    bool finished;
} table_sweep;

typedef struct round_tally {
    uint64_t spilled, dropped, expired, bytes;
    uint64_t left_for_memory, dropped_for_memory; /* bytes */
} round_tally;

typedef struct eviction_round {
    row_shard *shard;
    const table_policy *policies;
    round_goal goal; /* without its arrays */
    contender *contenders;
    table_sweep *sweeps;
    double progress; /* from 0 to 1 */
    round_tally tally;
    bool expires_on_disk; /* it has ended, and left a rule for the rows there */

    sweep_range *ranges;
    sweep_slice *slices;
    sample_space space; /* whose scan the sweep uses too */
} eviction_round;

/* After a failure it can still be freed. */
status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies);
void round_free(eviction_round *sweep);

/* If the last round was cut short by this one, takes over the rows that it owed for ID_COUNT, and
 * starts where it stopped. After a failure the round is still valid, but may free too little. */
status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over);

/* Sweeps up to the end of the `done`th of `slices` equal parts. After a failure the next call goes
 * on from there. */
status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices);

/* Applies the expiry rules to the rows on disk, and gives what was freed back to the OS. */
void round_end(eviction_round *sweep);

/* For ID_COUNT. */
uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table);
