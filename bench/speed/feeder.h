/* Keeps an engine supplied with batches on its device, drawn one step ahead of their use. */
#pragma once

#include "bench/speed/engine.h"
#include "bench/speed/stream.h"

enum { FEEDER_ARRAYS = 8 };

typedef struct feeder {
    const bench_device *device;
    const workload *load;
    id_stream stream;
    uint64_t replayed; /* batches of the log, which starts again at its end */
    double times[2];
    step_data data;
    uint64_t *ids[2]; /* this step's and the next's, which swap places */
    uint32_t *rows[2];
    unsigned current;
    uint64_t *host_ids;
    uint32_t *host_rows;
    struct {
        void *memory;
        size_t bytes;
    } arrays[FEEDER_ARRAYS];
    size_t array_count;
} feeder;

/* Zero `feed` first, and free it even if this fails. Baselines need `with_rows`. */
status feeder_init(feeder *feed, const workload *load, const bench_device *device, bool with_rows);
void feeder_free(feeder *feed);

/* Copies `values` to the device, points *pointer_address at the copy, and frees `values`. */
status feeder_add_constant(feeder *feed, void *values, size_t bytes, void *pointer_address);

/* Two feeders with the same workload and `seed` give the same batches. */
status feeder_start(feeder *feed, uint64_t seed);

/* Moves to the next batch. */
status feeder_advance(feeder *feed);

/* Moves to the next batch, and then times `work` on it. */
status feeder_time(feeder *feed, engine *timed, status (*work)(engine *, const step_data *),
                   double *seconds);
