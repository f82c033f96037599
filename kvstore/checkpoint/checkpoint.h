/* Checkpoints on disk.
 *
 *     PATH/checkpoints/000007-step-1200/
 *         MANIFEST          or MANIFEST.tmp, while the folder is being written or removed
 *         rank-0/SHARD      that rank's manifest
 *         rank-0/...        its RocksDB database; table files are hard links where they can be
 *
 * The newest is the one with the highest serial, whatever its step. */
#pragma once

#include "kvstore/checkpoint/manifest.h"

typedef struct checkpoint_id {
    uint64_t serial; /* from 1 */
    uint64_t step;
} checkpoint_id;

status checkpoint_folder(const char *path, checkpoint_id id, file_path *folder);
status checkpoint_shard_folder(const char *path, checkpoint_id id, uint32_t rank,
                               file_path *folder);

/* ---- Reading ---- */

/* The committed ones, damaged or not, oldest first. Free *ids. */
status checkpoint_list(const char *path, checkpoint_id **ids, size_t *count);

/* Picks the newest, or the newest at *step, and keeps it from being pruned until
 * checkpoint_release_hold. If the path has none and `step` is NULL, the serial is 0. */
status checkpoint_find(const char *path, const uint64_t *step, checkpoint_id *id, int *hold);
void checkpoint_release_hold(int *hold);

/* A second hold on a checkpoint that is held. Release it even after a failure. */
status checkpoint_hold(const char *path, checkpoint_id id, int *hold);

enum { NO_HOLD = -1 };

/* The checkpoint that an open or a refresh has picked. Its serial is 0 if there is none. */
typedef struct chosen_checkpoint {
    const char *path;
    checkpoint_id id;
    manifest stored;
    int hold;
} chosen_checkpoint;

/* Free the results even after a failure. */
status checkpoint_read_manifest(const char *path, checkpoint_id id, manifest *stored);
status checkpoint_read_shard(const char *path, checkpoint_id id, const manifest *stored,
                             uint32_t rank, shard_manifest *shard);

/* `name` is a file's path in its checkpoint's folder. */
typedef status file_visitor(void *context, const char *name, file_digest digest);

/* Visits all files of the checkpoint in `folder`, its manifests too. It reads only those. */
status checkpoint_visit_files(const char *folder, file_visitor *visit, void *context,
                              uint64_t *step);

/* Checks the size and checksum of each of a shard's files. Table files that `known`, which may be
 * NULL, lists alike were checked before, and are not read again. */
status checkpoint_verify_shard(const char *path, checkpoint_id id, uint32_t rank,
                               const shard_manifest *shard, const shard_manifest *known);

/* Checks every byte of a checkpoint. */
status checkpoint_verify(const char *path, checkpoint_id id);

/* If `result` says that checkpoint `id` is damaged, adds which older one is whole to the message.
 */
status checkpoint_advise(const char *path, checkpoint_id id, status result);

/* Makes `folder` a database with a shard's rows, by hard links where it can. */
status checkpoint_clone_shard(const char *path, checkpoint_id id, uint32_t rank,
                              const shard_manifest *shard, const char *folder);

/* The size of a rank's files in all checkpoints, with each shared file counted once. The shards of
 * ranks that no longer exist are dealt out among those that do. */
status checkpoint_measure(const char *path, uint32_t rank, uint32_t ranks, uint64_t *bytes);

/* ---- Writing: one rank begins, each writes its shard, and the first commits ---- */

status checkpoint_begin(const char *path, uint64_t step, checkpoint_id *id);

/* The shard that the same live database wrote or was cloned from. */
typedef struct shard_ancestor {
    checkpoint_id id;
    shard_manifest shard;
} shard_ancestor;

/* Fills in shard->files from the database in `staged`, brings them over, and syncs everything.
 * With an ancestor, which may be all zeros, files are shared by hard links; without, copied. */
status checkpoint_write_shard(const char *path, checkpoint_id id, uint32_t rank, const char *staged,
                              const shard_ancestor *ancestor, shard_manifest *shard,
                              file_digest *digest);

status checkpoint_commit(const char *path, checkpoint_id id, const manifest *stored);

/* Makes a copy of a checkpoint the path's newest, by renaming its folder. It checks the manifests
 * and the files' sizes, and syncs them. */
status checkpoint_adopt(const char *path, const char *folder);

/* Removes a checkpoint, complete or not, unless a reader holds it. */
status checkpoint_remove(const char *path, checkpoint_id id);

/* Keeps the newest `keep` steps' checkpoints, and removes the rest and any that are incomplete. */
status checkpoint_prune(const char *path, uint32_t keep);
