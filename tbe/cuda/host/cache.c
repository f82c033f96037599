#include "tbe/cuda/host/cache.h"

#include "kvstore/cuda/transfer.h"
#include "tbe/cuda/host/pins.h"

status device_enter(device_engine *self, call_lane lane, void *stream)
{
    ASSERT(!self->in_call);
    TRY(self->library->enter(self->gpu, lane, stream));
    self->in_call = true;
    return STATUS_OK;
}

status device_leave(device_engine *self, status result)
{
    misses_release(&self->misses);
    self->in_call = false;
    status left = self->library->leave(self->gpu);
    return result == STATUS_OK ? left : result;
}

void device_check_in(const device_engine *self, const returned_rows *rows)
{
    if (rows->count) shard_check_in(self->base.parts.shard, self->base.parts.pool, rows);
}

status device_take_victims(device_engine *self)
{
    returned_rows victims;
    TRY(self->library->take_victims(self->gpu, &victims));
    device_check_in(self, &victims);
    return STATUS_OK;
}

status device_find_misses(device_engine *self)
{
    miss_list *list = &self->missed;
    TRY(self->library->list_misses(self->gpu, list));
    for (const record_header *row = list->hits.rows; row < list->hits.rows + list->hits.count;
         row++)
        shard_observe_hit(self->base.parts.shard, row->table, row->hash, &row->usage,
                          list->hits.step);
    if (!list->requests.hashes) return STATUS_OK;
    self->has_missed = true;
    return misses_locate(&self->misses, &list->requests);
}

status device_answer_misses(device_engine *self, gpu_batch **opened)
{
    reply_totals totals = {0};
    if (self->missed.requests.hashes)
        totals = misses_check_out(&self->misses, self->missed.answers);
    return self->library->commit(self->gpu, totals, opened);
}

/* The most host memory that a flush may take. This is less than calls must leave free. */
static size_t transfer_bytes(const device_engine *self)
{
    return (size_t)monitor_budget(self->base.parts.room->monitor) / 64;
}

static status bring_back(device_engine *self, const upper_request *request)
{
    returned_rows rows = {0};
    if (request->action == UPPER_FORGET)
        return self->library->write_back(self->gpu, request, false, 0, &rows);
    bool may_remove = request->action != UPPER_READ &&
                      (request->action != UPPER_FLUSH || request->ranges != NULL);
    if (may_remove) TRY(pins_take(self));
    TRY(device_take_victims(self));
    do {
        TRY(self->library->write_back(self->gpu, request, self->misses.reserving,
                                      transfer_bytes(self), &rows));
        device_check_in(self, &rows);
    } while (rows.count);
    return STATUS_OK;
}

status device_write_back(void *context, const upper_request *request)
{
    device_engine *self = context;
    /* A call may be making room for its misses. */
    if (self->in_call) return bring_back(self, request);
    TRY(device_enter(self, LANE_OWN, NULL));
    return device_leave(self, bring_back(self, request));
}

status device_balance(device_engine *self)
{
    if (!self->library->plan_division(self->gpu)) return STATUS_OK;
    TRY(device_write_back(self, &(upper_request){.action = UPPER_FLUSH}));
    return device_write_back(self, &(upper_request){.action = UPPER_FORGET});
}
