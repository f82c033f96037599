/* The GPU engine: what one store keeps on the device, and the steps that its calls share. */
#pragma once

#include "kvstore/cuda/cache.cuh"
#include "tbe/cuda/kernels.cuh"

extern "C" {
#include "tbe/cuda/host/library.h"
}

/* Where the items of one rank and table lie. */
struct span {
    uint64_t offset;
    uint32_t first, item_bytes;
};

/* Items that lie by rank and then by table, each table's being of one size. */
struct packing {
    uint64_t bytes;
    uint32_t count;
    host_array<uint64_t> rank_bytes;
    device_array<span> spans;
    device_array<char> buffer;
    device_array<char *> items; /* the address of each, after list_items or copy_weights */
};

/* What this rank sends and receives in an all-to-all. */
struct exchange {
    packing sent, received;
};

struct gpu_batch {
    gpu_batch *next_spare;

    host_array<device_feature> features;
    uint32_t feature_count, unpooled, samples, id_count;
    device_array<feature_view> views;
    device_array<placement> places;
    grouping groups; /* of this rank's ids */

    /* Only when routed. `asked` groups the keys that all ranks sent to this rank. The starts give
     * the first key of each rank and table, among the keys sent and the keys received. */
    grouping asked;
    host_array<uint32_t> sent_starts, received_starts;
    exchange gradients;

    /* The weights of `groups` as forward saw them, in `received`. Kept when routed or weighted. */
    exchange rows;

    /* Which of this rank's rows get an update, and whether all were cached at `stamp`. */
    device_array<uint8_t> updatable;
    bool all_updatable, all_cached;
    counter stamp;
};

struct gpu_engine {
    int device;
    uint32_t ranks;
    bool exchanges_device_memory;
    const host_calls *host;
    void *context; /* for the host's calls */
    host_array<uint64_t *> hit_counters;
    update_norm *update_norms;
    pinned_array<float> sampled_changes; /* see kernel_context */

    work_queue queue;
    cudaEvent_t last_call; /* calls may come on different streams, and follow each other */
    bool in_call;
    kernel_context kernels;
    row_cache cache;
    device_array<row_recipe> recipes;
    gpu_batch *spares;

    /* Room for the call under way. */
    grouper keys;
    grouping merged;
    host_array<feature_view> views;
    counter calls;
    pinned_array<device_verdict> verdict;
    pinned_array<int64_t> feature_starts;
    device_array<uint32_t> not_finite;
    device_array<row_use> uses;
    device_array<gradient_term> terms;
    device_array<float> chunks, squares;
    pinned_array<double> partial_sums;
    device_array<update_rule> rules;
    pinned_array<char> listed;

    /* Room for routing. */
    exchange key_exchange;
    pinned_array<uint32_t> segment_starts;
    host_array<uint32_t> counts;
    host_array<span> spans;
    pinned_array<char> staged_send, staged_receive;
};

/* Runs `body` on `stream`, after the engine's earlier calls. Nested in another call, runs `body`
 * directly. */
template <typename Body>
status as_call(gpu_engine *engine, cudaStream_t stream, Body body)
{
    if (engine->in_call) return body();
    device_scope scope;
    TRY(scope.enter(engine->device));
    CUDA_TRY(cudaStreamWaitEvent(stream, engine->last_call, 0));
    engine->queue.stream = stream;
    engine->in_call = true;
    status result = body();
    engine->in_call = false;
    cudaError_t recorded = cudaEventRecord(engine->last_call, stream);
    TRY(result);
    return cuda_status(recorded, "cudaEventRecord");
}

/* The grouping of the rows that this rank holds for the batch. */
static inline const grouping *own_groups(const gpu_engine *engine, const gpu_batch *batch)
{
    return engine->ranks > 1 ? &batch->asked : &batch->groups;
}

/* ---- arrays.cu: the caller's arrays ---- */

/* Refuses an array that this GPU cannot reach. Null passes. */
status check_reachable(const gpu_engine *engine, const void *array, const char *name);

/* Points the batch's features at an output or a gradient. */
status view_features(gpu_engine *engine, gpu_batch *batch, const float *pooled,
                     const float *const *rows);

/* ---- resolve.cu and update.cu ---- */

status engine_resolve(gpu_engine *engine, const device_input *input, gpu_batch **batch);
void engine_release(gpu_engine *engine, gpu_batch *batch);
status engine_backward(gpu_engine *engine, const device_update *update);
status engine_weight_grads(gpu_engine *engine, const device_gradient *gradient);

/* ---- route.cu ---- */

enum item_kind { ITEM_KEY, ITEM_WEIGHTS, ITEM_GRADIENT };

/* Makes room for items, given the first of each rank and table. */
status pack_items(gpu_engine *engine, packing *packed, item_kind kind, const uint32_t *starts);

status list_items(gpu_engine *engine, packing *packed);

/* Starts the all-to-all. `received` is filled before any later work of the engine runs. */
status run_exchange(gpu_engine *engine, exchange *both);

/* Fails on all ranks if `mine` is a failure on any. */
status agree(gpu_engine *engine, status mine);

/* Sends the batch's distinct keys to their owners, which group them as `asked` and add up their
 * uses. `mine` is this rank's result so far. The return value is common to all ranks. On success,
 * *grouped gets this rank's own result of the grouping. */
status send_keys(gpu_engine *engine, gpu_batch *batch, status mine, status *grouped);

/* Copies the weights of rows[group_of[i]], or of rows[i] if group_of is null, to item i. */
status copy_weights(gpu_engine *engine, const grouping *groups, const uint32_t *group_of,
                    packing *packed);
