/* The CPU's side of the routing protocol, which batch/router.h describes. Rows of all dims travel
 * as fp32, through the one array of comm/route_buffer.h. A step is four exchanges: ids, agreement,
 * rows and gradients. A rank's own rows take no part in them, and fp32 ones are pooled where they
 * lie. Its gradients for them are summed into the array like the others': to put them straight into
 * the update gains nothing. */
#pragma once

#include "tbe/comm/route_buffer.h"
#include "tbe/cpu/backward.h"
#include "tbe/cpu/forward.h"

typedef struct cpu_routes {
    route_buffer buffer;
    size_t grain; /* in floats. It divides every dim, and rows are numbered by it */

    /* These change only in calls that succeed, so they are the same on all ranks. */
    const open_batch *latest; /* forward's, until a backward */
    uint64_t opening;         /* the count of opening exchanges after that forward */
    bool backward_follows;    /* last time, the very next call was that batch's backward */
} cpu_routes;

/* The caller frees the buffer, even after a failure. */
status routes_init(cpu_routes *state, const row_parts *parts);

/* Both are collective, and come after their job has been prepared. */
status route_forward(cpu_routes *state, router *routes, forward_job *call);

/* Works in pieces, so that its memory does not depend on its size. A rank that is done goes on
 * serving the others. */
status route_lookup(cpu_routes *state, router *routes, forward_job *call);

status route_backward(cpu_routes *state, backward_job *call, uint64_t signature);
