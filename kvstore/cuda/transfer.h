/* Copies rows between the shard and the GPU's records. This is host code, in libebbkv. */
#pragma once

#include "kvstore/base/threads.h"
#include "kvstore/cuda/device_record.h"
#include "kvstore/memory/shard.h"

/* Threads share the copying in pieces of this many rows. */
enum { ROWS_PER_TASK = 1024 };

/* Writes the records that the replies call for, of the batch's places from `first` to `end`.
 * `replies` goes by place. Threads may share one batch. */
void shard_check_out(const row_batch *batch, size_t first, size_t end, const row_reply *replies,
                     char *records);

/* Overwrites rows in memory. `pool` may be NULL. */
void shard_check_in(row_shard *shard, thread_pool *pool, const returned_rows *rows);
