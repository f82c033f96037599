/* A trainer's live database, in a scratch folder, and how it becomes a checkpoint's shard. */
#pragma once

#include "kvstore/base/folders.h"
#include "kvstore/checkpoint/contents.h"
#include "kvstore/memory/shard.h"

/* Zero it to start. */
typedef struct live_database {
    scratch_folder scratch;
    file_path folder;
    disk_tables tables; /* it owns their arrays */
    disk_settings settings;
    shard_ancestor ancestor;           /* the database's last checkpoint */
    _Atomic uint64_t checkpoint_bytes; /* of this rank's files under the path, as of that one */
} live_database;

/* Gives the shard its disk tier, in a new folder under `parent`. `numbers` are the tables' on disk.
 * Both they and `names` go by the shard's tables. */
status database_create(live_database *database, const char *parent, int64_t host, const char *path,
                       row_shard *shard, const uint32_t *numbers, const char *const *names,
                       const disk_settings *settings);

/* Has a new database start as a clone of a rank's shard, which it verifies. */
status database_adopt(live_database *database, row_shard *shard, const chosen_checkpoint *chosen,
                      uint32_t rank);

/* Call it after shard_destroy. */
void database_remove(live_database *database);

/* ---- Saving: open a view, capture until done, and write ---- */

/* The memory that saving may take, if all rows are dirty. */
size_t database_memory_to_save(const row_shard *shard);

/* Fixes the rows that a checkpoint will hold, and fills in the counts of `written`. */
status database_open_view(row_shard *shard, bool will_wait, shard_manifest *written,
                          checkpoint_view **view);

/* Sends the rows that were dirty to disk, for about that long. With INFINITY it finishes. */
status database_capture(row_shard *shard, double seconds, bool *done);

/* Writes the rows as one rank's shard, and closes the view. The caller has set the step and the
 * clock in `written`. It may run on any thread, while the shard trains on. */
status database_write(checkpoint_view *view, const shard_target *target, shard_manifest *written,
                      file_digest *digest);

/* Closes a view that will not be written. */
void database_give_up(row_shard *shard, checkpoint_view *view);

/* Call it when the path's checkpoints have changed. It looks at each of their files, so not in a
 * step. A failure only leaves the statistics behind. */
void database_measure_checkpoints(live_database *database, const char *path, uint32_t rank,
                                  uint32_t ranks);

/* The room that is left on the scratch folder's file system. */
uint64_t database_free_bytes(const live_database *database);
