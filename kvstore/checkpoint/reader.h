/* Some consecutive shards of a checkpoint, verified and open for reading. */
#pragma once

#include "kvstore/checkpoint/contents.h"
#include "kvstore/memory/shard.h"
#include "kvstore/reader/reader.h"

/* Zero it to start. The caller may set the first two fields. */
typedef struct checkpoint_reader {
    bool only_streamed; /* no row will be looked up */
    bool unverified;    /* so that the rows beside a damaged one can be read. Each has a checksum */
    checkpoint_id id;
    uint64_t identity; /* of the checkpoint */
    disk_reader *rows;
    uint32_t first_rank, shard_count;
    shard_manifest *shards;
    bool is_pinned; /* against pruning, as it has attached files, or too many to keep open */
    int pin;
} checkpoint_reader;

uint64_t checkpoint_identity(const chosen_checkpoint *chosen);

/* Files that `known`, which may be NULL, has read are not read again. Close the reader even after
 * a failure. */
status checkpoint_reader_open(const chosen_checkpoint *chosen, uint32_t first_rank,
                              uint32_t last_rank, const disk_settings *settings,
                              const checkpoint_reader *known, checkpoint_reader *self);
void checkpoint_reader_close(checkpoint_reader *self);

/* Makes the shard a cache over the reader. `numbers` are its tables' in the checkpoint. Any rows
 * that it has must have been refreshed for this reader. */
void checkpoint_reader_serve(const checkpoint_reader *self, row_shard *shard,
                             const uint32_t *numbers, size_t budget);
