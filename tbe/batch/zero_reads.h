/* The statistic `zero_reads`: ids that a call read as zeros, since they have no vector. */
#pragma once

#include "kvstore/memory/shard.h"

/* Counts those of a fetched or a committed batch. `occurrences` go by its hashes. If that is NULL,
 * each hash counts once. */
void count_zero_reads(const row_batch *batch, const uint32_t *occurrences);
