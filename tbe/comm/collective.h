/* How the ranks keep in step. Every collective call opens with the same exchange, so a rank
 * that fails, or makes another call, is an error on all ranks rather than a hang. */
#pragma once

#include "tbe/comm/first_message.h"

typedef enum call_kind {
    CALL_OPEN,
    CALL_FORWARD,
    CALL_LOOKUP,
    CALL_BACKWARD,
    CALL_EVICT,
    CALL_CHECKPOINT,
    CALL_REFRESH,
    CALL_CLOSE,
    CALL_ALL_REDUCE,
    CALL_GRAD_NORM,
    CALL_RESTORE,
    CALL_SET_POLICY,
    CALL_STEP,
    CALL_WAIT_CHECKPOINT,
    CALL_KINDS
} call_kind;

/* What each rank sends to every other at the start of a call. */
typedef struct call_header {
    uint32_t call, code;
    uint64_t step;
    uint64_t signature;
    uint64_t value;
    uint64_t largest_part; /* see collective_deliver */
    char unused[24];
} call_header;

_Static_assert(sizeof(call_header) == HEADER_BYTES, "rows after a header start on a cache line");

typedef struct collective {
    communicator *comm;
    bool routed;   /* ids travel between ranks */
    bool lockstep; /* the ranks' steps must match too */
    call_kind call;
    bool opening;      /* the call has made no exchange yet */
    uint64_t openings; /* so far */
    first_messages first;
    buffer sent, received, messages, sums;
    uint64_t *send_bytes, *receive_bytes; /* by rank, for the next collective_exchange */
    buffer sizes;                         /* backs those arrays and collective_deliver's */
} collective;

/* After a failure it can still be freed. */
status collective_init(collective *group, communicator *comm);
void collective_free(collective *group);

void collective_enter(collective *group, call_kind call);

/* Succeeds on all ranks or on none. All must be in the same call, with `own` STATUS_OK and equal
 * signatures. Afterwards collective_value gives each rank's `value`. */
status collective_agree(collective *group, status own, uint64_t signature, uint64_t value);

static inline uint64_t collective_value(const collective *group, uint32_t rank)
{
    return ((const call_header *)group->received.data)[rank].value;
}

/* The largest of the values. */
uint64_t collective_max(const collective *group);

/* As collective_agree, at the start of a call, and also sends each rank a part of `outbox`. It
 * takes send_bytes, and gives in receive_bytes where each rank's part starts in first.in. That
 * is one exchange while the parts are about as large as in the last calls. */
status collective_deliver(collective *group, status own, uint64_t signature, uint64_t value,
                          const void *outbox);

/* Makes the next call open with an exchange of these arrays, by send_bytes and receive_bytes. Each
 * part starts with room for a header, and this rank's own is empty. Any next call sends the array,
 * even one that is no backward. All ranks must ask for this alike. */
void collective_expect_gradients(collective *group, char *send, char *receive);

/* Both buffers must be freed by comm_free_buffer. */
status collective_exchange(collective *group, const void *send, void *receive);

/* A whole collective call: agrees, then sums in place. */
status collective_sum(collective *group, status own, int64_t *values, size_t count);
