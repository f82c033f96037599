/* A trainer's live database, in a scratch folder, and how it becomes a checkpoint's shard. */
#pragma once

#include "kvstore/base/folders.h"
#include "kvstore/checkpoint/checkpoint.h"
#include "kvstore/memory/shard.h"

/* Zero it to start. */
typedef struct live_database {
    scratch_folder scratch;
    file_path folder;
    shard_ancestor ancestor;   /* the database's last checkpoint */
    uint64_t checkpoint_bytes; /* of this rank's files under the path, as of that checkpoint */
} live_database;

/* Gives the shard its disk tier, in a new folder under `parent`. `numbers` are the tables' on disk.
 */
status database_create(live_database *database, const char *parent, int64_t host, row_shard *shard,
                       const uint32_t *numbers, const disk_settings *settings);

/* Call it after shard_destroy. */
void database_remove(live_database *database);

typedef struct shard_target {
    const char *path;
    checkpoint_id id;
    uint32_t rank;
    bool is_copy; /* it shares no files */
} shard_target;

/* Writes every row as one rank's shard. The caller has set the step and the clock in `written`. */
status database_save(live_database *database, row_shard *shard, const shard_target *target,
                     shard_manifest *written, file_digest *digest);

/* Call it when the path's checkpoints have changed. `linked` says that the newest was made from, or
 * made, the database as it is now. A failure only leaves the statistics behind. */
void database_note_checkpoints(live_database *database, row_shard *shard, const char *path,
                               uint32_t rank, bool linked);

/* The room that is left on the scratch folder's file system. */
uint64_t database_free_bytes(const live_database *database);
