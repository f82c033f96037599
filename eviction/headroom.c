#include "eviction/headroom.h"

#include "eviction/decide.h"
#include "eviction/min_free.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"
#include "kvstore/base/text.h"

#include <inttypes.h>
#include <stdlib.h>

status headroom_init(headroom *self, memory_monitor *monitor, uint32_t rank, uint32_t ranks)
{
    uint32_t tables = shard_table_count(monitor->shard);
    *self = (headroom){.monitor = monitor, .rank = rank, .ranks = ranks};
    /* A thread's arena could otherwise take all that is free at any moment. */
    if (lacks_room_for_arenas(&monitor->reading)) alloc_share_arenas();
    TRY(history_init(&self->history, tables));
    TRY(ALLOC(self->tables, tables));
    TRY(ALLOC(self->keep_shares, tables));
    TRY(ALLOC(self->most_rows, tables));
    return round_init(&self->sweep, monitor->shard, monitor->tables);
}

void headroom_free(headroom *self)
{
    round_free(&self->sweep);
    history_free(&self->history);
    free(self->tables);
    free(self->keep_shares);
    free(self->most_rows);
}

size_t headroom_piece_bytes(const headroom *self)
{
    return piece_share((size_t)monitor_budget(self->monitor));
}

status headroom_shed_buffers(headroom *self)
{
    self->monitor->engine_bytes(self->monitor->engine, true);
    status result = shard_drain(self->monitor->shard);
    alloc_purge();
    return result;
}

static status sweep_now(headroom *self, round_goal goal)
{
    goal.at = *self->monitor->now;
    goal.kind = shard_is_cache(self->monitor->shard) ? ROUND_DISCARD : ROUND_EMERGENCY;
    TRY(round_begin(&self->sweep, &goal, false));
    return round_advance(&self->sweep, 1, 1);
}

/* ---- Emergencies ---- */

/* What a call would leave, as of the last reading. */
typedef struct outlook {
    min_free kept;
    int64_t over_floor;
    int64_t spare;    /* over all that must stay free. Under 0, it is an emergency */
    uint32_t sharers; /* the ranks that are as short as this one, and can each do a part */
} outlook;

static outlook outlook_after(const headroom *self, int64_t bytes)
{
    const memory_monitor *monitor = self->monitor;
    const memory_reading *reading = &monitor->reading;
    min_free kept = min_free_bytes(monitor, false);
    int64_t others =
        monitor->peak.steps ? self->peak_of_others : kept.peak * (reading->pool_ranks - 1);
    int64_t limit_left = reading->limit_free - kept.code, pool_left = reading->shared_free - others;
    int64_t needed = bytes + kept.floor;
    /* Once the tier has started, its threads may take their reserve at any moment. */
    int64_t for_threads = shard_uses_disk(monitor->shard) ? kept.disk : 0;
    outlook ahead = {kept, MIN(limit_left, reading->shared_free) - for_threads - needed,
                     MIN(limit_left, pool_left) - kept.peak - kept.disk - needed,
                     pool_left < limit_left ? reading->pool_ranks : 1};
    /* A spill of so few rows would cost more than it frees. */
    if (ahead.spare < 0 && monitor_holdings(monitor).evictable < needed)
        ahead.spare = ahead.over_floor;
    return ahead;
}

static outlook read_outlook(headroom *self, int64_t bytes)
{
    monitor_read(self->monitor);
    return outlook_after(self, bytes);
}

/* The locator's share is of the whole budget, so beside a large trainer it can crowd rows out. */
static status shed_all_but_rows(headroom *self)
{
    row_shard *shard = self->monitor->shard;
    TRY(headroom_shed_buffers(self));
    if ((int64_t)shard_disk_usage(shard).memory_bytes <= monitor_holdings(self->monitor).evictable)
        return STATUS_OK;
    TRY(shard_shrink_locator(shard));
    alloc_purge();
    return STATUS_OK;
}

/* The trainer's and other programs', within the limit that binds. */
static int64_t bytes_of_others(const memory_monitor *monitor)
{
    int64_t used = reading_total(&monitor->reading) - reading_free(&monitor->reading);
    return MAX(used - (int64_t)monitor_store_bytes(monitor), 0);
}

static status refuse(const headroom *self, int64_t bytes, const outlook *ahead)
{
    const memory_monitor *monitor = self->monitor;
    row_holdings held = monitor_holdings(monitor);
    int64_t total = reading_total(&monitor->reading), free_bytes = reading_free(&monitor->reading);
    int64_t store = (int64_t)monitor_store_bytes(monitor), rows = held.evictable + held.min_rows;
    const struct {
        int64_t bytes;
        const char *cause;
    } takers[] = {
        {bytes, "The call is too large: make it in parts"},
        {held.kept, "Tables with `action: keep` take the most"},
        {rows + ahead->over_floor < 0 ? 0 : rows, "The rows of open batches take the most"},
        {store - rows - held.kept, "The store's buffers, tables and open batches take the most"},
        {bytes_of_others(monitor), "The trainer or other programs take the most"}};
    /* A large call that would not fit in an empty store is at fault, whoever holds more. */
    bool never_fits = bytes > ahead->kept.floor && store + ahead->over_floor < 0;
    size_t most = 0;
    for (size_t i = 1; !never_fits && i < COUNT_OF(takers); i++)
        if (takers[i].bytes > takers[most].bytes) most = i;
    return FAIL(STATUS_NO_MEMORY,
                "out of memory: the call needs %s, %s of %s is free, and %s must stay free. %s. "
                "The store holds %s, with %s in `keep` tables and %s in other rows. The trainer "
                "or other programs hold %s",
                size_label(bytes).chars, size_label(free_bytes).chars, size_label(total).chars,
                size_label(free_bytes - bytes - ahead->over_floor).chars, takers[most].cause,
                size_label(store).chars, size_label(held.kept).chars, size_label(rows).chars,
                size_label(bytes_of_others(monitor)).chars);
}

static void warn_of_emergency(const headroom *self, int64_t bytes, const outlook *ahead)
{
    const memory_monitor *monitor = self->monitor;
    log_line(LOG_WARNING,
             "rank %u, step %u: emergency %" PRIu64
             ": a call needs %s with %s free, of which %s is "
             "kept for the trainer's %s, so this rank spills alone. The store holds %s. "
             "Other memory use, outside the store, takes %s",
             self->rank, monitor->now->step, self->emergencies, size_label(bytes).chars,
             size_label(reading_free(&monitor->reading)).chars, size_label(ahead->kept.peak).chars,
             monitor->peak.steps ? "peak" : "first step",
             size_label((int64_t)monitor_store_bytes(monitor)).chars,
             size_label(bytes_of_others(monitor)).chars);
}

static status sweep_until_clear(headroom *self, int64_t bytes, outlook *ahead)
{
    memory_monitor *monitor = self->monitor;
    const uint64_t *min_rows = monitor->min_rows;
    /* A spill takes memory before it frees any, and idle buffers cost nothing to free. */
    monitor->engine_bytes(monitor->engine, true);
    alloc_purge();
    *ahead = read_outlook(self, bytes);
    for (int sweeps = 0; sweeps < EMERGENCY_SWEEPS && ahead->spare < 0; sweeps++) {
        int64_t lacking = (EMERGENCY_FLOORS - 1) * ahead->kept.floor - ahead->spare;
        int64_t own_part = lacking / (sweeps ? 1 : ahead->sharers);
        status result =
            sweep_now(self, (round_goal){.bytes.leave = (double)own_part, .min_rows = min_rows});
        self->freed_in_emergencies += self->sweep.tally.bytes;
        TRY(result);
        TRY(shed_all_but_rows(self));
        *ahead = read_outlook(self, bytes);
        if (self->sweep.tally.spilled && sweeps + 2 < EMERGENCY_SWEEPS) continue;
        /* A spill loses nothing, so `min_rows` gives way before a call fails. */
        if (min_rows && ahead->over_floor < 0)
            min_rows = NULL;
        else if (!self->sweep.tally.spilled)
            break;
    }
    return ahead->over_floor < 0 ? refuse(self, bytes, ahead) : STATUS_OK;
}

static status make_room(headroom *self, int64_t bytes, outlook *ahead)
{
    row_holdings held = monitor_holdings(self->monitor);
    int64_t rows = held.evictable + held.min_rows;
    /* No row leaves for a call that cannot fit anyway. */
    if (ahead->over_floor + rows < 0) {
        TRY(shed_all_but_rows(self));
        *ahead = read_outlook(self, bytes);
        if (ahead->over_floor + rows < 0) return refuse(self, bytes, ahead);
        if (ahead->spare >= 0) return STATUS_OK;
    }
    double started = monotonic_seconds();
    if (log_is_due(&self->emergencies)) warn_of_emergency(self, bytes, ahead);
    const process_memory *process = &self->monitor->reading.process;
    int64_t before = process->resident;
    status result = sweep_until_clear(self, bytes, ahead);
    self->monitor->peak.freed += MAX(before - process->resident, 0);
    self->emergency_seconds += monotonic_seconds() - started;
    return result;
}

void headroom_begin_batch(headroom *self)
{
    peak_watch *peak = &self->monitor->peak;
    if (peak->watching) return;
    peak_resume(peak);
    if (!peak->steps) self->allowance = -1;
}

status headroom_take(headroom *self, size_t bytes)
{
    if ((int64_t)bytes <= self->allowance) {
        self->allowance -= (int64_t)bytes;
        return STATUS_OK;
    }
    self->allowance = 0;
    outlook ahead = read_outlook(self, (int64_t)bytes);
    if (ahead.spare < 0) TRY(make_room(self, (int64_t)bytes, &ahead));
    self->allowance = CLAMP(ahead.spare / 2 / ahead.sharers, 0, UNREAD_BYTES);
    return STATUS_OK;
}

bool headroom_has(headroom *self, size_t bytes)
{
    self->allowance = 0;
    return monitor_try_read(self->monitor) && outlook_after(self, (int64_t)bytes).spare >= 0;
}

bool headroom_fits_prefetch(headroom *self, size_t ids)
{
    size_t budget = (size_t)monitor_budget(self->monitor);
    size_t bytes = MIN(ids * CALL_BYTES_PER_ID, PREFETCH_PIECES * piece_share(budget));
    /* The floor holds the piece of a lookup that follows, but not its reads and their threads. */
    bytes += prefetch_share(budget) + prefetch_share(budget) / 2;
    return read_outlook(self, (int64_t)bytes).over_floor >= 0;
}

status headroom_grow(headroom *self, size_t *most, size_t bytes)
{
    if (bytes <= *most) return STATUS_OK;
    TRY(headroom_take(self, bytes - *most));
    *most = bytes;
    return STATUS_OK;
}

void headroom_step(headroom *self)
{
    outlook ahead = outlook_after(self, 0);
    /* A round may have freed memory since the step's reading. */
    if (ahead.spare < 0) ahead = read_outlook(self, 0);
    /* If this fails, so will the next round or the next call that needs memory, which report it. */
    if (ahead.spare < 0 && monitor_holdings(self->monitor).evictable > ahead.kept.floor)
        (void)make_room(self, 0, &ahead);
    self->allowance = CLAMP(self->allowance, 0, MAX(ahead.spare, 0));
}

void headroom_fit_limit(headroom *self)
{
    outlook ahead = read_outlook(self, 0);
    self->allowance = 0;
    if (ahead.spare >= 0) return;
    /* Unlike a call, a limit cannot be refused, so rows leave even if that is not enough. */
    if (log_is_due(&self->emergencies)) warn_of_emergency(self, 0, &ahead);
    if (sweep_until_clear(self, 0, &ahead) != STATUS_OK)
        log_line(LOG_WARNING, "rank %u is over its memory limit: %s", self->rank, status_message());
}

/* ---- Readers and loads ---- */

status headroom_fit_cache(headroom *self)
{
    memory_monitor *monitor = self->monitor;
    const row_shard *shard = monitor->shard;
    rank_record own;
    monitor_read(monitor);
    record_fill(monitor, self->ranks, &own, self->tables);
    check_records records = {&own, 1, self->tables, shard_table_count(shard)};
    eviction_policy policy = *monitor->policy;
    policy.iteration_every = 0;
    check_context context = {&policy, monitor->tables, .step = policy.check_interval};
    bytes_to_free to_free;
    decision made = decide(&context, &records, &to_free, self->keep_shares);
    if (!made.triggers) return STATUS_OK;

    round_report *report =
        history_add(&self->history, made.triggers, made.cause_rank < 0 ? -1 : (int)self->rank,
                    monitor->now->step - 1);
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        self->most_rows[t] =
            (uint64_t)((double)shard_table_usage(shard, t).rows * self->keep_shares[t]);
        if (self->keep_shares[t] < 1) history_blame(&self->history, t);
    }
    status result = sweep_now(
        self, (round_goal){.bytes.leave = (double)MAX(to_free.for_free_mem, to_free.for_mem_util),
                           .most_rows = self->most_rows});
    report->rows = self->sweep.tally.spilled;
    report->bytes_freed = self->sweep.tally.bytes;
    report->duration = report->seconds_at_work = monotonic_seconds() - report->started;
    self->history.seconds += report->duration;
    return result;
}

void headroom_expect_peak(headroom *self, uint64_t saved)
{
    memory_monitor *monitor = self->monitor;
    /* A peak that this rank has no room for was another program's. */
    if (saved && saved < (uint64_t)reading_share(monitor_read(monitor)))
        peak_restore(&monitor->peak, (int64_t)saved, monitor_outside_bytes(monitor));
}

int64_t headroom_for_loading(headroom *self)
{
    memory_monitor *monitor = self->monitor;
    const eviction_policy *policy = monitor->policy;
    const memory_reading *reading = monitor_read(monitor);
    min_free kept = min_free_bytes(monitor, !shard_is_cache(monitor->shard));
    int64_t target = free_mem_levels(policy, reading_total(reading)).target;
    int64_t room = MIN(reading->limit_free - kept.code - target,
                       (reading->shared_free - target) / reading->pool_ranks) -
                   kept.peak;
    if (policy->mem_util.on) {
        /* Less what prefetched rows and the slabs' slack will take, which is about as much. */
        int64_t above = monitor_budget(monitor);
        room =
            MIN(room, above - 2 * above / PREFETCH_DIVISOR - (int64_t)monitor_store_bytes(monitor));
    }
    return MAX(room, 0);
}
