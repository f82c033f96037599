/* What a reader's new checkpoint shares with the one before it. A run never changes, so a row is
 * the same if both checkpoints have its run, and it is still live. */
#pragma once

#include "kvstore/disk/run_set.h"

/* Zero it for checkpoints that share nothing. */
typedef struct run_delta {
    struct old_run *runs; /* the earlier checkpoint's, by address */
    size_t count;
} run_delta;

/* It borrows the bitmaps of `next`, whose blobs have been through blobs_inherit. */
status delta_create(const run_set *previous, const run_set *next, run_delta *delta);
void delta_free(run_delta *delta);

/* Gives the address of a row of the earlier checkpoint from its low half, if the later one has the
 * same row. Otherwise, or if the half leaves a doubt, gives NO_ADDRESS. */
uint64_t delta_find(const run_delta *delta, uint32_t low_half);
