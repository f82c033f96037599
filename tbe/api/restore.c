/* Checkpoints: an open trainer takes the rows of one. */
#include "tbe/checkpoint/restore.h"
#include "kvstore/base/log.h"
#include "kvstore/checkpoint/attached.h"
#include "tbe/api/checkpoints.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/save.h"

#include <stdlib.h>

typedef struct restore_job {
    ebb_store *store;
    ebb_restore_options options;
    file_path folder;
    chosen_checkpoint chosen;
    conversion plan;
    kept_tables kept;
    bool keeps_tables;

    /* The store's, but only once every rank has its rows, so that the ranks can try again. */
    training_progress progress;
    char *attached;
} restore_job;

/* Gives a hash of what the ranks must agree on. */
static status check_call(restore_job *job, const ebb_restore_options *options, uint64_t *signature)
{
    const ebb_store *store = job->store;
    TRY(IMPORT(&job->options, options, "options"));
    const char *dir = options->dir;
    TRY(pairs_check((pair_list){options->rename, options->num_rename}, "rename"));
    *signature = hash_combine(hash_of_string(options->no_strict, dir ? dir : ""),
                              options->step ? *options->step + 1 : 0);
    for (size_t i = 0; i < options->num_rename; i++)
        *signature +=
            hash_of_string(hash_of_string(0, options->rename[i].name), options->rename[i].value);
    if (store->engine->open_count)
        return FAIL(STATUS_BAD_STATE,
                    "restore needs every batch closed, but %zu have had no backward or release",
                    store->engine->open_count);
    if (dir && !*dir) return FAIL(STATUS_INVALID_ARGUMENT, "dir is empty");
    if (!dir && !store->path)
        return FAIL(STATUS_BAD_STATE, "the store has no `path`, so restore needs a dir");
    if (!dir) return STATUS_OK;
    job->chosen.path = job->folder.chars;
    return checkpoint_resolve_path(dir, &job->folder);
}

static status match_tables(restore_job *job)
{
    const manifest *stored = &job->chosen.stored;
    TRY(conversion_plan(&job->plan, stored, &job->store->catalog,
                        (pair_list){job->options.rename, job->options.num_rename}));
    uint32_t skipped = 0;
    for (uint32_t number = 0; number < stored->table_count; number++) {
        if (job->plan.targets[number] != NO_TABLE) continue;
        skipped++;
        log_line(LOG_INFO, "restore skips table \"%s\", which the store lacks",
                 stored->tables[number].name);
    }
    if (skipped < stored->table_count) return STATUS_OK;
    return FAIL(STATUS_INCOMPATIBLE,
                "the checkpoint in %s has none of the store's tables, such as \"%s\". It has "
                "\"%.255s\": `rename` gives a table another name",
                job->chosen.path, job->plan.config->tables[0].name, stored->tables[0].name);
}

static status prepare(restore_job *job)
{
    ebb_store *store = job->store;
    const settings *config = &store->catalog.config;
    TRY(match_tables(job));
    TRY(conversion_check_pooling(&job->plan));
    TRY(restore_verify(&store->parts, &job->chosen));
    TRY(attached_describe(&job->chosen, &job->attached));
    TRY(ALLOC(job->progress.learning_rates, config->table_count));
    TRY(ALLOC(job->progress.step_offsets, config->table_count));
    for (uint32_t t = 0; t < config->table_count; t++)
        job->progress.learning_rates[t] = config->tables[t].optimizer.lr;
    for (uint32_t t = 0; t < config->table_count; t++)
        job->keeps_tables |= job->options.no_strict && job->plan.sources[t] == NO_TABLE;
    if (!job->keeps_tables) return STATUS_OK;
    if (store->trainer->emptied)
        return FAIL(STATUS_BAD_STATE,
                    "a restore has failed, so no table can stay as it was: restore with `strict`, "
                    "which starts the tables that the checkpoint lacks empty");
    return kept_tables_save(&store->parts, store->path, &job->plan, &job->kept);
}

static status replace_rows(restore_job *job)
{
    ebb_store *store = job->store;
    store_trainer *trainer = store->trainer;
    trainer->emptied = true;
    shard_reset(store->parts.shard);
    database_remove(&trainer->database);
    trainer->database = (live_database){0};
    status own = restore_trainer(&store->parts, store->path, &job->chosen, &job->plan,
                                 &trainer->database, &job->progress);
    if (own == STATUS_OK && job->keeps_tables)
        own = kept_tables_load(&store->parts, &job->plan, &job->kept, &trainer->database,
                               &job->progress);
    TRY(collective_agree(&store->group, own, 0, 0));

    training_progress old = store->progress;
    job->progress.guard = old.guard;
    store->progress = job->progress;
    job->progress = old;
    conversion_adopt_rates(&job->plan, &store->catalog.config);
    free(store->attached);
    store->attached = job->attached;
    job->attached = NULL;
    bool is_own = writer_lock_covers(trainer->lock, job->chosen.path);
    saver_set_origin(store->saver, is_own ? job->chosen.id : (checkpoint_id){0});
    trainer->emptied = false;
    trainer_start(trainer);
    return STATUS_OK;
}

static status restore(restore_job *job, const ebb_restore_options *options)
{
    ebb_store *store = job->store;
    collective *group = &store->group;
    uint64_t signature = 0;
    collective_enter(group, CALL_RESTORE);
    status own = check_call(job, options, &signature);
    TRY(collective_agree(group, own, signature, 0));
    TRY(finish_checkpoint(store));
    const ebb_restore_options *wanted = &job->options;
    TRY(checkpoint_choose(group, STATUS_OK, wanted->step, false, &job->chosen));
    if (!job->chosen.id.serial)
        return FAIL(STATUS_NOT_FOUND, "%s has no checkpoint to restore", job->chosen.path);
    TRY(collective_agree(group, prepare(job), 0, 0));
    TRY(evictor_abandon(&store->trainer->eviction));
    TRY(replace_rows(job));
    /* Unless these rows are the path's newest, close must save them. */
    store->trainer->changed = wanted->dir || wanted->step || wanted->num_rename ||
                              !job->plan.is_verbatim || job->kept.rows.id.serial;
    return STATUS_OK;
}

ebb_status ebb_restore_with(ebb_store *store, const ebb_restore_options *options,
                            uint64_t *restored)
{
    API_TRY(api_enter(store, "restore", store && store->trainer ? ACCESS_RECOVERY : ACCESS_WRITER));
    restore_job job = {store, .chosen = NO_CHECKPOINT(store->path)};
    failure outcome;
    failure_capture(&outcome, restore(&job, options));
    if (outcome.code == STATUS_OK && restored) *restored = job.chosen.id.step;
    kept_tables_free(&job.kept);
    conversion_free(&job.plan);
    checkpoint_release(&job.chosen);
    free(job.progress.learning_rates);
    free(job.progress.step_offsets);
    free(job.attached);
    return api_leave(store, failure_raise(&outcome));
}

ebb_status ebb_restore(ebb_store *store, const uint64_t *step, const char *dir, uint64_t *restored)
{
    ebb_restore_options options = {.size = sizeof options, .step = step, .dir = dir};
    return ebb_restore_with(store, &options, restored);
}
