/* A part of a table, by the positions of index.h. Host and device share this. */
#ifndef KVSTORE_ROW_SWEEP_RANGE_H
#define KVSTORE_ROW_SWEEP_RANGE_H

#include "kvstore/base/arith.h"

#include <stdbool.h>

/* The positions from `first` to `first + extent`, and again after each multiple of a period.
 * All zeros is an empty window. */
typedef struct position_window {
    uint64_t stretch; /* the index's */
    uint64_t first, extent;
    uint64_t period_mask; /* a power of two, less one */
} position_window;

SHARED_INLINE bool window_holds(const position_window *window, uint64_t hash)
{
    return window->stretch &&
           ((hash * window->stretch - window->first) & window->period_mask) <= window->extent;
}

#endif
