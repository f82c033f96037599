/* Some consecutive shards of a checkpoint, verified and open for reading. */
#pragma once

#include "kvstore/checkpoint/checkpoint.h"
#include "kvstore/memory/shard.h"

/* Zero it to start. */
typedef struct checkpoint_view {
    uint64_t identity; /* of the checkpoint */
    struct cold_tier *cold;
    uint32_t first_rank, shard_count;
    shard_manifest *shards;
} checkpoint_view;

uint64_t checkpoint_identity(const chosen_checkpoint *chosen);

/* `budget` is the store's memory. Files that `known`, which may be NULL, has verified are not read
 * again. Close the view even after a failure. */
status view_open(const chosen_checkpoint *chosen, uint32_t first_rank, uint32_t last_rank,
                 size_t budget, const checkpoint_view *known, checkpoint_view *view);
void view_close(checkpoint_view *view);

/* Makes the shard an empty cache over the view. `numbers` are its tables' in the checkpoint. */
void view_serve(const checkpoint_view *view, row_shard *shard, const uint32_t *numbers,
                size_t budget);
