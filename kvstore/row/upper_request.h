/* What the shard asks of the cache above it, in a GPU, whose copies of rows may be newer than its
 * own. Host and device share this. */
#pragma once

#include "kvstore/row/ranking.h"

typedef enum upper_action {
    UPPER_FLUSH,     /* write back the changed rows in `ranges`, or all if that is NULL */
    UPPER_RECALL,    /* write back what a sweep of `slices` looks at, and drop what it may evict */
    UPPER_READ,      /* write back the named rows. Names may repeat */
    UPPER_TAKE_BACK, /* write back the named rows, and drop them */
    UPPER_FORGET     /* drop every row, changed or not */
} upper_action;

typedef struct upper_request {
    upper_action action;
    const sweep_range *ranges; /* by table */
    bool usage_only;
    const sweep_slice *slices; /* by table */
    uint32_t table;
    const uint64_t *hashes;
    size_t count;
} upper_request;
