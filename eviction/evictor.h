/* The control loop of one rank: it posts checks, acts on their decisions, and paces the rounds.
 *
 *     step s:            the record goes into a non-blocking all-reduce
 *     step s + lag:      every rank decides alike; a round may start
 *     ... + spread - 1:  a slice of the round in each step
 */
#pragma once

#include "eviction/explain.h"
#include "kvstore/base/comm.h"

typedef struct evictor {
    memory_monitor *monitor; /* with the shard and the policies */
    communicator *comm;

    /* The check. */
    buffer reduced;
    rank_duty *duties;
    double *keep_shares;
    uint64_t *keep_rows;
    uint64_t planned_check;
    uint32_t interval;
    bool pending;
    uint64_t posted_step, round_steps_left;
    uint64_t added_when_posted, freed_when_posted;
    uint64_t checks;
    /* A background checkpoint's count, which rides along: this rank's, which the caller sets, and
     * the least of any rank at the last check. */
    int64_t readiness, least_readiness;

    /* The round. */
    eviction_round sweep;
    bool active;
    uint64_t bytes_freed; /* by rounds that have ended */
    uint64_t bytes_at_start, emergencies_at_start;
    explainer log;

    /* The start of the last memory round, which bounds what the next may drop. */
    row_growth grown_at_memory_round;
    uint64_t step_of_memory_round;

    /* A step is not collective, so a round's failure waits for a check to tell the other ranks. */
    failure failed;
    uint64_t failures;
    bool failure_is_due; /* on all ranks alike: they must now exchange `failed` */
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
