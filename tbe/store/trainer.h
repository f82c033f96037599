/* What only a store that trains has: eviction rounds, a clock that runs, and files of its own. */
#pragma once

#include "eviction/evictor.h"
#include "tbe/store/clock.h"
#include "tbe/store/disk_watch.h"

typedef struct store_trainer {
    evictor eviction;
    clock_guard clock;
    disk_watch disk;
    writer_lock *lock; /* on the path; rank 0's */
    live_database database;
    bool changed; /* since the last checkpoint */
    bool emptied; /* by a restore that then failed: there are no rows and no disk tier */
} store_trainer;

/* Makes this the path's one writer. */
status trainer_lock_path(store_trainer *trainer, const char *path);

status trainer_init(store_trainer *trainer, const table_catalog *catalog,
                    training_progress *progress, headroom *room, communicator *comm);

/* Call this once the store has its rows, after opening or restoring. */
void trainer_start(store_trainer *trainer);

/* Call this once the store has moved on to the next step. */
status trainer_step(store_trainer *trainer, bool *round_started);

/* Call this after shard_destroy. `trainer` may be NULL. */
void trainer_destroy(store_trainer *trainer);
