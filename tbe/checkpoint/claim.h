/* What a trainer settles about its path when it opens: that all ranks see it, and what may be
 * pruned from it. */
#pragma once

#include "kvstore/checkpoint/prune.h"
#include "tbe/comm/collective.h"

/* Collective, with rank 0 holding the path's lock. chosen->path may be NULL. `named_keep` is the
 * config's keep_checkpoints, or 0. */
status path_claim(collective *group, const chosen_checkpoint *chosen, uint32_t named_keep,
                  path_rule *rule);
