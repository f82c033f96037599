#include "tbe/cuda/host/ahead.h"

#include "tbe/cuda/host/cache.h"
#include "tbe/cuda/host/routing.h"

static status bring_in_batches(device_engine *self)
{
    for (;;) {
        bool probed;
        TRY(self->library->probe_prefetched(self->gpu, self->base.parts.progress->now, &probed));
        if (!probed) return STATUS_OK;
        TRY(device_take_victims(self));
        TRY(device_find_misses(self));
        TRY(device_answer_misses(self, NULL));
        misses_release(&self->misses);
    }
}

static bool has_prefetched(const device_engine *self)
{
    return self->library->usage(self->gpu).has_prefetched;
}

bool ahead_is_at_work(const device_engine *self)
{
    return self->ahead_pays && has_prefetched(self);
}

status ahead_bring_in(device_engine *self)
{
    if (!ahead_is_at_work(self)) return STATUS_OK;
    TRY(device_balance(self));
    TRY(device_enter(self, LANE_AHEAD, NULL));
    return device_leave(self, bring_in_batches(self));
}

static status group_ids(device_engine *self)
{
    const router *routes = &self->base.routes;
    batch_rows keys;
    bool hints = routes->group->routed && router_may_prefetch(routes);
    TRY(self->library->prefetch(self->gpu, &self->input, hints ? &keys : NULL));
    return hints ? routing_hint(self, &keys) : STATUS_OK;
}

status ahead_prefetch(device_engine *self)
{
    bool is_next = !self->base.open && !has_prefetched(self);
    TRY(device_enter(self, LANE_AHEAD, self->input.arrays->stream));
    TRY(device_leave(self, group_ids(self)));
    /* Lookups have no step to wait for. */
    return is_next || !self->trains ? ahead_bring_in(self) : STATUS_OK;
}

void ahead_note_call(device_engine *self)
{
    bool may_resume = self->input.arrays->prefetched && !self->base.parts.group->routed;
    self->trains = self->input.purpose == FOR_TRAINING;
    /* A call that waits in any case finds its own hits for nothing. */
    self->ahead_pays = self->has_missed || may_resume;
    self->has_missed = false;
}
