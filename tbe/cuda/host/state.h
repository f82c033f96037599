/* What the host keeps of a GPU engine, and the steps that its calls share. */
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
    device_table *tables;    /* as the GPU has them */
    pthread_mutex_t lookups; /* lookups share the store's lock, but change the cache */
    device_batch *spare;     /* takes the next call's plan */
    miss_server misses;
    uint32_t key_room; /* under routing: the keys that every rank can take from each other one */

    /* Of recent calls, to tell when to bring in a prefetched batch. */
    bool trains;     /* the last call with an output was a forward pass */
    bool ahead_pays; /* that call could have been spared a miss or a wait */
    bool has_missed; /* since that call */

    /* The call under way. */
    bool in_call;
    device_input input;
    miss_list missed;
    buffer features, gradients, rules, updatable, key_counts;
    uint64_t signature;
} device_engine;
