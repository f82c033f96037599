/* CUB's sort and scan, instantiated once because they take most of the build's time. */
#pragma once

#include "kvstore/cuda/queue.cuh"

/* Stable, by the keys' low `bits`. */
status sort_pairs(work_queue *queue, device_block *scratch, const uint64_t *keys,
                  const uint32_t *values, uint32_t count, int bits, uint64_t *sorted_keys,
                  uint32_t *sorted_values);

/* Gives each sorted key the number of distinct keys up to and including it. */
status count_distinct_so_far(work_queue *queue, device_block *scratch, const uint64_t *sorted_keys,
                             uint32_t count, uint32_t *numbers);

/* As kernels_load, for CUB's kernels. */
status sort_load(work_queue *queue);
