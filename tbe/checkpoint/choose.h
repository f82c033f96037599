/* What opening and refreshing share: picking a checkpoint, and this rank's shards of it. */
#pragma once

#include "kvstore/checkpoint/contents.h"
#include "tbe/comm/collective.h"

/* `path` may be NULL. */
#define NO_CHECKPOINT(from) ((chosen_checkpoint){.path = (from), .pin = NO_PIN})

/* With a group, rank 0 picks for all, and `own` is this rank's result so far. A reader must find a
 * checkpoint. Release the choice even after a failure, once every rank is done with the files. */
status checkpoint_choose(collective *group, status own, const uint64_t *step, bool for_reader,
                         chosen_checkpoint *chosen);
void checkpoint_release(chosen_checkpoint *chosen);

/* The checkpoint from which changes are listed. It refuses a step that may have named another. */
status checkpoint_choose_since(uint64_t step, chosen_checkpoint *chosen);

/* Fails unless this rank sees a checkpoint, complete or not, that rank 0 has. */
status checkpoint_check_shared(const communicator *comm, const char *path, checkpoint_id id);

/* The shards that a reader on this rank serves. */
typedef struct rank_span {
    uint32_t first, last;
} rank_span;

rank_span checkpoint_served_ranks(const collective *group, const manifest *stored);
