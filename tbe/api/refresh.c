/* Checkpoints: a reader's move from one to another. */
#include "tbe/api/call.h"
#include "tbe/checkpoint/choose.h"
#include "tbe/checkpoint/restore.h"
#include "tbe/config/inherit.h"

typedef struct refresh_job {
    ebb_store *store;
    /* Routed lookups take turns with every call anyway, so then the store's lock is held
     * throughout. Otherwise this is NULL, and lookups go on between the steps that take the lock.
     */
    collective *group;
    chosen_checkpoint chosen;
    next_checkpoint next;
} refresh_job;

static status make_room(refresh_job *job)
{
    ebb_store *store = job->store;
    if (!job->group) TRY(api_enter(store, "refresh", ACCESS_EXCLUSIVE));
    size_t spare = (size_t)headroom_for_loading(&store->room);
    cache_refresh_fit(job->next.cache, MAX(spare, store->reader->budget / REFRESH_DIVISOR));
    return job->group ? STATUS_OK : (status)api_leave(store, STATUS_OK);
}

static status check_as_new_reader(const ebb_store *store, const manifest *stored)
{
    ebb_config *whole = NULL;
    settings next = {0};
    status result = config_inherit(store->reader->own_config, stored->config, &whole, &next);
    if (result == STATUS_OK) result = settings_check_serves_alike(&store->catalog.config, &next);
    settings_free(&next);
    config_free(whole);
    return result;
}

static status prepare(refresh_job *job)
{
    ebb_store *store = job->store;
    next_checkpoint *next = &job->next;
    TRY(check_as_new_reader(store, &job->chosen.stored));
    TRY(next_checkpoint_open(&store->catalog, &store->group, &job->chosen, &store->reader->served,
                             store->reader->budget, next));
    TRY(cache_refresh_begin(store->parts.shard, next->reader.rows, next->tables.sources,
                            &next->cache));
    TRY(make_room(job));
    TRY(cache_refresh_load(next->cache));
    reader_end_loading(next->reader.rows);
    return STATUS_OK;
}

static status refresh(refresh_job *job, const ebb_refresh_options *options, uint64_t *step)
{
    ebb_store *store = job->store;
    store_reader *reader = store->reader;
    collective *group = job->group;
    ebb_refresh_options wanted = {0};
    if (group) TRY(api_enter(store, "refresh", ACCESS_EXCLUSIVE));
    status result = IMPORT(&wanted, options, "options");
    if (group) {
        collective_enter(group, CALL_REFRESH);
        result = collective_agree(group, result, wanted.step ? *wanted.step + 1 : 0, 0);
    }
    if (result == STATUS_OK)
        result = checkpoint_choose(group, STATUS_OK, wanted.step, true, &job->chosen);
    bool moving =
        result == STATUS_OK && checkpoint_identity(&job->chosen) != reader->served.identity;
    if (moving) result = prepare(job);
    if (moving && group) result = collective_agree(group, result, 0, 0);
    if (!group) TRY(api_enter(store, "refresh", ACCESS_EXCLUSIVE));
    if (moving && result == STATUS_OK)
        next_checkpoint_serve(&store->parts, reader->budget, &job->next, &reader->served,
                              &store->attached, &store->progress);
    if (step) *step = store->progress.now.step - 1;
    return (status)api_leave(store, result);
}

ebb_status ebb_refresh_with(ebb_store *store, const ebb_refresh_options *options, uint64_t *step)
{
    API_TRY(api_check(store, "refresh"));
    if (!store->reader)
        return (ebb_status)FAIL(STATUS_BAD_STATE, "refresh is only for a readonly store");
    refresh_job job = {.store = store,
                       .group = store->group.routed ? &store->group : NULL,
                       .chosen = NO_CHECKPOINT(store->path)};
    pthread_mutex_lock(&store->reader->refreshing);
    status result = refresh(&job, options, step);
    pthread_mutex_unlock(&store->reader->refreshing);
    next_checkpoint_free(&job.next);
    checkpoint_release(&job.chosen);
    return (ebb_status)result;
}

ebb_status ebb_refresh(ebb_store *store, uint64_t *step)
{
    return ebb_refresh_with(store, &(ebb_refresh_options){.size = sizeof(ebb_refresh_options)},
                            step);
}
