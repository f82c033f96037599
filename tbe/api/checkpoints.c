/* Checkpoints. */
#include "tbe/api/checkpoints.h"

#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/restore.h"
#include "tbe/checkpoint/save.h"

#include <stdlib.h>

status finish_checkpoint(ebb_store *store)
{
    status result = saver_wait(store->saver);
    store->trainer->changed |= result != STATUS_OK;
    return result;
}

static status save(ebb_store *store, const save_request *request, uint64_t *step)
{
    store_trainer *trainer = store->trainer;
    status own = STATUS_OK;
    if (!request->in_background) {
        own = evictor_finish(&trainer->eviction);
        monitor_mark_rates(&store->monitor);
    }
    TRY(saver_start(store->saver, request, own, step));
    if (request->kind == SAVE_TO_PATH) trainer->changed = false;
    return STATUS_OK;
}

status take_checkpoint(ebb_store *store, bool at_exit)
{
    return save(store,
                &(save_request){.kind = SAVE_TO_PATH, .path = store->path, .at_exit = at_exit},
                NULL);
}

status advance_checkpoint(ebb_store *store, status so_far)
{
    evictor *eviction = &store->trainer->eviction;
    failure step;
    failure_capture(&step, so_far);
    /* Ranks that decide alone learn nothing of each other at a check. What each saw of itself there
     * must not pass for agreed if `sync` changes. */
    if (!store->group.lockstep) eviction->least_readiness = 0;
    int64_t least =
        store->comm.ranks == 1 ? saver_readiness(store->saver) : eviction->least_readiness;
    status result = saver_step(store->saver, least);
    eviction->readiness = store->group.lockstep ? saver_readiness(store->saver) : 0;
    store->trainer->changed |= result != STATUS_OK;
    return result != STATUS_OK ? result : failure_raise(&step);
}

static status check_target(const ebb_store *store, const ebb_checkpoint_options *options)
{
    if (!options->dir && !store->path)
        return FAIL(STATUS_BAD_STATE, "the store has no `path`, so a checkpoint needs a dir");
    if (!options->dir || !options->link) return STATUS_OK;
    checkpoint_id *ids;
    size_t count;
    TRY(checkpoint_list(options->dir, &ids, &count));
    free(ids);
    if (!count && !writer_lock_covers(store->trainer->lock, options->dir)) return STATUS_OK;
    return FAIL(STATUS_INVALID_ARGUMENT, "%s is in use as a path, but `link` needs a new dir",
                options->dir);
}

ebb_status ebb_checkpoint_with(ebb_store *store, const ebb_checkpoint_options *options,
                               uint64_t *step)
{
    API_TRY(api_enter(store, "checkpoint", ACCESS_WRITER));
    collective_enter(&store->group, CALL_CHECKPOINT);
    ebb_checkpoint_options wanted = {0};
    status result = IMPORT(&wanted, options, "options");
    const char *dir = wanted.dir;
    save_request request = {!dir          ? SAVE_TO_PATH
                            : wanted.link ? SAVE_LINKED
                                          : SAVE_COPY,
                            dir ? dir : store->path, wanted.no_wait, wanted.no_replace, false};
    uint64_t signature =
        hash_of_string(4 * request.kind + 2 * wanted.no_replace + wanted.no_wait, dir ? dir : "");
    result = collective_agree(&store->group, result, signature, 0);
    if (result == STATUS_OK) result = finish_checkpoint(store);
    if (result == STATUS_OK)
        result = collective_agree(&store->group, check_target(store, &wanted), 0, 0);
    if (result == STATUS_OK) result = save(store, &request, step);
    return api_leave(store, result);
}

ebb_status ebb_wait_checkpoint(ebb_store *store, uint64_t *step)
{
    API_TRY(api_enter(store, "wait_checkpoint", ACCESS_WRITER));
    collective_enter(&store->group, CALL_WAIT_CHECKPOINT);
    uint64_t last;
    status result = collective_agree(&store->group, STATUS_OK, 0, 0);
    if (result == STATUS_OK) result = finish_checkpoint(store);
    if (result == STATUS_OK) result = saver_last_result(store->saver, &last);
    if (result == STATUS_OK && step) *step = last;
    return api_leave(store, result);
}

ebb_status ebb_checkpoint(ebb_store *store, const char *dir, uint64_t *step)
{
    ebb_checkpoint_options options = {.size = sizeof options, .dir = dir};
    return ebb_checkpoint_with(store, &options, step);
}

static status check_restorable(const ebb_store *store, const char *dir, file_path *folder)
{
    if (store->engine->open_count)
        return FAIL(STATUS_BAD_STATE,
                    "restore needs every batch closed, but %zu have had no backward or release",
                    store->engine->open_count);
    if (dir && !*dir) return FAIL(STATUS_INVALID_ARGUMENT, "dir is empty");
    if (!dir && !store->path)
        return FAIL(STATUS_BAD_STATE, "the store has no `path`, so restore needs a dir");
    return dir ? path_absolute(folder, dir) : STATUS_OK;
}

static status replace_rows(ebb_store *store, const chosen_checkpoint *chosen)
{
    store_trainer *trainer = store->trainer;
    trainer->emptied = true;
    shard_reset(store->parts.shard);
    database_remove(&trainer->database);
    trainer->database = (live_database){0};

    /* The step moves only once every rank has its rows, so that the ranks can try again. */
    training_progress progress = store->progress;
    const settings *config = &store->catalog.config;
    for (uint32_t t = 0; t < config->table_count; t++)
        progress.learning_rates[t] = config->tables[t].optimizer.lr;
    status own = restore_trainer(&store->parts, store->path, chosen, &trainer->database, &progress);
    TRY(collective_agree(&store->group, own, 0, 0));
    store->progress = progress;
    trainer->emptied = false;
    trainer_start(trainer);
    return STATUS_OK;
}

static status restore(ebb_store *store, const uint64_t *step, const char *dir,
                      chosen_checkpoint *chosen, file_path *folder)
{
    collective *group = &store->group;
    collective_enter(group, CALL_RESTORE);
    uint64_t signature = hash_combine(dir ? hash_of_string(1, dir) : 0, step ? *step + 1 : 0);
    TRY(collective_agree(group, check_restorable(store, dir, folder), signature, 0));
    TRY(finish_checkpoint(store));
    if (dir) chosen->path = folder->chars;
    TRY(checkpoint_choose(group, STATUS_OK, step, false, chosen));
    if (!chosen->id.serial)
        return FAIL(STATUS_NOT_FOUND, "%s has no checkpoint to restore", chosen->path);
    TRY(collective_agree(group, restore_verify(&store->parts, chosen), 0, 0));
    TRY(evictor_abandon(&store->trainer->eviction));
    TRY(replace_rows(store, chosen));
    /* Unless these rows are the path's newest, close must save them. */
    store->trainer->changed = dir || step;
    return STATUS_OK;
}

ebb_status ebb_restore(ebb_store *store, const uint64_t *step, const char *dir, uint64_t *restored)
{
    API_TRY(api_enter(store, "restore", store && store->trainer ? ACCESS_RECOVERY : ACCESS_WRITER));
    chosen_checkpoint chosen = NO_CHECKPOINT(store->path);
    file_path folder;
    status result = restore(store, step, dir, &chosen, &folder);
    if (result == STATUS_OK && restored) *restored = chosen.id.step;
    checkpoint_release(&chosen);
    return api_leave(store, result);
}

ebb_status ebb_compact(ebb_store *store)
{
    API_TRY(api_enter(store, "compact", ACCESS_WRITER));
    store->trainer->changed = true;
    saver_write_shard(store->saver);
    /* Rows are copied a file at a time, and their new addresses go into the locator. */
    size_t budget = (size_t)monitor_budget(&store->monitor);
    (void)headroom_take(&store->room, locator_least_share(budget) +
                                          write_buffer_share(&(disk_settings){.budget = budget}));
    return api_leave(store, shard_compact(store->parts.shard));
}

ebb_status ebb_checkpoints(ebb_store *store, uint64_t *steps, size_t capacity, size_t *count)
{
    API_TRY(api_check(store, "checkpoints"));
    API_TRY(require(count, "count"));
    if (capacity) API_TRY(require(steps, "steps"));
    *count = 0;
    if (!store->path) return EBB_OK;
    checkpoint_id *ids;
    API_TRY(checkpoint_list(store->path, &ids, count));
    for (size_t i = 0; i < MIN(capacity, *count); i++) steps[i] = ids[i].step;
    free(ids);
    return EBB_OK;
}
