/* Some consecutive shards of a checkpoint, open for reading. */
#pragma once

#include "kvstore/checkpoint/contents.h"
#include "kvstore/memory/shard.h"
#include "kvstore/reader/reader.h"

/* Zero it to start. The caller may set `only_streamed`. */
typedef struct checkpoint_reader {
    bool only_streamed; /* no row will be looked up */
    bool unverified;
    checkpoint_id id;
    uint64_t identity; /* of the checkpoint */
    disk_reader *rows;
    uint32_t first_rank, shard_count;
    shard_manifest *shards;
    bool is_pinned; /* against pruning, as it has attached files, or too many to keep open */
    int pin;
} checkpoint_reader;

uint64_t checkpoint_identity(const chosen_checkpoint *chosen);

/* Verifies the files, but for those that `known`, which may be NULL, has read. Close the reader
 * even after a failure. */
status checkpoint_reader_open(const chosen_checkpoint *chosen, uint32_t first_rank,
                              uint32_t last_rank, const disk_settings *settings,
                              const checkpoint_reader *known, checkpoint_reader *self);

/* Opens `self` anew, and verifies no file in advance. Each row and index block has a checksum, so
 * what is read is checked, and the rows beside a damaged one can be read. */
status checkpoint_reader_open_unverified(const chosen_checkpoint *chosen, uint32_t first_rank,
                                         uint32_t last_rank, const disk_settings *settings,
                                         bool with_index, checkpoint_reader *self);
void checkpoint_reader_close(checkpoint_reader *self);

/* Makes the shard a cache over the reader. `numbers` are its tables' in the checkpoint. Any rows
 * that it has must have been refreshed for this reader. */
void checkpoint_reader_serve(const checkpoint_reader *self, row_shard *shard,
                             const uint32_t *numbers, size_t budget);
