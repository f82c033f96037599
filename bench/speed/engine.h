/* What is timed, and where it runs. An engine is the store or a baseline. A device is the CPU or a
 * GPU.
 */
#pragma once

#include "bench/speed/workload.h"

#include <stdlib.h>

/* One step's arrays, all on the device. */
typedef struct step_data {
    uint64_t number; /* counts the batches that have been drawn */
    const uint64_t *ids;
    const uint64_t *next_ids; /* the next step's ids, for prefetch */
    const uint32_t *rows;     /* for baselines: each id's slot in a dense table, from 1 */
    const int64_t *offsets;   /* features * batch + 1 */
    const float *gradient;    /* workload_output_floats, as is the output */
    float *output;
    const double *now; /* a log's time, on the host, or NULL */
} step_data;

/* The first member of each engine's own struct. An engine opens with the rows of workload_id and
 * workload_first_row. On a GPU its calls may return while work is queued on the default stream. */
typedef struct engine {
    status (*train)(struct engine *self, const step_data *data);
    status (*lookup)(struct engine *self, const step_data *data);
    void (*close)(struct engine *self); /* also frees it; NULL for the store */
    status (*prepare)(struct engine *self, const step_data *data); /* not timed; may be NULL */
} engine;

/* Opens a baseline. If it sets *opened, the caller must close that engine, even after a failure. */
typedef status baseline_open_fn(const workload *load, unsigned threads, engine **opened);

typedef struct bench_device {
    /* Zeroed, and already resident. *memory is NULL on failure. */
    status (*allocate)(size_t bytes, void **memory);
    void (*release)(void *memory, size_t bytes);
    /* Copies between the host and the device, in either direction, and waits for the copy. */
    status (*copy)(void *to, const void *from, size_t bytes);
    /* Waits for queued work. */
    status (*finish)(void);
    baseline_open_fn *open_dense;
} bench_device;

/* The CPU device's memory is on huge pages. */
extern const bench_device cpu_device;

/* `name` is cpu or cuda:N. */
status bench_device_find(const char *name, const bench_device **found);

/* Makes GPU `ordinal` the current one. */
status cuda_device_open(int ordinal, const bench_device **found);

baseline_open_fn dense_baseline_open, traffic_limit_open, rocksdb_baseline_open;
