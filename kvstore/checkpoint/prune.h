/* Which of a path's checkpoints may go. Each checkpoint records the rule that it was made under,
 * and a writer prunes only those whose record shows that they are its own. */
#pragma once

#include "kvstore/checkpoint/checkpoint.h"

enum { DEFAULT_KEEP = 2 };

/* What a writer of the path prunes by. */
typedef struct path_rule {
    /* `pull` prunes what it added. A trainer prunes the checkpoints of its lineage, but no copy. */
    bool is_pull;
    lineage lineage;
    uint32_t keep; /* the checkpoints of this many steps stay: those that were written last */
    bool is_named; /* `keep` is from a config, so it holds for older formats' checkpoints too */
} path_rule;

/* If rule->keep is 0, sets it to what the path records, or else to DEFAULT_KEEP. If a trainer's
 * lineage is unknown, sets it to that of the last trainer here, or else to a new one. */
status path_rule_complete(const char *path, path_rule *rule);

/* What a checkpoint records. One whose record is damaged counts as PRUNE_NEVER. */
typedef struct prune_record {
    prune_rule pruning;
    uint32_t keep;
    lineage lineage;
    bool is_pulled, is_converted;
    uint64_t steps_used;
} prune_record;

status checkpoint_read_record(const char *path, checkpoint_id id, prune_record *record);

/* Raises written->steps_used above every step that the path has, or has had. */
status path_note_steps(const char *path, manifest *written);

/* Records that the checkpoint in `folder` was pulled, under `keep`. */
status checkpoint_mark_pulled(const char *folder, uint32_t keep);

/* A checkpoint that is being written. */
typedef struct pending_checkpoint {
    checkpoint_id id;
    prune_rule pruning;
} pending_checkpoint;

/* Those that checkpoint_prune will remove once `pending`, which may be NULL, is committed. Free
 * *ids. */
status checkpoint_list_surplus(const char *path, const path_rule *rule,
                               const pending_checkpoint *pending, checkpoint_id **ids,
                               size_t *count);

/* Removes what the rule lets go, and any checkpoint that is incomplete. Only for the path's writer.
 */
status checkpoint_prune(const char *path, const path_rule *rule);
