/* Converts one rank's shard, through a disk tier of its own. */
#pragma once

#include "kvstore/checkpoint/prune.h"
#include "tbe/checkpoint/conversion.h"

typedef struct shard_conversion {
    conversion *plan;
    const chosen_checkpoint *source;
    /* The conversion to go on from, and the checkpoint that it was made from. Either may be NULL.
     * With both, only the rows that have changed since are read. */
    const chosen_checkpoint *earlier, *base;
    bool skips_damaged;

    const char *dest;
    checkpoint_id id;
    const checkpoint_id *pruned; /* as in shard_target */
    size_t pruned_count;
    const char *scratch; /* a folder of the caller's */
    const disk_tables *tables;
    size_t most_budget;
} shard_conversion;

/* Adds its rows to `counts`. */
status convert_shard(const shard_conversion *shared, uint32_t rank, ebb_converted *counts,
                     file_digest *digest);
