/* The engine for `device: cuda:N`, as libebbkv sees it. device.c checks each call and passes it to
 * libebbkv_cuda, whose cache and routing the other files serve. */
#ifndef TBE_CUDA_HOST_ENGINE_H
#define TBE_CUDA_HOST_ENGINE_H

#include "tbe/batch/batch.h"
#include "tbe/cuda/host/library.h"
#include "tbe/store/store.h"

/* Only the GPU knows a batch's rows, until the host is about to remove some. Then the batch gets
 * claims, which protect its rows and notice erasures just as they do on the CPU. */
typedef struct device_batch {
    open_batch base; /* for its ticket, its plan and its tables' claims */
    gpu_batch *on_gpu;
    bool claimed;
    buffer hashes;
    size_t updatable; /* rows, as the GPU has it */
} device_batch;

/* One table's part of the rows that the cache has asked for. */
typedef struct table_misses {
    row_claim claim;
    size_t first, count;
} table_misses;

typedef struct device_engine {
    engine base;
    ebb_store *store;
    const device_library *library;
    gpu_engine *gpu;
    pthread_mutex_t lookups; /* they share the store's lock, but change the cache */
    batch_list open;
    device_batch *spare; /* takes the next call's plan */
    uint64_t crowded_calls;

    /* The call under way. */
    device_input input;
    buffer features, gradients, rules;
    uint64_t signature;

    /* Its misses. */
    row_purpose purpose;
    const row_request *requests;
    table_misses *misses; /* by table */
    buffer hashes, counts, scores;
    bool locating;

    /* Under routing. Hints are sort_items of table and hash. */
    buffer outbox, inbox, hints;
    size_t hint_count, hints_received;
    bool any_cold_rows; /* on any rank, as of the last forward or lookup */
} device_engine;

/* ---- device_rows.c ---- */

host_tiers device_tiers(device_engine *self);

/* Ends a call: lets go of its misses. */
void device_release_misses(device_engine *self);

/* Gives every open batch its claims. */
status device_claim_batches(device_engine *self);
void device_release_claims(device_batch *batch);

/* Tells the GPU which of a batch's rows have been erased since its forward. */
status device_report_erasures(device_engine *self, device_batch *batch);

/* ---- device_route.c ---- */

/* The routing callbacks of device_host. */
status device_agree(void *context, status mine, const uint32_t *send_counts,
                    uint32_t *receive_counts);
status device_exchange(void *context, const void *send, const uint64_t *send_bytes, void *receive,
                       const uint64_t *receive_bytes, void *const *stream);

/* Keeps a prefetch's requests, to tell their owners in the next forward or lookup. After that call,
 * the second starts the disk reads of what this rank was told. */
status device_keep_hints(device_engine *self, size_t count);
status device_stage_hints(device_engine *self);

#endif
