/* Bringing a checkpoint's rows and progress into a trainer or a reader. All of it is local. */
#pragma once

#include "kvstore/checkpoint/load.h"
#include "kvstore/memory/refresh.h"
#include "tbe/checkpoint/conversion.h"
#include "tbe/store/parts.h"

/* Checks that the checkpoint fits this trainer's ranks, and every byte of this rank's share. */
status restore_verify(const row_parts *parts, const chosen_checkpoint *chosen);

/* Creates a trainer's live database, and fills it and memory from the checkpoint, if there is one.
 * `path` is the store's own, or NULL. */
status restore_trainer(const row_parts *parts, const char *path, const chosen_checkpoint *chosen,
                       conversion *plan, live_database *database, training_progress *progress);

/* The same for opening, which converts nothing. `config` is the store's, and takes the rates that
 * it does not name. */
status restore_at_open(const row_parts *parts, const chosen_checkpoint *chosen, settings *config,
                       live_database *database, training_progress *progress);

/* The tables that a restore leaves as they are: those that `plan` has no source for. Zero it to
 * start, and free it even after a failure. */
typedef struct kept_tables {
    scratch_folder scratch;
    chosen_checkpoint rows; /* this rank's alone, in that folder; or none */
} kept_tables;

/* Call it before the shard is reset. It changes no row. */
status kept_tables_save(const row_parts *parts, const char *path, const conversion *plan,
                        kept_tables *kept);

/* Call it after restore_trainer, while parts->progress is still the old one. */
status kept_tables_load(const row_parts *parts, const conversion *plan, const kept_tables *kept,
                        live_database *database, training_progress *progress);
void kept_tables_free(kept_tables *kept);

/* A checkpoint that a reader is about to serve. Zero it to start. */
typedef struct next_checkpoint {
    checkpoint_reader reader;
    conversion tables;
    char *attached;       /* see attached_describe */
    cache_refresh *cache; /* NULL while the cache is empty */
} next_checkpoint;

/* Verifies and opens the shards that this rank serves. It needs no lock on the store. */
status next_checkpoint_open(const table_catalog *catalog, const collective *group,
                            const chosen_checkpoint *chosen, const checkpoint_reader *served,
                            size_t budget, next_checkpoint *next);

/* Switches the shard to `next`. Leaves the old reader in `next`, to be freed outside the lock. */
void next_checkpoint_serve(const row_parts *parts, size_t budget, next_checkpoint *next,
                           checkpoint_reader *served, char **attached, training_progress *progress);
void next_checkpoint_free(next_checkpoint *next);

/* Fills a reader's cache with the rows that were in memory, as far as they fit. */
status restore_reader_cache(const row_parts *parts, const chosen_checkpoint *chosen,
                            const checkpoint_reader *served);
