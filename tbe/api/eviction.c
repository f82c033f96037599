/* Eviction. */
#include "kvstore/base/log.h"
#include "tbe/api/checkpoints.h"
#include "tbe/batch/restamp.h"
#include "tbe/config/review.h"

#include <inttypes.h>
#include <stdlib.h>

static void believe_pending_time(ebb_store *store)
{
    clock_guard *clock = &store->trainer->clock;
    bool on_gpu = store->catalog.config.cuda_device >= 0;
    if (restamp_rows(&store->parts, clock, on_gpu) != STATUS_OK)
        log_line(LOG_WARNING, "rank %u: some rows of step %u keep the time before its jump: %s",
                 store->comm.rank, clock->pending.step, status_message());
    clock_release(clock, true);
}

/* A check has told all ranks, at this same step, that one has a failure to share. */
static status share_round_failure(evictor *eviction, collective *group)
{
    status own = failure_raise(&eviction->failed);
    eviction->failed.code = STATUS_OK;
    eviction->failure_is_due = false;
    collective_enter(group, CALL_STEP);
    return collective_agree(group, own, 0, 0);
}

static status end_step(ebb_store *store, bool *round_started)
{
    evictor *eviction = &store->trainer->eviction;
    TRY(trainer_step(store->trainer, round_started));
    headroom_step(&store->room);
    return eviction->failure_is_due ? share_round_failure(eviction, &store->group) : STATUS_OK;
}

ebb_status ebb_step(ebb_store *store, const double *now, bool *round_started)
{
    bool started = false;
    API_TRY(api_enter(store, "step", ACCESS_WRITER));
    clock_guard *clock = &store->trainer->clock;
    double seconds = clock_time_of_step(clock, now);
    status result = clock_check(clock, seconds);
    if (result == STATUS_OK) {
        if (clock_confirms(clock, seconds)) believe_pending_time(store);
        clock_end_step(clock, seconds);
        result = advance_checkpoint(store, end_step(store, &started));
    }
    if (result == STATUS_OK && store->engine->calls->end_step)
        result = store->engine->calls->end_step(store->engine);
    if (round_started) *round_started = started;
    return api_leave(store, result);
}

static status evict(ebb_store *store)
{
    store_trainer *trainer = store->trainer;
    collective *group = &store->group;
    collective_enter(group, CALL_EVICT);
    TRY(collective_agree(group, STATUS_OK, 0, 0));
    trainer->changed = true;
    if (store->progress.guard) believe_pending_time(store);
    TRY(collective_agree(group, evictor_finish(&trainer->eviction), 0, 0));
    TRY(collective_agree(group, evictor_evict(&trainer->eviction), 0, 0));
    disk_watch_step(&trainer->disk);
    return STATUS_OK;
}

ebb_status ebb_evict(ebb_store *store)
{
    API_TRY(api_enter(store, "evict", ACCESS_WRITER));
    return api_leave(store, evict(store));
}

/* ---- set_policy: the ranks agree, do all that can fail, agree again, and only then apply ---- */

static status read_policy(const table_catalog *catalog, const ebb_config *policy, overlay *laid,
                          uint64_t *digest)
{
    if (!policy) return FAIL(STATUS_BAD_CONFIG, "the policy is NULL, or could not be read");
    char *shared;
    TRY(overlay_create(catalog->given, &catalog->config, policy, laid));
    TRY(settings_describe(&laid->resolved, DESCRIBE_SHARED, &shared));
    *digest = hash_of_string(0, shared);
    free(shared);
    return STATUS_OK;
}

static status agree_on_policy(ebb_store *store, const ebb_config *policy, overlay *laid)
{
    collective *group = &store->group;
    uint64_t digest = 0;
    status own = read_policy(&store->catalog, policy, laid, &digest);
    if (own == STATUS_OK && store->trainer)
        own = clock_check_unit(&laid->resolved, "the steps' `now`", store->progress.clock_origin);
    TRY(collective_agree(group, own, digest, store->progress.now.step - 1));
    if (!store->trainer || laid->resolved.eviction.local) return STATUS_OK;
    for (uint32_t r = 1; r < group->comm->ranks; r++)
        if (collective_value(group, r) != collective_value(group, 0))
            return FAIL(STATUS_RANK_MISMATCH,
                        "`sync: all_reduce` needs the ranks at one step, but rank 0 has ended "
                        "%" PRIu64 " steps and rank %u %" PRIu64,
                        collective_value(group, 0), r, collective_value(group, r));
    return STATUS_OK;
}

/* Ends the old policy's work. The store can go on under either policy afterwards. */
static status wind_up(ebb_store *store)
{
    if (!store->trainer) return STATUS_OK;
    store->trainer->changed |= store->trainer->eviction.active || store->trainer->eviction.pending;
    return evictor_finish(&store->trainer->eviction);
}

static status apply_policy(ebb_store *store, overlay *laid)
{
    table_catalog *catalog = &store->catalog;
    const settings *config = &catalog->config;
    catalog_take_policy(catalog, laid, store->reader != NULL);
    monitor_set_policy(&store->monitor, config->memory_limit, store->comm.ranks);
    review_store(config, &store->monitor.reading, &store->comm, store->trainer != NULL);
    if (store->reader) {
        (void)headroom_fit_cache(&store->room);
        return STATUS_OK;
    }
    for (uint32_t t = 0; t < config->table_count; t++)
        shard_set_usage_rules(store->parts.shard, t, catalog->policies[t].decay,
                              catalog->policies[t].admit_after);
    shard_resize_disk(store->parts.shard, (size_t)monitor_budget(&store->monitor),
                      (uint64_t)config->disk_limit.value);
    store->group.lockstep = !config->eviction.local;
    evictor_reschedule(&store->trainer->eviction);
    /* It only fails with the GPU's context, and then so does every call. */
    if (store->engine->calls->set_decay) TRY(store->engine->calls->set_decay(store->engine));
    headroom_fit_limit(&store->room);
    return STATUS_OK;
}

static status set_policy(ebb_store *store, const ebb_config *policy, overlay *laid)
{
    collective_enter(&store->group, CALL_SET_POLICY);
    TRY(agree_on_policy(store, policy, laid));
    TRY(collective_agree(&store->group, wind_up(store), 0, 0));
    return apply_policy(store, laid);
}

ebb_status ebb_set_policy(ebb_store *store, const ebb_config *policy)
{
    API_TRY(api_check(store, "set_policy"));
    /* A refresh reads the settings without the store's lock. */
    if (store->reader) pthread_mutex_lock(&store->reader->refreshing);
    overlay laid = {0};
    status result = api_enter(store, "set_policy", ACCESS_EXCLUSIVE);
    if (result == STATUS_OK) result = (status)api_leave(store, set_policy(store, policy, &laid));
    if (store->reader) pthread_mutex_unlock(&store->reader->refreshing);
    overlay_free(&laid);
    return (ebb_status)result;
}
