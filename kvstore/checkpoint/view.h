/* Some consecutive shards of a checkpoint, verified and open for reading. */
#pragma once

#include "kvstore/checkpoint/checkpoint.h"
#include "kvstore/memory/shard.h"

/* Zero it to start. */
typedef struct checkpoint_view {
    bool only_streamed; /* the caller's to set: no row will be looked up */
    uint64_t identity;  /* of the checkpoint */
    struct cold_tier *cold;
    uint32_t first_rank, shard_count;
    shard_manifest *shards;
    bool is_held; /* it has too many files to keep open, so it keeps them from being pruned */
    int hold;
} checkpoint_view;

uint64_t checkpoint_identity(const chosen_checkpoint *chosen);

/* Files that `known`, which may be NULL, has read are not read again. Close the view even after
 * a failure. */
status view_open(const chosen_checkpoint *chosen, uint32_t first_rank, uint32_t last_rank,
                 const disk_settings *settings, const checkpoint_view *known,
                 checkpoint_view *view);
void view_close(checkpoint_view *view);

/* Makes the shard a cache over the view. `numbers` are its tables' in the checkpoint. Any rows that
 * it has must have been renewed for the view. */
void view_serve(const checkpoint_view *view, row_shard *shard, const uint32_t *numbers,
                size_t budget);

/* Frees what only loading a cache from the view needs. */
void view_end_loading(const checkpoint_view *view);
