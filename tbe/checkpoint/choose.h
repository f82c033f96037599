/* What opening and refreshing share: picking a checkpoint, and matching it to the config. */
#pragma once

#include "kvstore/checkpoint/contents.h"
#include "tbe/comm/collective.h"
#include "tbe/store/catalog.h"

/* `path` may be NULL. */
#define NO_CHECKPOINT(from) ((chosen_checkpoint){.path = (from), .pin = NO_PIN})

/* With a group, rank 0 picks for all, and `own` is this rank's result so far. A reader must find a
 * checkpoint. Release the choice even after a failure, once every rank is done with the files. */
status checkpoint_choose(collective *group, status own, const uint64_t *step, bool for_reader,
                         chosen_checkpoint *chosen);
void checkpoint_release(chosen_checkpoint *chosen);

/* Fails unless this rank sees a checkpoint, complete or not, that rank 0 has. */
status checkpoint_check_shared(const communicator *comm, const char *path, checkpoint_id id);

/* Gives each table of the config its number in the checkpoint, and refuses what may not change. A
 * trainer may add tables, and a reader may leave some out. Free *matched even after a failure. */
status checkpoint_match_tables(const table_catalog *catalog, const manifest *stored,
                               bool for_reader, uint32_t **matched);
