/* A part of a table that a sweep visits. Host and device share this.
 *
 * A row's position is its hash times the number of ranks, the hash scale. That spreads the hashes
 * of one rank over all 64 bits, in order. */
#pragma once

#include "kvstore/base/arith.h"

#include <stdbool.h>

/* The positions from `first` to `first + extent`, and again after each multiple of a period.
 * All zeros is an empty range. */
typedef struct sweep_range {
    uint64_t hash_scale;
    uint64_t first, extent;
    uint64_t period_mask; /* a power of two, less one */
} sweep_range;

SHARED_INLINE bool range_holds(const sweep_range *range, uint64_t hash)
{
    return range->hash_scale &&
           ((hash * range->hash_scale - range->first) & range->period_mask) <= range->extent;
}
