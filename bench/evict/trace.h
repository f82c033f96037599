/* Every rank's steps through one run of the evict mode, and what the rounds cost. */
#pragma once

#include "bench/speed/timeline.h"

/* The ranks are in lockstep, so rank 0's step times are the job's. */
typedef struct trace {
    size_t ranks, steps;
    step_sample *samples; /* rank by rank */
    uint64_t *residents;  /* rank by rank */
    timeline job;         /* rank 0's steps, in a round if any rank is */
} trace;

/* Collective. `line` has a window for each step. Zero `whole` first, and free it even on failure.
 */
status trace_gather(trace *whole, const timeline *line);
void trace_free(trace *whole);

static inline const step_sample *trace_rank(const trace *whole, size_t rank)
{
    return whole->samples + rank * whole->steps;
}

typedef struct round_cost {
    summary inside, between; /* step times with any rank in a round, and with none */
    double seconds;          /* of the whole run */
    double lost_seconds;     /* what steps in rounds took beyond the mean of the others */
    double rounds;           /* of a rank, on average */
    double together;         /* the share of rounds that started on all ranks at once */
} round_cost;

round_cost trace_cost(const trace *whole);

/* Projects the QPS of `ranks` ranks, as a share of their QPS without rounds. Each rank replays the
 * times that ebb_step took in measured rounds, and each step waits for the slowest rank. The ranks'
 * rounds start evenly over `phase` of the time from one round to the next. */
status trace_project(const trace *whole, size_t ranks, double phase, double *share);
