/* What a rank does alone, between checks, to stay within its memory. */
#pragma once

#include "eviction/check_record.h"
#include "eviction/history.h"
#include "eviction/round.h"

typedef struct headroom {
    memory_monitor *monitor;
    uint32_t rank, ranks;
    round_history history;  /* of the evictor's rounds, or of a reader's */
    int64_t peak_of_others; /* of the other ranks that share its memory, as of the last check */
    int64_t allowance;      /* bytes that may be taken before the next reading */

    eviction_round sweep;
    uint64_t emergencies, freed_in_emergencies;
    double emergency_seconds;

    /* A reader's, by table. */
    table_record *tables;
    double *keep_shares;
    uint64_t *most_rows;
} headroom;

/* After a failure the headroom can still be freed. */
status headroom_init(headroom *self, memory_monitor *monitor, uint32_t rank, uint32_t ranks);
void headroom_free(headroom *self);

/* The memory for one piece of a call that works in pieces. That much may be taken without asking,
 * and from any thread that holds the store's lock. */
size_t headroom_piece_bytes(const headroom *self);

/* The ids in such a piece, for a call that holds no rows. */
static inline size_t headroom_piece_ids(const headroom *self)
{
    return headroom_piece_bytes(self) / CALL_BYTES_PER_ID;
}

/* Writes out and frees every buffer, and has the allocator return its free pages. */
status headroom_shed_buffers(headroom *self);

/* Call this before each forward pass that trains. */
void headroom_begin_batch(headroom *self);

/* Call this before taking `bytes`. If less would then be free than must be, it first spills rows
 * that are not pinned. It fails if the bytes would still pass the floor. */
status headroom_take(headroom *self, size_t bytes);

/* Whether `bytes` can be taken as things are, with no emergency. It never logs. */
bool headroom_has(headroom *self, size_t bytes);

/* Whether a prefetch of that many ids fits as things are. Being only advice, it is worth no spill.
 */
bool headroom_fits_prefetch(headroom *self, size_t ids);

/* As headroom_take, for buffers that are reused and now need `bytes`. `most` is the most that they
 * have needed so far. */
status headroom_grow(headroom *self, size_t *most, size_t bytes);

/* Call this after each step. Spills if others have taken memory, or the trainer's peak has grown,
 * so that the next peak would pass the floor. */
void headroom_step(headroom *self);

/* Call this when the limit has changed. Spills at once if too little is free. */
void headroom_fit_limit(headroom *self);

/* For a reader: empties its cache down to the targets, if any trigger holds. */
status headroom_fit_cache(headroom *self);

/* Call this before loading a checkpoint's rows, with what peak_to_save gave the checkpoint. */
void headroom_expect_peak(headroom *self, uint64_t saved);

/* The bytes of rows that can be loaded now without setting a trigger off. */
int64_t headroom_for_loading(headroom *self);
