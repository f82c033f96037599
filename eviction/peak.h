/* The trainer's peak: memory that the process takes and gives back within a step.
 *
 *     resident set       /\         /\  <- level
 *                       /  \       /  \
 *               _______/    \_____/    \____    excess: the level, over the higher of a step's ends
 *
 * A rise of VmHWM gives a step's peak exactly. VmHWM is the user's and is never reset, so an
 * earlier high can hide the peaks. While that could matter, a thread samples them. */
#pragma once

#include "eviction/policy.h"
#include "eviction/rss_sampler.h"

typedef struct peak_record {
    int64_t excess;
    int64_t level; /* the process's use at the peak, less the store's */
} peak_record;

typedef struct peak_watch {
    const meminfo *source;
    rss_sampler *sampler;
    bool watching, sampling;
    bool is_known;        /* from a whole step, or from a checkpoint */
    process_memory start; /* of the span under watch */
    int64_t freed; /* by emergencies in that span, whose fall is no peak's. The caller adds to it */

    peak_record periods[2]; /* the highest of this period, and of the last */
    uint64_t steps;
    uint64_t step_of_peak;      /* the latest of about the known height */
    int64_t outside_after_peak; /* the process's use just after that peak, less the store's */
} peak_watch;

/* After a failure the watch can still be freed. */
status peak_init(peak_watch *self, const meminfo *source);
void peak_free(peak_watch *self);

/* What happens between a pause and a resume is not the trainer's peak. Both may be repeated. */
void peak_pause(peak_watch *self, int64_t store_bytes);
void peak_resume(peak_watch *self);

/* `now` is a fresh reading. Rounds depend on the peak if it leaves less free than `free_mem`'s
 * target twice over, and it does harm if it leaves less than half of the threshold. */
void peak_end_step(peak_watch *self, int64_t store_bytes, const memory_reading *now,
                   levels free_mem);

/* How much more than now the rest of the process may take. `outside` is what it has now. */
int64_t peak_ahead(const peak_watch *self, int64_t outside);

/* For a checkpoint: the highest level that is remembered, or 0 if none is known. */
uint64_t peak_to_save(const peak_watch *self);

/* Remembers a checkpoint's level as if it had been seen, unless a peak is known already. */
void peak_restore(peak_watch *self, int64_t level, int64_t outside);
