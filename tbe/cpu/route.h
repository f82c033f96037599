/* The CPU's side of the routing protocol, which batch/router.h describes. Rows of all dims travel
 * as fp32, through one array, the gradient buffer, which a forward uses for its rows. A rank's own
 * rows never pass through the communicator:
 *
 *     | asked of rank 0 | asked of rank 1 | ... | own | served to rank 0 | served to rank 1 | ... |
 *
 * A forward receives the asked rows and sends the served rows. A backward does the reverse. Each
 * other rank's part starts with room for a header, so that gradients can ride on the exchange that
 * opens a backward. A step is then four exchanges: ids, agreement, rows and gradients. */
#pragma once

#include "tbe/cpu/backward.h"
#include "tbe/cpu/forward.h"

/* It changes only in calls that succeed, so it is the same on all ranks. */
typedef struct cpu_routes {
    size_t grain;             /* in floats. It divides every dim, and rows are numbered by it */
    const open_batch *latest; /* forward's, until a backward */
    uint64_t opening;         /* the count of opening exchanges after that forward */
    bool backward_follows;    /* last time, the very next call was that batch's backward */
} cpu_routes;

cpu_routes routes_for(const settings *config);

/* Both are collective, and come after their job has been prepared. */
status route_forward(cpu_routes *state, router *routes, forward_job *call);

/* Works in pieces, so that its memory does not depend on its size. A rank that is done goes on
 * serving the others. */
status route_lookup(cpu_routes *state, router *routes, forward_job *call);

status route_backward(cpu_routes *state, backward_job *call, uint64_t signature);
