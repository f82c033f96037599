/* A part of a table, by the positions of index.h. Host and device share this. */
#ifndef KVSTORE_ROW_SWEEP_RANGE_H
#define KVSTORE_ROW_SWEEP_RANGE_H

#include "kvstore/base/arith.h"

#include <stdbool.h>

/* The positions from `first` to `first + extent`, and again after each multiple of a period.
 * All zeros is an empty window. */
typedef struct sweep_range {
    uint64_t hash_scale; /* the index's */
    uint64_t first, extent;
    uint64_t period_mask; /* a power of two, less one */
} sweep_range;

SHARED_INLINE bool range_holds(const sweep_range *range, uint64_t hash)
{
    return range->hash_scale &&
           ((hash * range->hash_scale - range->first) & range->period_mask) <= range->extent;
}

#endif
