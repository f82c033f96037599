/* One rank's part in a round: a sweep over every table's hash range, done in slices.
 *
 * A row's hash picks its slice, so which rows go never depends on where they lie in memory, and
 * spilled rows reach the disk in key order. */
#ifndef EVICTION_ROUND_H
#define EVICTION_ROUND_H

#include "eviction/cutoff.h"
#include "eviction/schedule.h"

/* How a round keeps in step with whoever else holds rows or memory. Each may be NULL. */
typedef struct round_hooks {
    void *context;
    /* Before a sweep reads the rows in each table's window: brings up to date what ranks them, and
     * holds the claims of open batches. */
    status (*sweeping)(void *context, const sweep_range *ranges);
    /* Before rows leave: brings all of them up to date and, unless they are only to be read, drops
     * its own copies. */
    status (*take_back)(void *context, uint32_t table, const uint64_t *hashes, size_t count,
                        bool only_to_read);
    size_t (*buffer_bytes)(void *context);
    void (*release_buffers)(void *context);
} round_hooks;

static inline status take_rows_back(const round_hooks *hooks, uint32_t table,
                                    const uint64_t *hashes, size_t count, bool only_to_read)
{
    if (!hooks->take_back || !count) return STATUS_OK;
    return hooks->take_back(hooks->context, table, hashes, count, only_to_read);
}

typedef enum round_kind {
    ROUND_PACED,     /* rows used after it began stay */
    ROUND_AT_ONCE,   /* the same rules, inside one call */
    ROUND_EMERGENCY, /* only spills */
    ROUND_DISCARD    /* empties a reader's cache, whose rows the disk already has */
} round_kind;

typedef struct round_goal {
    round_kind kind;
    moment at;
    double leave_share;        /* of the bytes of each table that is not kept */
    double drop_share;         /* of those of a `drop` table; the rest of what leaves it spills */
    bool drop_is_enough;       /* so that none does */
    const uint64_t *keep_rows; /* by table, the most that ID_COUNT lets stay. May be NULL */
} round_goal;

enum { CUT_LEAVE, CUT_DROP, CUTS };

typedef struct table_sweep {
    row_ranking ranking;
    cutoff cuts[CUTS];
    uint64_t origin; /* the position at which it starts */
    uint64_t swept;  /* positions from there */
    bool finished;
} table_sweep;

typedef struct round_tally {
    uint64_t spilled, dropped, expired, bytes;
} round_tally;

typedef struct eviction_round {
    row_shard *shard;
    const table_policy *policies;
    const round_hooks *hooks;
    round_kind kind;
    table_sweep *sweeps;
    sweep_range *ranges;
    sweep_period *periods;
    bool in_sequence; /* or else every slice has a part of every table */
    round_tally tally;
    buffer found, chosen;
} eviction_round;

/* After a failure it can still be freed. */
status round_init(eviction_round *sweep, row_shard *shard, const table_policy *policies,
                  const round_hooks *hooks);
void round_free(eviction_round *sweep);

/* Fixes the cut-offs. If the last round was cut short by this one, takes over what it owed and
 * starts where it stopped. After a failure the round is still valid, but may free too little. */
status round_begin(eviction_round *sweep, const round_goal *goal, bool takes_over);

/* Sweeps up to the end of the `done`th of `slices` equal parts. After a failure the next call goes
 * on from there. */
status round_advance(eviction_round *sweep, uint64_t done, uint64_t slices);

/* Hands the expiry rules to the cold tier, and gives what was freed back to the OS. */
void round_end(eviction_round *sweep);

uint64_t round_owed_rows(const eviction_round *sweep, uint32_t table);

#endif
