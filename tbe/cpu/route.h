/* `routing: auto` on the CPU. Each rank sends its distinct hashes to their owners. Rows travel
 * back, and later their summed gradients go the same way as the hashes did.
 *
 * Rows travel as fp32, in one exchange for each dim, through one buffer:
 *
 *     | asked of other ranks | asked of itself | served to other ranks |
 *
 * Each part is in rank order, and then in table order. Forward sends the last part and receives the
 * first; backward does the opposite. A rank's own rows never pass through the communicator. */
#ifndef TBE_CPU_ROUTE_H
#define TBE_CPU_ROUTE_H

#include "tbe/cpu/backward.h"
#include "tbe/cpu/forward.h"

/* Zero it to start. */
typedef struct router {
    buffer outbox, inbox, rows;
    buffer hints; /* prefetched hashes, which ride on the next exchange of hashes */
    size_t hint_count;
    bool any_cold_rows; /* on any rank, as of the last exchange */
} router;

void router_free(router *self, const ebb_store *store);
size_t router_bytes(const router *self);

/* Collective. `prepared` is this rank's result so far; after a failure the job is not looked at,
 * but for its store. */
status route_forward(router *self, forward_job *call, status prepared);
status route_backward(router *self, backward_job *call, status prepared);

/* Local. Keeps a future batch's hashes for their owners, in place of any that were kept. */
status route_prefetch(router *self, const call_plan *plan, const uint64_t *ids);

#endif
