/* Joins the shard's batch calls with what it does not know: free memory, and the kernels. */
#pragma once

#include "tbe/batch/batch.h"
#include "tbe/store/parts.h"

/* As headroom_take, but the rows that a batch has found stay in memory. */
status resident_take(headroom *room, open_batch *batch, size_t bytes);

/* Makes room for the rows that a batch has not found, and then fetches them. */
status resident_fetch(const row_parts *parts, open_batch *batch, thread_pool *pool);

/* Pins fetched batches, which lie `stride` bytes apart, and makes room for their commits. After a
 * failure none is pinned. */
status resident_reserve(headroom *room, row_batch *batches, size_t stride, size_t count,
                        bool overrides_admission);

/* Counts and commits a reserved batch, and gives its new rows their first weights. */
void resident_commit(const row_parts *parts, row_batch *batch, row_uses uses);

/* Writes the fp32 rows of the hashes at `places`, or of the first `count` if that is NULL. Rows
 * that were fetched and not committed are included. `slots` is scratch for `count` entries. */
void resident_gather(const cpu_kernels *kernels, const row_batch *batch, const uint32_t *places,
                     size_t count, uint32_t *slots, float *out);
