/* The CPU's side of the routing protocol, which batch/router.h describes.
 *
 * Rows travel as fp32, in one exchange for each dim, through one buffer:
 *
 *     | asked of other ranks | asked of itself | served to other ranks |
 *
 * Each part is in rank order, and then in table order. Forward sends the last part and receives the
 * first; backward does the opposite. A rank's own rows never pass through the communicator. */
#pragma once

#include "tbe/cpu/backward.h"
#include "tbe/cpu/forward.h"

/* Collective. `rows` is the buffer above, which only comm_free_buffer may free. */
status route_forward(router *routes, buffer *rows, forward_job *call);
status route_backward(buffer *rows, backward_job *call, uint64_t signature);
