/* One rank's part in a round: a sweep over every table's hash range, done in slices.
 *
 * A row's hash picks its slice, so which rows go never depends on where they lie in memory. A row
 * leaves if it has expired, or lies under its table's cut-off for ID_COUNT or for memory. */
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
    uint32_t spread;     /* the steps that a paced round takes */
    amounts bytes;       /* for memory, from all tables that are not kept */
    int64_t free_bytes;  /* which bound the sample for those, unless this is 0 */
    bool drop_is_enough; /* so that nothing spills from a `drop` table */

    /* By table. Either may be NULL. */
    const uint64_t *most_rows; /* that ID_COUNT lets stay. UINT64_MAX if it has no say */
    const uint64_t *min_rows;  /* that stay, whatever memory needs */
} round_goal;

/* What a group of tables must give up, and has so far. */
typedef struct quota {
    amounts goal, taken;
} quota;

typedef struct table_sweep {
    quota rows;      /* for ID_COUNT */
    uint64_t origin; /* the position at which it starts */
    uint64_t swept;  /* positions from there */
    bool expires;    /* this round's own triggers apply the table's `expire` */
    bool started, finished;
} table_sweep;

typedef struct round_tally {
    uint64_t spilled, dropped, expired, bytes;
    quota memory;
} round_tally;

typedef struct eviction_round {
    row_shard *shard;
    const table_policy *policies;
    round_goal goal; /* without its arrays */
    double progress; /* from 0 to 1 */
    round_tally tally;
    bool expires_on_disk; /* it has ended, and left a rule for the rows there */

    /* By table. */
    table_sweep *sweeps;
    row_ranking *rankings;
    expiry_rule *rules;
    table_cutoff *for_count, *for_memory;
    sweep_range *ranges;
    sweep_slice *slices;

    sample_space space; /* whose scan the sweep uses too */
} eviction_round;

/* After a failure the round can still be freed. */
status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies);
void round_free(eviction_round *sweep);

/* If the last round was cut short by this one, takes over the rows that it owed for ID_COUNT, and
 * starts where it stopped. After a failure the round is still valid, but may free too little. */
status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over);

/* Sweeps up to the end of the `done`th of `slices` equal parts. After a failure the next call goes
 * on from where this one stopped. */
status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices);

/* Applies the expiry rules to the rows on disk. */
status round_end(eviction_round *sweep);

/* Whether it forgets no row, so that it does not matter when it reaches one. */
bool round_only_spills(const eviction_round *sweep);

/* The rows that the table has yet to give up for ID_COUNT. */
uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table);
