/* What only a store that trains has: eviction rounds, and files of its own. */
#pragma once

#include "eviction/evictor.h"
#include "kvstore/checkpoint/database.h"

typedef struct store_trainer {
    evictor eviction;
    writer_lock *lock; /* on the path; rank 0's */
    live_database database;
    bool changed; /* since the last checkpoint */
    bool emptied; /* by a restore that then failed: there are no rows and no disk tier */

    /* Where the last look at the share of time spent on disk reads left off. */
    double disk_watch_time, disk_watch_waited;
    uint64_t disk_bound_spells, collector_failures, forgotten_when_warned;
} store_trainer;

/* Makes this the path's one writer. */
status trainer_lock_path(store_trainer *trainer, const char *path);

/* Call it once the store has moved on to the next step. */
status trainer_step(store_trainer *trainer, bool *round_started);

/* Call it after shard_destroy. It may be NULL. */
void trainer_destroy(store_trainer *trainer);
