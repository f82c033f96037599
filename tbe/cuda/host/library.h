/* The boundary between libebbkv and libebbkv_cuda, which do not link each other. Both come from one
 * release. libebbkv drives each call step by step, and libebbkv_cuda never calls the shard: misses
 * and victims cross as data. Between `enter` and `leave`, the steps are:
 *
 *     forward, lookup   take_input, read_input, (send_keys,)  list_misses, commit
 *     backward          take_gradients,                      (list_misses, commit,) update
 *     prefetch          prefetch, and later: probe_prefetched, list_misses, commit
 *
 * take_victims comes before list_misses and write_back. */
#pragma once

#include "eviction/policy.h"
#include "kvstore/cuda/device_record.h"
#include "kvstore/row/upper_request.h"
#include "tbe/kernels/model.h"
#include "tbe/kernels/update_norm.h"

#include <ebbkv.h>

typedef struct device_table {
    row_shape shape;
    optimizer_type optimizer;
    decay_rule decay;
    initializer init;
    uint64_t init_key;
    uint64_t expected_rows; /* on this rank, or 0 */
    uint32_t sampled_below; /* see sampled_hits */
    uint64_t *hits;         /* a counter to add to, atomically */
} device_table;

typedef struct device_setup {
    int device;
    amount budget;
    const device_table *tables;
    uint32_t table_count;
    uint32_t rank, ranks; /* 0 and 1 unless calls are routed */
    bool has_peers;       /* the job has several ranks, routed or not */
    bool exchanges_device_memory;
    update_norm *update_norms; /* by table. Each forward pass adds to them */

    /* The way to the other ranks. Every wait for the GPU keeps calling `keep_waiting`, and ends if
     * that fails. `exchange` is an all-to-all of host memory or, given a stream's address, of
     * device memory. */
    void *context;
    status (*keep_waiting)(void *context, double seconds);
    status (*exchange)(void *context, const void *send, const uint64_t *send_bytes, void *receive,
                       const uint64_t *receive_bytes, void *const *stream);
} device_setup;

/* ---- Calls. libebbkv has checked all that it can without reading device memory ---- */

typedef struct device_feature {
    uint32_t table;
    pooling pool;
} device_feature;

typedef struct device_input {
    const ebb_input *arrays;
    const ebb_output *output; /* NULL for a prefetch */
    const device_feature *features;
    uint32_t feature_count, samples;
    row_purpose purpose;
    moment now;
} device_input;

/* What only the GPU could tell of an input. The arrays are in host memory until the call ends. */
typedef struct input_facts {
    const int64_t *feature_starts;
    /* Under routing: the first of the distinct keys for each owner and table, then their number. */
    const uint32_t *key_starts;
    /* If a kernel has found a fault: copies of the arrays, in which to look for it. */
    const int64_t *offsets;
    const float *weights, *scores;
} input_facts;

typedef struct gpu_engine gpu_engine;
typedef struct gpu_batch gpu_batch;

typedef struct device_gradient {
    gpu_batch *batch;
    ebb_gradient arrays;
} device_gradient;

typedef struct device_update {
    const device_gradient *gradients;
    size_t count;
    float scale;
    float rank_share;         /* of each rank's gradient, in its owner's sum */
    const update_rule *rules; /* by table */
    double *squares;          /* see backward_call */
} device_update;

/* A batch's distinct rows, in host memory until the engine's next call. */
typedef struct batch_rows {
    const uint32_t *starts; /* of each segment, then the number of rows */
    const uint64_t *hashes;
    const uint8_t *updatable; /* of an open batch */
} batch_rows;

typedef struct device_usage {
    uint64_t pinned_bytes, cache_bytes, used_bytes;
    bool has_prefetched; /* a batch, which no call has taken yet */
} device_usage;

/* A call works on the caller's stream or on the engine's own, after all earlier calls. Work ahead
 * has a third stream, and does not wait for updates whose rows it can keep clear of. */
typedef enum call_lane { LANE_CALLER, LANE_OWN, LANE_AHEAD } call_lane;

/* ---- What libebbkv_cuda provides. One engine's calls must take turns ---- */

typedef struct device_library {
    const char *version;

    status (*open)(const device_setup *setup, gpu_engine **engine);
    /* Batches must be released first. Returns whether a skipped update has gone unreported. */
    bool (*close)(gpu_engine *engine);
    device_usage (*usage)(const gpu_engine *engine);
    /* If it returns true, flush the cache and have it forget its rows. */
    bool (*plan_division)(gpu_engine *engine);
    void (*release)(gpu_engine *engine, gpu_batch *batch);

    /* The calls below come between these two. */
    status (*enter)(gpu_engine *engine, call_lane lane, void *stream);
    status (*leave)(gpu_engine *engine);

    /* Keeps the input's distinct keys. Waits only to list them, if `keys` is not NULL. */
    status (*prefetch)(gpu_engine *engine, const device_input *input, batch_rows *keys);
    /* Probes for the next prefetched batch that needs it, if any does. */
    status (*probe_prefetched)(gpu_engine *engine, moment now, bool *probed);

    /* *waits is false if a prefetch has done the work, and read_input will not wait. */
    status (*take_input)(gpu_engine *engine, const device_input *input, bool *waits);
    status (*read_input)(gpu_engine *engine, input_facts *facts);
    /* Under routing. After reserve_keys, send_keys needs no memory to reach its exchange while no
     * rank sends another more than `count`. `counts` are of the keys to receive, as key_starts. */
    status (*reserve_keys)(gpu_engine *engine, uint32_t count);
    status (*send_keys)(gpu_engine *engine, const uint32_t *counts);
    /* *probed says whether the rows must be found again. */
    status (*take_gradients)(gpu_engine *engine, const device_update *update, bool *probed);

    status (*take_victims)(gpu_engine *engine, returned_rows *rows);
    status (*list_misses)(gpu_engine *engine, miss_list *misses);
    /* Brings the answers in, and writes any output. FOR_TRAINING, it sets *opened. */
    status (*commit)(gpu_engine *engine, reply_totals answers, gpu_batch **opened);
    /* Gives the changed rows that are not cached. */
    status (*update)(gpu_engine *engine, const device_update *update, returned_rows *uncached);
    status (*weight_grads)(gpu_engine *engine, const device_gradient *gradient);

    /* These may also come between list_misses and commit. There, a NULL batch stands for the call
     * under way. write_back is as cache_write_back. */
    status (*list_rows)(gpu_engine *engine, gpu_batch *batch, batch_rows *rows);
    status (*set_updatable)(gpu_engine *engine, gpu_batch *batch, const uint8_t *updatable,
                            size_t count);
    status (*write_back)(gpu_engine *engine, const upper_request *request, bool spares_call,
                         size_t most_bytes, returned_rows *rows);

    /* Reads `decay` and `sampled_below` anew. */
    status (*set_tables)(gpu_engine *engine, const device_table *tables);
    /* Frees the pinned transfer buffers, and ends reserve_keys' promise. */
    status (*free_pinned)(gpu_engine *engine);

    status (*nccl_id)(void *id);
    status (*nccl_create)(const ebb_nccl_options *options, ebb_comm **comm);
    void (*nccl_destroy)(ebb_comm *comm);
} device_library;

/* The one symbol that libebbkv_cuda exports. Its argument gives a thread one error message. */
typedef const device_library *device_entry(char *(*message_buffer)(void));
device_entry ebb_cuda_library;

/* In libebbkv: loads libebbkv_cuda, once. */
status device_library_load(const device_library **library);
