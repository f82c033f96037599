/* Copies rows between the shard and the GPU's records. This is host code, in libebbkv. */
#pragma once

#include "kvstore/base/threads.h"
#include "kvstore/cuda/device_record.h"
#include "kvstore/memory/shard.h"

/* Threads share the copying in pieces of this many rows. */
enum { ROWS_PER_TASK = 1024 };

/* Lists the places from 0 to `count` roughly by their slots, which is the fastest order to copy. */
void order_by_slot(const uint32_t *slots, size_t count, uint32_t *order);

/* Writes the records that the replies call for, of some of a batch's places. `replies` goes by
 * place. Threads may share one batch. */
void shard_check_out(const row_batch *batch, const uint32_t *places, size_t count,
                     const row_reply *replies, char *records);

/* Overwrites rows in memory. `pool` may be NULL. */
void shard_check_in(row_shard *shard, thread_pool *pool, const returned_rows *rows);
