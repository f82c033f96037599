/* The interface to other ranks: a communicator's callbacks, and waiting on them with a timeout. */
#pragma once

#include "kvstore/base/alloc.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The values and the callbacks are those of the public ebb_comm. */
enum { CHANNEL_CALLS, CHANNEL_CHECK, CHANNELS };
enum { COMM_FAILED, COMM_DONE, COMM_PENDING };

typedef struct communicator {
    uint32_t rank;
    uint32_t ranks; /* with 1, the callbacks are never called */
    void *context;
    int (*all_reduce)(void *context, int channel, int64_t *values, size_t count);
    int (*all_to_all)(void *context, int channel, const void *send, const uint64_t *send_bytes,
                      void *receive, const uint64_t *receive_bytes);
    int (*poll)(void *context, int channel);
    void (*abort)(void *context);
    const char *(*error)(void *context);
    int (*all_to_all_device)(void *context, const void *send, const uint64_t *send_bytes,
                             void *receive, const uint64_t *receive_bytes, void *stream);

    double timeout_seconds;
    int (*interrupted)(void *context);
    void *interrupted_context;
    double interrupt_checked;

    /* For messages: what this rank is doing. */
    const char *call;
    uint64_t step;

    bool pending[CHANNELS];
    double wait_seconds;
    failure broken; /* once set, every operation fails with it */
} communicator;

static inline bool comm_is_broken(const communicator *comm)
{
    return comm->broken.code != STATUS_OK;
}

/* Starts an in-place sum. */
status comm_start_sum(communicator *comm, int channel, int64_t *values, size_t count);

/* Polls the pending operations, which some communicators need. comm_wait reports any failure. */
void comm_progress(communicator *comm);
status comm_wait(communicator *comm, int channel);

/* An all-to-all on the calls' channel: started, for comm_wait to end, or whole. */
status comm_start_exchange(communicator *comm, const void *send, const uint64_t *send_bytes,
                           void *receive, const uint64_t *receive_bytes);
status comm_exchange(communicator *comm, const void *send, const uint64_t *send_bytes,
                     void *receive, const uint64_t *receive_bytes);

/* comm_exchange for device memory. The communicator must have all_to_all_device. */
status comm_exchange_device(communicator *comm, const void *send, const uint64_t *send_bytes,
                            void *receive, const uint64_t *receive_bytes, void *stream);

/* Checks for timeouts and interrupts during a wait for a GPU, which another rank may hold up. */
status comm_watch(communicator *comm, double waited);

/* Aborts the communicator if an eviction check is still pending. */
void comm_abandon(communicator *comm);

/* Frees a buffer that was handed to the callbacks, unless an operation that was given up on may
 * still write to it. */
void comm_free_buffer(const communicator *comm, buffer *array);
