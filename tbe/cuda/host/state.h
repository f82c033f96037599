/* What the host keeps of a GPU engine. */
#pragma once

#include "tbe/batch/engine.h"
#include "tbe/cuda/host/library.h"

/* Only the GPU knows a batch's rows, until the host is about to remove some. Then the host pins
 * them, which protects them and notices erasures just as it does on the CPU. */
typedef struct device_batch {
    open_batch base;
    gpu_batch *on_gpu;
    bool pinned;
    buffer hashes;
    size_t updatable; /* rows, as the GPU has it */
} device_batch;

typedef struct device_engine {
    engine base;
    const device_library *library;
    gpu_engine *gpu;
    pthread_mutex_t lookups; /* they share the store's lock, but change the cache */
    device_batch *spare;     /* takes the next call's plan */
    uint64_t crowded_calls;

    /* The call under way. */
    device_input input;
    buffer features, gradients, rules;
    uint64_t signature;

    /* The rows that the GPU's cache lacks for it. The buffers go by request. */
    row_purpose purpose;
    const row_request *requests;
    size_t request_count;
    row_batch *misses; /* by table */
    buffer hashes, counts, scores;
    bool reserving;
} device_engine;
