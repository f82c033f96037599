/* How the ranks keep in step. Every collective call opens with the same small exchange, so a rank
 * that fails, or makes another call, is an error on all ranks rather than a hang. */
#ifndef TBE_COMM_COLLECTIVE_H
#define TBE_COMM_COLLECTIVE_H

#include "kvstore/base/comm.h"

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
    CALL_KINDS
} call_kind;

/* What each rank tells each other. */
typedef struct greeting {
    uint32_t call, code;
    uint64_t step;
    uint64_t signature;
    uint64_t value;
    uint64_t bytes, largest_part, room; /* see peers_announce */
} greeting;

typedef struct peer_group {
    communicator *comm;
    bool lockstep; /* so steps must match too */
    call_kind call;
    buffer spoken, heard, messages, sums;
    uint64_t *send_bytes, *receive_bytes; /* by rank, for the next peers_exchange */
    buffer sizes;                         /* holds those two */
} peer_group;

/* After a failure it can still be freed. */
status peers_init(peer_group *peers, communicator *comm);
void peers_free(peer_group *peers);

void peers_enter(peer_group *peers, call_kind call);

/* Succeeds on all ranks or on none. All must be in the same call, with `own` STATUS_OK and equal
 * signatures. Afterwards peers_value gives each rank's `value`. */
status peers_agree(peer_group *peers, status own, uint64_t signature, uint64_t value);

static inline uint64_t peers_value(const peer_group *peers, uint32_t rank)
{
    return ((const greeting *)peers->heard.data)[rank].value;
}

/* As peers_agree, for an exchange whose sizes only the senders know: it takes send_bytes, fills
 * receive_bytes, and makes room in `inbox`. */
status peers_announce(peer_group *peers, status own, uint64_t signature, uint64_t value,
                      buffer *inbox);

/* Both buffers must be freed by comm_free_buffer. */
status peers_exchange(peer_group *peers, const void *send, void *receive);

/* A whole collective call: agrees, then sums in place. */
status peers_sum(peer_group *peers, status own, int64_t *values, size_t count);

#endif
