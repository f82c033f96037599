/* Eviction. */
#include "kvstore/base/clock.h"
#include "tbe/api/call.h"

ebb_status ebb_step(ebb_store *store, const double *now, bool *round_started)
{
    bool started = false;
    API_TRY(api_enter(store, "step", ACCESS_WRITER));
    /* Rows loaded before the first step say nothing about how fast the store will grow. */
    if (!store->monitor.steps_seen && !store->engine->last_ticket) monitor_restart(&store->monitor);
    status result = progress_end_step(&store->progress, now ? *now : seconds_on(CLOCK_REALTIME));
    if (result == STATUS_OK) result = trainer_step(store->trainer, &started);
    if (round_started) *round_started = started;
    return api_leave(store, result);
}

static status evict(store_trainer *trainer, collective *group)
{
    collective_enter(group, CALL_EVICT);
    TRY(collective_agree(group, STATUS_OK, 0, 0));
    trainer->changed = true;
    TRY(collective_agree(group, evictor_finish(&trainer->eviction), 0, 0));
    return collective_agree(group, evictor_evict(&trainer->eviction), 0, 0);
}

ebb_status ebb_evict(ebb_store *store)
{
    API_TRY(api_enter(store, "evict", ACCESS_WRITER));
    return api_leave(store, evict(store->trainer, &store->group));
}
