#pragma once

#include "kvstore/memory/table.h"

/* Thread-safe. Queues a row for a reader's cache, if the queue has room. */
void fill_offer(row_shard *shard, uint32_t table, uint64_t hash, const row_record *record);

/* Makes the shard an empty cache over `cold`, which stays the caller's. `numbers` are the tables'
 * in that tier, and `budget` is the store's memory. */
void fill_start_over(row_shard *shard, cold_tier *cold, const uint32_t *numbers, size_t budget);
