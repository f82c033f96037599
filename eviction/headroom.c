#include "eviction/headroom.h"

#include "eviction/decide.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"
#include "kvstore/base/text.h"

#include <inttypes.h>
#include <stdlib.h>

/* A second sweep makes up for the buffers that the first one filled. */
enum { EMERGENCY_SWEEPS = 3 };

/* A step looks at memory soon enough to see others take this share of it in each step. */
enum { TAKEN_PER_STEP = 50, MOST_STEPS_UNREAD = 16 };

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

static status sweep_now(headroom *self, round_goal goal)
{
    goal.at = *self->monitor->now;
    TRY(round_begin(&self->sweep, &goal, false));
    status result = round_advance(&self->sweep, 1, 1);
    round_end(&self->sweep);
    return result;
}

/* ---- Emergencies ---- */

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
    return MIN(writer + unfilled, half_of_below(monitor)) + monitor_spill_reserve(monitor);
}

/* What would be left above the floor after a call. */
typedef struct outlook {
    int64_t spare;   /* at once */
    int64_t at_peak; /* at the trainer's peak, unless no spill could make room for that */
    int64_t peak;
    uint32_t sharers; /* the ranks that are as short as this one, and can each do a part */
} outlook;

/* A load may fill memory before the trainer has shown what it needs. */
static bool is_first_step_after_load(const memory_monitor *monitor)
{
    return monitor->peak.watching && !monitor->peak.has_watched && monitor->loaded &&
           monitor->policy->free_mem.on;
}

static outlook look_ahead(memory_monitor *monitor, int64_t bytes)
{
    const memory_reading *reading = monitor_read(monitor);
    int64_t own = monitor_peak_ahead(monitor), pooled = own + monitor->peak_of_others;
    if (is_first_step_after_load(monitor)) {
        own = reading_share(reading) / 4;
        pooled = own * reading->pool_ranks;
    }
    int64_t limit_left = reading->limit_free - own, pool_left = reading->shared_free - pooled;
    int64_t needed = bytes + floor_of(monitor);
    outlook ahead = {reading_free(reading) - needed, MIN(limit_left, pool_left) - needed, own,
                     pool_left < limit_left ? reading->pool_ranks : 1};
    if (ahead.at_peak < 0 && (int64_t)monitor_evictable_bytes(monitor) < bytes + floor_of(monitor))
        ahead.at_peak = ahead.spare;
    return ahead;
}

/* Well clear of the floor, and enough to last until the next check, or emergencies would follow
 * one another. */
static int64_t margin_of(const memory_monitor *monitor)
{
    uint64_t next = monitor->next_check + monitor->policy->check_lag + 1;
    uint64_t steps = next - MIN(monitor->now->step, next);
    double growth = (double)monitor_growth_per_step(monitor).added * (double)steps;
    return (int64_t)fmin(growth, 8.0 * (double)floor_of(monitor));
}

static void warn_of_emergency(const headroom *self, int64_t bytes, const outlook *ahead)
{
    const memory_monitor *monitor = self->monitor;
    log_line(LOG_WARNING,
             "rank %u, step %u: emergency %" PRIu64
             ": a call needs %s with %s free, of which %s is "
             "kept for the trainer's %s, so this rank spills alone. The store holds %s",
             self->rank, monitor->now->step, self->emergencies, size_label(bytes).chars,
             size_label(reading_free(&monitor->reading)).chars, size_label(ahead->peak).chars,
             is_first_step_after_load(monitor) ? "first step" : "peak",
             size_label((int64_t)monitor_store_bytes(monitor)).chars);
}

static status sweep_until_clear(headroom *self, int64_t bytes, outlook *ahead)
{
    memory_monitor *monitor = self->monitor;
    const uint64_t *floors = monitor->floors;
    for (int sweeps = 0; sweeps < EMERGENCY_SWEEPS && ahead->at_peak < cost_of_spilling(monitor);
         sweeps++) {
        int64_t lacking = 4 * floor_of(monitor) - ahead->at_peak;
        int64_t wanted = lacking / (sweeps ? 1 : ahead->sharers) +
                         MAX(margin_of(monitor) - 4 * floor_of(monitor), 0) +
                         monitor_spill_reserve(monitor);
        status result = sweep_now(
            self,
            (round_goal){.kind = ROUND_EMERGENCY, .leave_bytes = (double)wanted, .floors = floors});
        monitor->freed_in_emergencies += self->sweep.tally.bytes;
        TRY(result);
        TRY(monitor_shed_buffers(monitor));
        *ahead = look_ahead(monitor, bytes);
        if (self->sweep.tally.spilled && sweeps + 2 < EMERGENCY_SWEEPS) continue;
        /* A spill loses nothing, so `min_rows` gives way before a call fails. */
        if (floors && ahead->spare < 0)
            floors = NULL;
        else if (!self->sweep.tally.spilled)
            break;
    }
    if (ahead->spare >= 0) return STATUS_OK;
    int64_t total = reading_total(&monitor->reading), free_bytes = reading_free(&monitor->reading);
    int64_t held = (int64_t)monitor_store_bytes(monitor);
    return FAIL(
        STATUS_NO_MEMORY,
        "out of memory: the call needs %s, %s of %s is free, and %s must stay free. No more "
        "rows can leave: the store holds %s, in buffers, open batches and `keep` tables. The "
        "trainer or other programs hold %s",
        size_label(bytes).chars, size_label(free_bytes).chars, size_label(total).chars,
        size_label(floor_of(monitor)).chars, size_label(held).chars,
        size_label(MAX(total - free_bytes - held, 0)).chars);
}

static status spill_for(headroom *self, int64_t bytes, outlook *ahead)
{
    double started = monotonic_seconds();
    if (log_is_due(&self->emergencies)) warn_of_emergency(self, bytes, ahead);
    status result = sweep_until_clear(self, bytes, ahead);
    self->emergency_seconds += monotonic_seconds() - started;
    return result;
}

void headroom_begin_batch(headroom *self)
{
    if (self->monitor->peak.watching) return;
    peak_resume(&self->monitor->peak);
    if (is_first_step_after_load(self->monitor)) self->allowance = -1;
}

status headroom_take(headroom *self, size_t bytes)
{
    if ((int64_t)bytes <= self->allowance) {
        self->allowance -= (int64_t)bytes;
        return STATUS_OK;
    }
    self->allowance = 0;
    outlook ahead = look_ahead(self->monitor, (int64_t)bytes);
    if (ahead.at_peak < cost_of_spilling(self->monitor))
        TRY(spill_for(self, (int64_t)bytes, &ahead));
    self->allowance = CLAMP(ahead.at_peak / 2 / ahead.sharers, 0, (int64_t)MIB);
    return STATUS_OK;
}

/* A round's first spill starts RocksDB behind the steps, so its cost may come at the next peak. */
static int64_t cost_of_starting_disk(headroom *self)
{
    const memory_monitor *monitor = self->monitor;
    bool starts = !self->used_disk && shard_uses_disk(monitor->shard);
    self->used_disk |= starts;
    if (!starts || shard_disk_usage(monitor->shard).files) return 0;
    return MIN(DISK_START_BYTES, reading_total(&monitor->reading) / 12);
}

void headroom_step(headroom *self)
{
    memory_monitor *monitor = self->monitor;
    int64_t peak = peak_known(&monitor->peak);
    int64_t coming = cost_of_starting_disk(self);
    if (self->steps_to_reading-- > 1 && peak <= self->known_peak && !coming) return;
    self->known_peak = peak;
    outlook ahead = look_ahead(monitor, 0);
    ahead.at_peak -= coming;
    /* If this fails, so will the next round or the next call that needs memory, which report it. */
    if (ahead.at_peak < 0 && (int64_t)monitor_evictable_bytes(monitor) > floor_of(monitor))
        (void)spill_for(self, 0, &ahead);
    int64_t steps = ahead.at_peak / (reading_total(&monitor->reading) / TAKEN_PER_STEP + 1);
    self->steps_to_reading = (uint32_t)CLAMP(steps, 1, MOST_STEPS_UNREAD);
    self->allowance = CLAMP(self->allowance, 0, MAX(ahead.at_peak, 0));
}

void headroom_fit_limit(headroom *self)
{
    self->allowance = -1;
    if (headroom_take(self, 0) != STATUS_OK)
        log_line(LOG_WARNING, "rank %u is over its memory limit: %s", self->rank, status_message());
}

/* ---- Readers and loads ---- */

status headroom_fit_cache(headroom *self)
{
    memory_monitor *monitor = self->monitor;
    const row_shard *shard = monitor->shard;
    rank_record own;
    monitor_fill_record(monitor, self->ranks, &own, self->tables);
    check_records records = {&own, 1, self->tables, shard_table_count(shard)};
    eviction_policy policy = *monitor->policy;
    policy.iteration_every = 0;
    check_context context = {&policy, monitor->tables, policy.check_interval, .last_interval = 1};
    rank_duty duty;
    decision made = decide(&context, &records, &duty, self->keep_shares);
    if (!made.triggers) return STATUS_OK;

    round_report *report =
        history_add(&monitor->history, made.triggers, made.cause_rank < 0 ? -1 : (int)self->rank,
                    monitor->now->step - 1);
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        self->keep_rows[t] =
            (uint64_t)((double)shard_table_usage(shard, t).rows * self->keep_shares[t]);
        if (self->keep_shares[t] < 1) history_blame(&monitor->history, t);
    }
    status result = sweep_now(
        self, (round_goal){.kind = ROUND_DISCARD,
                           .leave_bytes = (double)MAX(duty.for_free_mem, duty.for_mem_util),
                           .keep_rows = self->keep_rows});
    report->rows = self->sweep.tally.spilled;
    report->bytes_freed = self->sweep.tally.bytes;
    report->duration = report->seconds_at_work = monotonic_seconds() - report->started;
    monitor->history.seconds += report->duration;
    return result;
}

int64_t headroom_for_loading(headroom *self)
{
    memory_monitor *monitor = self->monitor;
    const memory_reading *reading = monitor_read(monitor);
    int64_t total = reading_total(reading), peak = monitor_peak_ahead(monitor);
    int64_t reserve =
        monitor->policy->free_mem.on ? free_mem_levels(monitor->policy, total).target : total / 10;
    int64_t room =
        MIN(reading->limit_free - reserve, (reading->shared_free - reserve) / reading->pool_ranks) -
        peak;
    if (monitor->policy->mem_util.on) {
        /* Less what the cache and the slabs' slack will take. */
        int64_t above = monitor_budget(monitor);
        room = MIN(room, above - above / 16 - (int64_t)monitor_store_bytes(monitor));
    }
    return MAX(room, 0);
}
