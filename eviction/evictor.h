/* The control loop of one rank: it posts checks, acts on their decisions, and paces the rounds.
 *
 *     step s:            the record goes into a non-blocking all-reduce
 *     step s + lag:      every rank decides alike; a round may start
 *     ... + spread - 1:  a slice of the round in each step
 */
#pragma once

#include "eviction/explain.h"
#include "eviction/headroom.h"
#include "kvstore/base/comm.h"

typedef struct evictor {
    headroom *room;
    memory_monitor *monitor; /* the room's, with the shard and the policies */
    communicator *comm;

    /* The check. */
    buffer reduced;
    bytes_to_free *to_free;
    double *keep_shares;
    uint64_t *most_rows; /* by table: its rows at the check, and then those that may stay */
    uint64_t opened_step, next_check;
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
    uint64_t bytes_freed; /* by rounds that have ended */
    uint64_t bytes_at_start, emergencies_at_start;
    int64_t slack_before;
    double net_share; /* of the bytes that leave, what the disk tier's index does not take back */
    explainer log;

    /* The start of the last memory round, which bounds what the next may drop. */
    row_growth grown_at_memory_round;
    uint64_t step_of_memory_round;

    /* A step is not collective, so a round's failure waits for a check to tell the other ranks. */
    failure failed;
    uint64_t failures;
    bool failure_is_due; /* on all ranks alike: they must now exchange `failed` */
} evictor;

/* After a failure the evictor can still be freed. */
status evictor_init(evictor *self, headroom *room, communicator *comm);
void evictor_free(evictor *self);

/* Starts the schedule afresh from the store's step, after opening. */
void evictor_start(evictor *self);

/* Call this once the store has moved on to the next step. The schedule goes on after a failure, so
 * that this rank stays with the others. */
status evictor_step(evictor *self, bool *round_started);

/* Whether there are rows on disk, and they may move between tiers at any moment. Under ID_COUNT
 * they may not: the rows in memory decide when rounds come, and those must repeat. */
bool evictor_may_work_ahead(const evictor *self);

/* Sweeps the slice that the next step would, if the running round only spills. That step tries
 * again after a failure, and reports it. */
void evictor_work_ahead(evictor *self);

/* Finishes a pending check and a running round. */
status evictor_finish(evictor *self);

/* Call this after a change of policy. Call evictor_finish before the change. */
void evictor_reschedule(evictor *self);

/* Ends a pending check and a running round without acting on them, as the rows are about to go. */
status evictor_abandon(evictor *self);

/* Collective. Runs a whole round. */
status evictor_evict(evictor *self);
