/* The files in a checkpoint's folder: reading their manifests, checking them, and writing them. */
#pragma once

#include "kvstore/checkpoint/checkpoint.h"
#include "kvstore/disk/view.h"

/* ---- Reading ---- */

/* Free the results even after a failure. */
status checkpoint_read_manifest(const char *path, checkpoint_id id, manifest *stored);
status checkpoint_read_shard(const char *path, checkpoint_id id, const manifest *stored,
                             uint32_t rank, shard_manifest *shard);

/* `name` is a file's path in its checkpoint's folder. */
typedef status file_visitor(void *context, const char *name, file_digest digest);

/* Visits all files of the checkpoint in `folder`, its manifests too. It reads only those. Free
 * `stored` even after a failure. */
status checkpoint_visit_files(const char *folder, file_visitor *visit, void *context,
                              manifest *stored);

/* Checks the size and checksum of each of a shard's files. A file that was checked for `known`,
 * which may be NULL, is not read again. That shard's files must still exist, or be open. */
status checkpoint_verify_shard(const char *path, checkpoint_id id, uint32_t rank,
                               shard_manifest *shard, const shard_manifest *known);

status checkpoint_verify_file(const char *file, file_digest expected);
status checkpoint_verify_attached(const char *path, checkpoint_id id, const manifest *stored);

/* Checks every byte of a checkpoint. */
status checkpoint_verify(const char *path, checkpoint_id id);

/* If `result` says that checkpoint `id` is damaged, adds to the message which older one is whole.
 */
status checkpoint_advise(const char *path, checkpoint_id id, status result);

/* Makes `folder` a database with a shard's rows, by hard links where it can. */
status checkpoint_clone_shard(const char *path, checkpoint_id id, uint32_t rank,
                              const shard_manifest *shard, const char *folder);

/* The size of a rank's files in all checkpoints, with each shared file counted once. The shards of
 * ranks that no longer exist are dealt out among those that do. */
status checkpoint_measure(const char *path, uint32_t rank, uint32_t ranks, uint64_t *bytes);

/* What the disk tier needs of a shard whose files are in `folder`. */
stored_shard checkpoint_stored_shard(const manifest *stored, uint32_t rank,
                                     const shard_manifest *shard, const char *folder);

/* ---- Writing ---- */

/* The shard that the same live database wrote or was cloned from. */
typedef struct shard_ancestor {
    checkpoint_id id;
    shard_manifest shard;
} shard_ancestor;

typedef struct shard_target {
    const char *path;
    checkpoint_id id;
    uint32_t rank;
    bool links;                     /* rather than copies, where it can */
    const shard_ancestor *ancestor; /* under the same path; or NULL */
    const checkpoint_id *pruned;    /* those that this checkpoint will have pruned */
    size_t pruned_count;
} shard_target;

/* Brings the files over, fills in shard->files, and syncs everything. It reads back each file that
 * the ancestor lacks, or that a checkpoint to be pruned does. So a whole checkpoint is never pruned
 * for a damaged one. It marks the files that are damaged, and then fails with STATUS_CORRUPT. */
status checkpoint_write_shard(const shard_target *target, const view_contents *contents,
                              shard_manifest *shard, file_digest *digest);

/* Makes a copy of a checkpoint the path's newest, by renaming its folder. It first checks every
 * byte, and syncs the files. */
status checkpoint_adopt(const char *path, const char *folder);
