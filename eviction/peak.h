/* The trainer's peak: memory that the process takes and gives back within a step.
 *
 *     resident set       /\         /\  <- peak
 *                       /  \       /  \
 *               _______/    \_____/    \____    excess: the peak, over the higher of the step's
 * ends step        step
 *
 * A rise of VmHWM gives a step's peak exactly. VmHWM is the user's and is never reset, so an
 * earlier high can hide the peaks. While that could matter, a thread samples them. */
#pragma once

#include "eviction/sampler.h"

typedef struct peak_record {
    int64_t excess;
    int64_t level; /* the process's use at the peak, less the store's */
    uint64_t step;
} peak_record;

typedef struct peak_watch {
    const meminfo *source;
    rss_sampler *sampler;
    bool watching, sampling;
    bool has_watched;             /* a whole step, since open */
    int64_t resident, high_water; /* at the start of the span under watch */

    /* The highest peaks of this period and of the last, and the last high one to be forgotten. */
    peak_record periods[2], forgotten;
    uint64_t steps, period_start, period_steps;
    uint64_t step_of_peak;      /* the latest of about the known height */
    int64_t outside_after_peak; /* the process's use just after it, less the store's */
} peak_watch;

/* After a failure it can still be freed. */
status peak_init(peak_watch *self, const meminfo *source);
void peak_free(peak_watch *self);

/* What happens between these two is not the trainer's peak. Both may be repeated. */
void peak_pause(peak_watch *self, int64_t store_bytes);
void peak_resume(peak_watch *self);

/* `spare` is how far the process could grow from its last reading and stay safe. With less than
 * `near` free at the peak, rounds depend on the peak. */
void peak_end_step(peak_watch *self, int64_t store_bytes, const memory_reading *last, int64_t spare,
                   int64_t near);

/* The highest excess that is remembered. */
int64_t peak_known(const peak_watch *self);

/* How much more than now the rest of the process may take. `outside` is what it has now. */
int64_t peak_ahead(const peak_watch *self, int64_t outside);
