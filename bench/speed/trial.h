/* One store on its own: filled, warmed up and timed, with where its rows came from. */
#pragma once

#include "bench/speed/timeline.h"

/* Counts since open, summed over the ranks. `rounds` is the most that any rank had. */
typedef struct row_traffic {
    double hits, disk_reads, inserts;
    double read_bytes; /* the weights and state of disk_reads */
    double written_bytes;
    double rounds, emergencies;
} row_traffic;

/* Collective. */
status row_traffic_read(const store_engine *store, row_traffic *now);

/* Collective. Pass a result of row_traffic_read. It becomes the counts since that call. */
status row_traffic_since(const store_engine *store, row_traffic *reading);

/* The share of the batches' distinct ids whose rows were in memory. */
static inline double row_traffic_hit_rate(const row_traffic *seen)
{
    return seen->hits / (seen->hits + seen->disk_reads + seen->inserts);
}

typedef struct trial_options {
    const char *device;
    bool prefetch;
    double needed_bytes; /* of all ranks. The trial is not run unless twice that is free */
} trial_options;

typedef struct trial {
    bool ran;
    summary seconds;                 /* the mean is the slowest rank's */
    row_traffic traffic;             /* of the timed steps */
    bool evicted;                    /* at any time */
    double empty_resident, resident; /* of the largest rank: before any row, and at the end */
} trial;

/* Collective. */
status trial_run(const workload *load, const common_options *common, const trial_options *options,
                 trial *result);
