/* The folders of a path's checkpoints. contents.h reads and writes what is in them.
 *
 *     PATH/checkpoints/000007-step-1200/
 *         MANIFEST          or MANIFEST.tmp, while the folder is being written or removed
 *         PULLED            if `pull` added it: the count that it keeps
 *         files/...         the files that the user has attached
 *         rank-0/SHARD      that rank's manifest
 *         rank-0/...        its RocksDB database; table files are hard links where they can be
 *
 * The newest is the one with the highest serial, whatever its step. For reading, a checkpoint's own
 * folder is a path too, which has only that checkpoint. */
#pragma once

#include "kvstore/base/folders.h"
#include "kvstore/checkpoint/manifest.h"

#define COMMITTED "MANIFEST"
#define UNCOMMITTED "MANIFEST.tmp"
#define PULLED "PULLED"
#define PULLED_DRAFT "PULLED.tmp"
#define ATTACHED_FOLDER "files"
#define SHARD_FOLDER "rank-%u"

typedef struct checkpoint_id {
    uint64_t serial; /* from 1 */
    uint64_t step;
} checkpoint_id;

status checkpoint_folder(const char *path, checkpoint_id id, file_path *folder);
status checkpoint_shard_folder(const char *path, checkpoint_id id, uint32_t rank,
                               file_path *folder);

/* The absolute form of a path that a user gave. A folder that ebbkv.torch.save has written stands
 * for the path in it. */
status checkpoint_resolve_path(const char *given, file_path *path);

/* ---- Reading ---- */

/* The committed ones, damaged or not, oldest first. Free *ids. */
status checkpoint_list(const char *path, checkpoint_id **ids, size_t *count);

/* The same, with those that are incomplete. */
status checkpoint_list_all(const char *path, checkpoint_id **ids, size_t *count);

/* Picks the newest, or the newest at *step, and keeps it from being pruned until
 * checkpoint_unpin. If the path has none and `step` is NULL, the serial is 0. */
status checkpoint_find(const char *path, const uint64_t *step, checkpoint_id *id, int *pin);
void checkpoint_unpin(int *pin);

/* STATUS_NOT_FOUND if the checkpoint has been pruned. Unpin it even after a failure. */
status checkpoint_pin(const char *path, checkpoint_id id, int *pin);

enum { NO_PIN = -1 };

/* The checkpoint that an open or a refresh has picked. Its serial is 0 if there is none. */
typedef struct chosen_checkpoint {
    const char *path;
    checkpoint_id id;
    manifest stored;
    int pin;
} chosen_checkpoint;

/* ---- Writing: one rank begins, each writes its shard, and the first commits ---- */

/* Makes the caller the path's one writer, which all calls below need. */
status checkpoint_lock_path(const char *path, writer_lock **lock);

status checkpoint_begin(const char *path, uint64_t step, checkpoint_id *id);

status checkpoint_commit(const char *path, checkpoint_id id, const manifest *stored);

/* Makes a whole checkpoint's folder the path's newest, by renaming it. */
status checkpoint_move_in(const char *path, const char *folder, uint64_t step);

/* Removes a checkpoint's files, unless a reader has pinned it. Any other file in its folder stays.
 * prune.h says which complete checkpoints may go. */
status checkpoint_remove(const char *path, checkpoint_id id);

/* Removes what writers that failed or were killed have left. */
status checkpoint_remove_incomplete(const char *path);
