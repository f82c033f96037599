/* Which rows may be in the cold tier, so that a new id rarely costs a read.
 *
 * A stack of Bloom filters, each with all of a key's bits in one cache line. A larger one is added
 * when the last is full. At the size limit the last goes on filling: more new ids then reach
 * RocksDB's own filters, but no row is ever missed. Keys are never removed; opening a store builds
 * the filter afresh. */
#pragma once

#include "kvstore/base/slab.h"

#include <stdint.h>

enum { FILTER_MAX_LAYERS = 16 };

/* Zero it, and set the limit. */
typedef struct row_filter {
    size_t byte_limit;
    size_t bytes;
    slab layers[FILTER_MAX_LAYERS];
    int layer_count;
    size_t keys_in_last;
} row_filter;

void filter_free(row_filter *filter);

/* About what that many keys will take. */
size_t filter_bytes_for(const row_filter *filter, uint64_t keys);

/* Call it before each batch of filter_add. */
status filter_reserve(row_filter *filter);
void filter_add(row_filter *filter, uint32_t table, uint64_t hash);
bool filter_may_hold(const row_filter *filter, uint32_t table, uint64_t hash);
void filter_prefetch(const row_filter *filter, uint32_t table, uint64_t hash);
