#include "eviction/headroom.h"

#include "eviction/decide.h"
#include "kvstore/base/log.h"
#include "kvstore/base/text.h"

#include <inttypes.h>
#include <stdlib.h>

/* A second sweep makes up for the buffers that the first one filled. */
enum { EMERGENCY_SWEEPS = 3 };

status headroom_init(headroom *self, memory_monitor *monitor, uint32_t rank, uint32_t ranks)
{
    *self = (headroom){.monitor = monitor, .rank = rank, .ranks = ranks};
    TRY(ALLOC(self->tables, shard_table_count(monitor->shard)));
    TRY(ALLOC(self->keep_shares, shard_table_count(monitor->shard)));
    TRY(ALLOC(self->keep_rows, shard_table_count(monitor->shard)));
    return round_init(&self->sweep, monitor->shard, monitor->tables);
}

void headroom_free(headroom *self)
{
    round_free(&self->sweep);
    free(self->tables);
    free(self->keep_shares);
    free(self->keep_rows);
}

static status sweep_now(headroom *self, round_kind kind, int64_t bytes, const uint64_t *keep_rows)
{
    uint64_t evictable = monitor_evictable_bytes(self->monitor);
    round_goal goal = {.kind = kind,
                       .at = *self->monitor->now,
                       .leave_share = evictable ? (double)bytes / (double)evictable : 0,
                       .keep_rows = keep_rows};
    TRY(round_begin(&self->sweep, &goal, false));
    status result = round_advance(&self->sweep, 1, 1);
    round_end(&self->sweep);
    return result;
}

static int64_t half_of_below(const memory_monitor *monitor)
{
    return free_mem_levels(monitor->policy, reading_total(&monitor->reading)).threshold / 2;
}

static int64_t floor_of(const memory_monitor *monitor)
{
    return MIN(reading_total(&monitor->reading) / 50, half_of_below(monitor));
}

/* A spill wakes the writer and fills buffers before it frees a slab's end, so an emergency starts
 * this much early, though after FREE_MEM's rounds. Under a large total the floor covers that by
 * itself. */
static int64_t cost_of_spilling(const memory_monitor *monitor)
{
    if (!monitor_evictable_bytes(monitor)) return 0;
    disk_usage disk = shard_disk_usage(monitor->shard);
    int64_t writer = MIN((int64_t)(2 * MIB), floor_of(monitor));
    int64_t buffers = (int64_t)MIN(3 * MIB, 2 * disk.write_buffer_bytes);
    int64_t unfilled = MAX(buffers - (int64_t)disk.in_flight_bytes, 0);
    return MIN(writer + unfilled, half_of_below(monitor)) + monitor_first_spill_cost(monitor);
}

/* What would be left above the floor. */
static int64_t spare_after(memory_monitor *monitor, int64_t bytes)
{
    int64_t free_bytes = reading_free(monitor_read(monitor));
    return free_bytes - bytes - floor_of(monitor);
}

static status spill_for(headroom *self, int64_t bytes, int64_t *spare)
{
    memory_monitor *monitor = self->monitor;
    if (log_is_due(&self->emergencies))
        log_line(LOG_WARNING,
                 "rank %u, step %u: emergency %" PRIu64 ": a call needs %s with %s free, so this "
                 "rank spills alone. The store holds %s",
                 self->rank, monitor->now->step, self->emergencies, size_label(bytes).chars,
                 size_label(reading_free(&monitor->reading)).chars,
                 size_label((int64_t)monitor_store_bytes(monitor)).chars);
    for (int sweeps = 0; sweeps < EMERGENCY_SWEEPS && *spare < cost_of_spilling(monitor);
         sweeps++) {
        /* Well clear of the floor, or the next call would be an emergency too. */
        int64_t wanted = 4 * floor_of(monitor) + monitor_first_spill_cost(monitor) - *spare;
        TRY(sweep_now(self, ROUND_EMERGENCY, wanted, NULL));
        TRY(monitor_shed_buffers(monitor));
        *spare = spare_after(monitor, bytes);
        if (!self->sweep.tally.spilled) break;
    }
    if (*spare >= 0) return STATUS_OK;
    return FAIL(
        STATUS_NO_MEMORY,
        "out of memory: the call needs %s, %s of %s is free, and %s must stay free. No more "
        "rows can leave: the store holds %s, in buffers, open batches and `keep` tables",
        size_label(bytes).chars, size_label(reading_free(&monitor->reading)).chars,
        size_label(reading_total(&monitor->reading)).chars, size_label(floor_of(monitor)).chars,
        size_label((int64_t)monitor_store_bytes(monitor)).chars);
}

status headroom_take(headroom *self, size_t bytes)
{
    if ((int64_t)bytes <= self->allowance) {
        self->allowance -= (int64_t)bytes;
        return STATUS_OK;
    }
    self->allowance = 0;
    int64_t spare = spare_after(self->monitor, (int64_t)bytes);
    if (spare < cost_of_spilling(self->monitor)) TRY(spill_for(self, (int64_t)bytes, &spare));
    self->allowance = MIN(spare / 2, (int64_t)MIB);
    return STATUS_OK;
}

void headroom_fit_limit(headroom *self)
{
    self->allowance = 0;
    if (headroom_take(self, 1) != STATUS_OK)
        log_line(LOG_WARNING, "rank %u is over its memory limit: %s", self->rank, status_message());
}

status headroom_fit_cache(headroom *self)
{
    memory_monitor *monitor = self->monitor;
    const row_shard *shard = monitor->shard;
    rank_record own;
    monitor_fill_record(monitor, NULL, self->ranks, &own, self->tables);
    check_records records = {&own, 1, self->tables, shard_table_count(shard)};
    eviction_policy policy = *monitor->policy;
    policy.iteration_every = 0;
    check_context context = {&policy, monitor->tables, policy.check_interval, 1, false};
    rank_duty duty;
    if (!decide(&context, &records, &duty, self->keep_shares).triggers) return STATUS_OK;

    for (uint32_t t = 0; t < shard_table_count(shard); t++)
        self->keep_rows[t] =
            (uint64_t)((double)shard_table_usage(shard, t).rows * self->keep_shares[t]);
    return sweep_now(self, ROUND_DISCARD, MAX(duty.for_free_mem, duty.for_mem_util),
                     self->keep_rows);
}

int64_t headroom_for_loading(headroom *self)
{
    memory_monitor *monitor = self->monitor;
    const memory_reading *reading = monitor_read(monitor);
    int64_t total = reading_total(reading);
    int64_t reserve =
        monitor->policy->free_mem.on ? free_mem_levels(monitor->policy, total).target : total / 10;
    int64_t room =
        MIN(reading->limit_free - reserve, (reading->shared_free - reserve) / monitor->host_ranks);
    if (monitor->policy->mem_util.on) {
        /* Less what the cache and the slabs' slack will take. */
        int64_t above = monitor_budget(monitor);
        room = MIN(room, above - above / 16 - (int64_t)monitor_store_bytes(monitor));
    }
    return MAX(room, 0);
}
