/* A checkpoint that is committed only if the process exits with status 0. Some languages tell that
 * status to no exit handler of their own, and have no communicator left by the time that C's run.
 */
#pragma once

#include "kvstore/checkpoint/prune.h"

/* Call it in place of checkpoint_commit and checkpoint_prune, and keep the path's lock. On success
 * it has taken the manifest. */
status checkpoint_commit_at_exit(const char *path, checkpoint_id id, manifest *stored,
                                 const path_rule *rule);
