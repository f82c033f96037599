/* The boundary between libebbkv and libebbkv_cuda. Neither links the other, so each hands the other
 * a table of functions. Both come from one release. */
#pragma once

#include "eviction/policy.h"
#include "kvstore/cuda/host_calls.h"
#include "kvstore/row/ranking.h"
#include "tbe/kernels/model.h"
#include "tbe/kernels/update_norm.h"

#include <ebbkv.h>

typedef struct device_table {
    row_shape shape;
    optimizer_type optimizer;
    decay_rule decay;
    initializer init;
    uint64_t init_key;
    uint64_t *hits; /* a counter to add to, atomically */
} device_table;

typedef struct device_setup {
    int device;
    amount budget;
    const device_table *tables;
    uint32_t table_count;
    uint32_t ranks; /* 1 unless calls are routed */
    bool has_peers; /* the job has several ranks, routed or not */
    bool exchanges_device_memory;
    update_norm *update_norms; /* by table. Each forward pass adds to them */
    void *context;             /* for host_calls */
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

/* The distinct rows of this rank that a batch uses, in host memory until the engine's next call. */
typedef struct batch_rows {
    const uint32_t *table_starts; /* ends with the number of rows */
    const uint64_t *hashes;
    const uint8_t *updatable; /* NULL for the call under way */
} batch_rows;

/* ---- What libebbkv_cuda provides. One engine's calls must take turns ---- */

typedef struct device_library {
    const char *version;

    status (*open)(const device_setup *setup, gpu_engine **engine);
    /* Batches must be released first. Returns whether a skipped update has gone unreported. */
    bool (*close)(gpu_engine *engine);
    /* Returns the bytes of the pinned transfer buffers. With `freeing`, frees them first, unless a
     * call is under way. */
    size_t (*pinned_bytes)(gpu_engine *engine, bool freeing);

    /* Forward, lookup or prefetch. *batch is set FOR_TRAINING. */
    status (*resolve)(gpu_engine *engine, const device_input *input, gpu_batch **batch);
    status (*backward)(gpu_engine *engine, const device_update *update);
    status (*weight_grads)(gpu_engine *engine, const device_gradient *gradient);
    void (*release)(gpu_engine *engine, gpu_batch *batch);

    /* The calls below may also be made from inside the host's `locate`. There, a NULL batch stands
     * for the call under way. */
    status (*list_rows)(gpu_engine *engine, gpu_batch *batch, batch_rows *rows);
    status (*set_updatable)(gpu_engine *engine, gpu_batch *batch, const uint8_t *updatable,
                            size_t count);
    /* As in cache.cuh. */
    status (*flush)(gpu_engine *engine, const sweep_range *ranges, bool usage_only,
                    size_t transfer_bytes);
    status (*recall)(gpu_engine *engine, const sweep_slice *slices, size_t transfer_bytes);
    status (*take_back)(gpu_engine *engine, uint32_t table, const uint64_t *hashes, size_t count,
                        bool only_to_read, size_t transfer_bytes);
    status (*clear)(gpu_engine *engine);
    status (*set_decay)(gpu_engine *engine, const table_policy *policies);

    status (*nccl_id)(void *id);
    status (*nccl_create)(const ebb_nccl_options *options, ebb_comm **comm);
    void (*nccl_destroy)(ebb_comm *comm);
} device_library;

/* The one symbol that libebbkv_cuda exports. */
typedef const device_library *device_entry(const host_calls *calls);
device_entry ebb_cuda_library;

/* In libebbkv: loads libebbkv_cuda, once. */
status device_library_load(const host_calls *calls, const device_library **library);
