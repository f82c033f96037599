/* All that libebbkv_cuda asks of libebbkv, which exports nothing to it. */
#pragma once

#include "kvstore/base/alloc.h"
#include "kvstore/cuda/device_record.h"

/* `context` names one store's engine. */
typedef struct host_calls {
    /* kvstore/base, so that a thread has one error message, and allocation has one seam. */
    void (*set_message)(const char *format, ...);
    const char *(*message)(void);
    status (*alloc_zeroed)(void *pointer_address, size_t count, size_t item_size);
    status (*buffer_reserve)(buffer *array, size_t bytes);
    void (*buffer_free)(buffer *array);

    /* Finds the requested rows. To make room, `locate` may flush and recall cached rows, except the
     * call's own, and changes nothing else. The requests' arrays stay valid until the call ends. */
    status (*locate)(void *context, const row_requests *requests);

    /* Answers the located requests, and creates and counts their rows FOR_TRAINING. */
    reply_totals (*check_out)(void *context, reply_arrays out);

    /* Every cached row is also in host memory, where it may be stale. Overwrites those copies. */
    void (*check_in)(void *context, const returned_rows *rows);

    /* Called repeatedly while the host waits for the GPU. A failure ends the wait. */
    status (*keep_waiting)(void *context, double seconds);

    /* Finishes checking the call under way, given where each feature's ids start. */
    status (*check_input)(void *context, const int64_t *feature_starts);

    /* Names the fault that a kernel found in its input, given copies in host memory. */
    status (*explain_fault)(void *context, const int64_t *offsets, const float *weights,
                            const float *scores);

    /* For routing. Fails on all ranks if any has failed. Unless the counts are NULL, it also tells
     * each rank how many keys of each table it will get. */
    status (*agree)(void *context, status mine, const uint32_t *send_counts,
                    uint32_t *receive_counts);

    /* An all-to-all, of host memory or, given a stream's address, of device memory. */
    status (*exchange)(void *context, const void *send, const uint64_t *send_bytes, void *receive,
                       const uint64_t *receive_bytes, void *const *stream);
} host_calls;
