/* A trainer's live database, in a scratch folder, and how it becomes a checkpoint's shard. */
#pragma once

#include "kvstore/base/folders.h"
#include "kvstore/checkpoint/checkpoint.h"
#include "kvstore/memory/shard.h"

/* Zero it to start. */
typedef struct live_database {
    scratch_folder scratch;
    file_path folder;
    file_path staged;          /* where a checkpoint's files are gathered */
    shard_ancestor ancestor;   /* the database's last checkpoint */
    uint64_t checkpoint_bytes; /* of this rank's files under the path, as of that checkpoint */
} live_database;

/* Gives the shard its disk tier, in a new folder under `parent`. `numbers` are the tables' on disk.
 */
status database_create(live_database *database, const char *parent, int64_t host, row_shard *shard,
                       const uint32_t *numbers, const disk_settings *settings);

/* Call it after shard_destroy. */
void database_remove(live_database *database);

/* ---- Saving: cut, capture until done, and write ---- */

/* The memory that saving may take, if all rows are dirty. */
size_t database_memory_to_save(const row_shard *shard);

/* Fixes the rows that a checkpoint will hold, and fills in the counts of `written`. */
status database_cut(row_shard *shard, shard_manifest *written);

/* Sends those that were dirty to disk, for about that long. With INFINITY it finishes. After a
 * failure of this, or database_give_up in its place, the cut is closed. */
status database_capture(row_shard *shard, double seconds, bool *done);
void database_give_up(row_shard *shard);

typedef struct shard_target {
    const char *path;
    checkpoint_id id;
    uint32_t rank;
    const shard_ancestor *ancestor; /* see checkpoint_write_shard */
} shard_target;

/* Writes the rows as one rank's shard, and closes the cut. The caller has set the step and the
 * clock in `written`. It may run on any thread, while the shard trains on. */
status database_write(const live_database *database, row_shard *shard, const shard_target *target,
                      shard_manifest *written, file_digest *digest);

/* Call it when the path's checkpoints have changed. `linked` says that the newest was made from, or
 * made, the database as it is now. A failure only leaves the statistics behind. */
void database_note_checkpoints(live_database *database, row_shard *shard, const char *path,
                               uint32_t rank, bool linked);

/* The room that is left on the scratch folder's file system. */
uint64_t database_free_bytes(const live_database *database);
