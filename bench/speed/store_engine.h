/* The store as an engine, driven through the public API alone. */
#pragma once

#include "bench/base/setup.h"
#include "bench/speed/feeder.h"

typedef struct store_engine {
    engine base;
    const workload *load;
    bench_store opened;
    feeder feed;
    bool prefetch;
    uint64_t prefetched;  /* the number of the batch that was last prefetched */
    double dense_seconds; /* slept between forward and backward, in place of a dense model */
    bool lockstep;        /* ranks wait for each other after a step, as in a real trainer */
    bool routed;
    size_t batch_ids, pooled_floats;
    float **output_rows;
    const float **gradient_rows;
    float *scores;
    double step_call_seconds; /* of the last ebb_step */
    bool round_started, round_active;
    uint64_t empty_resident; /* the resident set before any row was written */
} store_engine;

/* What one training step took. */
typedef struct step_sample {
    double seconds;
    double step_call_seconds;
    bool round_started, in_round;
} step_sample;

/* Collective. Zero `store` first, and close it even if this fails. `policy` is a layer that
 * overrides the --config file, or NULL. */
status store_engine_open(store_engine *store, const workload *load, const common_options *options,
                         const char *device_name, const char *policy);

/* store_engine_open is these two calls. store_engine_fill leaves the tables empty if the workload
 * has a `log` or `grows`. */
status store_engine_open_empty(store_engine *store, const workload *load,
                               const common_options *options, const char *device_name,
                               const char *policy);
status store_engine_fill(store_engine *store);

status store_engine_close(store_engine *store, status result);

/* Adds about `count` rows to a table on this rank, which no batch will ask for. */
status store_engine_add_unused_rows(store_engine *store, size_t table, uint64_t count);

/* Times a training step on the next batch. */
status store_engine_time_step(store_engine *store, step_sample *sample);

status store_engine_run_untimed(store_engine *store, size_t steps);

/* Collective. Bytes for each row in memory: by the store's count, and by the resident set. */
status store_engine_row_bytes(store_engine *store, double *counted, double *resident);
