/* The control loop of one rank: it posts checks, acts on their decisions, and paces the rounds.
 *
 *     step s:            the record goes into a non-blocking all-reduce
 *     step s + lag:      every rank decides alike; a round may start
 *     ... + spread - 1:  a slice of the round in each step
 */
#pragma once

#include "eviction/decide.h"
#include "eviction/monitor.h"
#include "eviction/round.h"
#include "kvstore/base/comm.h"

enum { HISTORY_ROUNDS = 1024 };

typedef struct round_report {
    uint32_t triggers;
    int cause_rank;
    uint64_t start_step, end_step;
    uint64_t rows, bytes_freed;
} round_report;

typedef struct evictor {
    memory_monitor *monitor; /* with the shard and the policies */
    communicator *comm;

    /* The check. */
    buffer reduced;
    rank_duty *duties;
    double *keep_shares;
    uint64_t *keep_rows;
    uint64_t next_check;
    uint32_t interval;
    bool pending;
    uint64_t posted_step;
    uint64_t added_when_posted, freed_when_posted;
    uint64_t checks;
    /* A background checkpoint's count, which rides along: this rank's, which the caller sets, and
     * the least of any rank at the last check. */
    int64_t readiness, least_readiness;

    /* The round. */
    eviction_round sweep;
    bool active;
    round_report *history; /* a ring */
    uint64_t rounds;
    uint64_t bytes_freed; /* by rounds that have ended */
    uint64_t bytes_at_start;
    char cause[160];

    /* The start of the last memory round, which bounds what the next may drop. */
    row_growth grown_at_memory_round;
    uint64_t step_of_memory_round;

    uint64_t shortfalls; /* in this spell of pressure */
    uint64_t step_of_shortfall;
    double seconds;
} evictor;

/* After a failure it can still be freed. */
status evictor_init(evictor *self, memory_monitor *monitor, communicator *comm);
void evictor_free(evictor *self);

/* Starts the schedule afresh from the store's step, after opening. */
void evictor_start(evictor *self);

/* Call it once the store has moved on to the next step. The schedule goes on after a failure, so
 * that this rank stays with the others. */
status evictor_step(evictor *self, bool *round_started);

/* Finishes a pending check and a running round. */
status evictor_finish(evictor *self);

/* Call it after a change of policy, which must follow evictor_finish. */
void evictor_reschedule(evictor *self);

/* Ends a pending check and a running round without acting on them, as the rows are about to go. */
status evictor_abandon(evictor *self);

/* Collective. Runs a whole round. */
status evictor_evict(evictor *self);

/* Oldest first. `index` is below MIN(rounds, HISTORY_ROUNDS). */
round_report evictor_report(const evictor *self, size_t index);
