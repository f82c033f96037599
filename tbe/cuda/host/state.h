/* What the host keeps of a GPU engine. */
#pragma once

#include "tbe/batch/engine.h"
#include "tbe/cuda/host/library.h"
#include "tbe/cuda/host/misses.h"

/* Only the GPU knows a batch's rows, until the host is about to remove some. Then the host pins
 * them, which protects them and notices erasures just as it does on the CPU. */
typedef struct device_batch {
    open_batch base;
    gpu_batch *on_gpu;
    bool pinned;
    buffer hashes;
    size_t updatable; /* how many rows the GPU takes to be updatable */
} device_batch;

typedef struct device_engine {
    engine base;
    const device_library *library;
    gpu_engine *gpu;
    pthread_mutex_t lookups; /* lookups share the store's lock, but change the cache */
    device_batch *spare;     /* takes the next call's plan */
    miss_server misses;

    /* The call under way. */
    device_input input;
    buffer features, gradients, rules, updatable;
    uint64_t signature;
} device_engine;
