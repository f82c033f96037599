/* Writing a checkpoint, on all ranks or on none. Each rank takes it through these phases:
 *
 *     CAPTURING    the rows that were dirty at the start go to the disk tier, a slice in each step
 *     WRITING      a thread links the files, and writes this rank's shard
 *                  ... the ranks agree ...
 *     COMMITTING   rank 0's thread writes the manifest, and prunes
 *                  ... the ranks agree ...
 *
 * A caller that waits does the same work itself. */
#pragma once

#include "kvstore/checkpoint/database.h"
#include "kvstore/checkpoint/prune.h"
#include "tbe/checkpoint/conversion.h"
#include "tbe/store/parts.h"

/* A trainer's. It has one checkpoint under way at most. */
typedef struct checkpoint_saver checkpoint_saver;

/* `own_lock` is on the store's path, or NULL. */
status saver_create(const row_parts *parts, live_database *database, const writer_lock *own_lock,
                    const path_rule *rule, checkpoint_saver **created);

/* The checkpoint under the store's path that its rows have come from, or one whose serial is 0.
 * Another of that step keeps its attached files, unless it names its own. */
void saver_set_origin(checkpoint_saver *self, checkpoint_id id);

/* Local. Completes a checkpoint that needs no other rank, and gives up any other. Call it before
 * the shard is destroyed. It may be NULL. */
void saver_destroy(checkpoint_saver *self);

typedef enum save_kind {
    SAVE_TO_PATH, /* the store's own */
    SAVE_COPY,    /* elsewhere, sharing no file */
    SAVE_LINKED   /* elsewhere, by hard links */
} save_kind;

typedef struct save_request {
    save_kind kind;
    const char *path;
    bool in_background;
    /* These two are for SAVE_TO_PATH. */
    bool no_replace; /* earlier checkpoints of this step stay */
    bool at_exit;    /* see exit_commit.h */

    pair_list files; /* to attach */
    bool links_files;
} save_request;

/* ---- Collective, inside a call that has agreed already ---- */

/* Starts a checkpoint and, unless it is to go on in the background, completes it. None may be under
 * way. `own` is this rank's result so far. `step` may be NULL. */
status saver_start(checkpoint_saver *self, const save_request *request, status own, uint64_t *step);

/* Completes the checkpoint that is under way, if any. */
status saver_wait(checkpoint_saver *self);

/* ---- In each step ---- */

/* How many times this rank has become ready to agree. */
int64_t saver_readiness(const checkpoint_saver *self);

/* Does a slice of the work. `least_readiness` is a value that all ranks are known to have reached,
 * and must be the same on all. If that allows it, the ranks agree here. */
status saver_step(checkpoint_saver *self, int64_t least_readiness);

/* ---- Local ---- */

/* Writes this rank's rows under saved->path, as the checkpoint of a job of one rank, and fills in
 * the rest. No other checkpoint may be under way. */
status save_own_rows(const row_parts *parts, chosen_checkpoint *saved);

/* Writes this rank's shard now, so that the disk tier has no open view. */
void saver_write_shard(checkpoint_saver *self);

bool saver_is_active(const checkpoint_saver *self);

/* The result of the last checkpoint that has ended, and its step. UINT64_MAX if there was none. */
status saver_last_result(const checkpoint_saver *self, uint64_t *step);
