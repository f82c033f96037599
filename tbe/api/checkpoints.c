/* Checkpoints. */
#include "tbe/api/checkpoints.h"

#include "kvstore/base/clock.h"
#include "tbe/checkpoint/save.h"
#include "tbe/config/words.h"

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

/* Adds the files' names to *signature, in any order. */
static status check_files(pair_list files, uint64_t *signature)
{
    TRY(pairs_check(files, "files"));
    for (size_t i = 0; i < files.count; i++) {
        const char *name = files.pairs[i].name;
        if (!*name || *name == '.' || strchr(name, '/') || strlen(name) > NAME_MAX ||
            !is_printable_text(name))
            return FAIL(STATUS_INVALID_ARGUMENT,
                        "\"%.255s\" cannot name an attached file. A name is printable text of up "
                        "to %d bytes, with no slash, and no dot at its start",
                        name, NAME_MAX);
        TRY(path_check_local(files.pairs[i].value));
        *signature += hash_of_string(0, name);
    }
    return STATUS_OK;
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
                            dir ? dir : store->path,
                            wanted.no_wait,
                            wanted.no_replace,
                            .files = {wanted.files, wanted.num_files},
                            .links_files = wanted.link_files};
    uint64_t signature =
        hash_of_string(4 * request.kind + 2 * wanted.no_replace + wanted.no_wait, dir ? dir : "");
    if (result == STATUS_OK) result = check_files(request.files, &signature);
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

ebb_status ebb_files(ebb_store *store, char **json)
{
    API_TRY(require(json, "json"));
    *json = NULL;
    API_TRY(api_enter(store, "files", ACCESS_SHARED));
    return api_leave(store, alloc_string(json, store->attached));
}

ebb_status ebb_compact(ebb_store *store)
{
    API_TRY(api_enter(store, "compact", ACCESS_WRITER));
    store->trainer->changed = true;
    store->progress.purged_at = wall_seconds();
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
