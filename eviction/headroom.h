/* What a rank does alone, between checks, to stay within its memory. */
#pragma once

#include "eviction/monitor.h"

typedef struct headroom {
    memory_monitor *monitor;
    uint32_t rank, ranks;
    eviction_round sweep;
    int64_t allowance; /* bytes that may be taken before the next reading */
    uint32_t steps_to_reading;
    int64_t known_peak; /* as of the last of those readings */
    bool used_disk;     /* as of the last step */
    uint64_t emergencies;
    double emergency_seconds;
    table_record *tables;
    double *keep_shares;
    uint64_t *keep_rows;
} headroom;

/* After a failure it can still be freed. */
status headroom_init(headroom *self, memory_monitor *monitor, uint32_t rank, uint32_t ranks);
void headroom_free(headroom *self);

/* Call it before each forward pass that trains. */
void headroom_begin_batch(headroom *self);

/* Call it before taking `bytes`. If that and the trainer's peak would pass the floor, it first
 * spills rows that are not pinned. It fails if the bytes alone still would. */
status headroom_take(headroom *self, size_t bytes);

/* Call it after each step. Spills if others have taken memory, or the trainer's peak has grown, so
 * that the next peak would pass the floor. */
void headroom_step(headroom *self);

/* Call it when the limit has changed. Spills at once if free memory is under the floor. */
void headroom_fit_limit(headroom *self);

/* For a reader: empties its cache down to the targets, if any trigger holds. */
status headroom_fit_cache(headroom *self);

/* The bytes of rows that can be loaded now without setting a trigger off. */
int64_t headroom_for_loading(headroom *self);
