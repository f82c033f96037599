/* The store's training steps in order, and what they say about eviction. */
#pragma once

#include "bench/base/measure.h"
#include "bench/speed/store_engine.h"

typedef struct timeline {
    step_sample *samples;
    size_t count, capacity;
    size_t window;       /* steps */
    uint64_t *residents; /* the resident set at the end of each window */
    double *scratch;
} timeline;

typedef enum step_filter { ALL_STEPS, INSIDE_ROUNDS, BETWEEN_ROUNDS } step_filter;

/* Zero `line` first, and free it even if this fails. */
status timeline_init(timeline *line, size_t steps, size_t windows);
void timeline_free(timeline *line);

/* Times the store's next training step, and adds it. */
status timeline_step(timeline *line, store_engine *store);

/* Summarizes the seconds of the steps in [first, end) that pass the filter. */
summary timeline_summary(const timeline *line, size_t first, size_t end, step_filter filter);

/* Samples a second over all ranks, at the given time for a step. */
double qps_at(const workload *load, double step_seconds);

/* Adds QPS and the percentiles of step time. */
void report_step_times(report *results, const workload *load, const summary *seconds);

/* Adds a section with the median of some ratios, and their range. */
void report_spread(report *results, const char *key, const summary *ratios);

/* Adds the steps inside rounds and between them, and what the check costs. */
void timeline_report_rounds(const timeline *line, const workload *load, report *results);

void timeline_report_windows(const timeline *line, const workload *load, report *results);
