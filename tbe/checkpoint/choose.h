/* A store's files: taking its folders at open, restoring a checkpoint, and writing one. */
#ifndef TBE_CHECKPOINT_CHOOSE_H
#define TBE_CHECKPOINT_CHOOSE_H

#include "kvstore/base/folders.h"
#include "kvstore/checkpoint/checkpoint.h"
#include "kvstore/disk/tier.h"

#include <ebbkv.h>

/* Zero it to start. */
typedef struct store_files {
    bool has_path;
    file_path path;    /* absolute */
    writer_lock *lock; /* rank 0's */
    scratch_folder scratch;
    file_path database;
    shard_ancestor ancestor; /* for a trainer: the last checkpoint of its database */
    /* By table number: rows that the database marks as resident, but that did not fit at open. */
    resident_counts *left_behind;
} store_files;

void storage_close(store_files *files);

/* The checkpoint that an open or a refresh has picked. Its serial is 0 if there is none. */
typedef struct chosen_checkpoint {
    checkpoint_id id;
    manifest stored;
    int hold;
} chosen_checkpoint;

#define NO_CHECKPOINT ((chosen_checkpoint){.hold = NO_HOLD})

/* Rank 0 picks for all if it is `collective`; then `own` is this rank's result so far. Release the
 * choice even after a failure, but only once every rank is done with the files. */
status checkpoint_choose(ebb_store *store, status own, const uint64_t *step, bool collective,
                         chosen_checkpoint *chosen);
void checkpoint_release(chosen_checkpoint *chosen);

/* Gives each table of the config its number in the checkpoint, or the next free one, and refuses
 * what may not change. */
status checkpoint_match_tables(const ebb_store *store, const chosen_checkpoint *chosen,
                               uint32_t *numbers);

/* Sets the step and the clock from a shard, and the learning rates from the manifest. */
void checkpoint_restore_state(ebb_store *store, const manifest *stored,
                              const shard_manifest *shard);

/* Local. Creates a trainer's cold tier, and fills it and memory from the checkpoint, if any. */
status restore_trainer(ebb_store *store, const chosen_checkpoint *chosen);

/* Local. Fills a reader's cache with the rows that were in memory, as far as they fit. */
status restore_reader_cache(ebb_store *store, const chosen_checkpoint *chosen);

/* Collective, inside a call that has agreed already. `dir` may be NULL. */
status checkpoint_write(ebb_store *store, const char *dir, uint64_t *step);

#endif
