#include "eviction/evictor.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"
#include "kvstore/base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { CALM_CHECKS = 20 };

static uint64_t steps_ended(const evictor *self)
{
    return self->monitor->now->step - 1;
}

static uint32_t voters(const evictor *self)
{
    return self->monitor->policy->local ? 1 : self->comm->ranks;
}

static uint32_t own_place(const evictor *self)
{
    return self->monitor->policy->local ? 0 : self->comm->rank;
}

static check_records records_of(const evictor *self)
{
    return records_over(self->reduced.data, voters(self), shard_table_count(self->monitor->shard));
}

static round_report *latest_report(const evictor *self)
{
    return &self->history[(self->rounds - 1) % HISTORY_ROUNDS];
}

static uint64_t freed_so_far(const evictor *self)
{
    return self->bytes_freed + (self->active ? self->sweep.tally.bytes : 0);
}

status evictor_init(evictor *self, memory_monitor *monitor, communicator *comm)
{
    *self = (evictor){.monitor = monitor, .comm = comm};
    uint32_t tables = shard_table_count(monitor->shard);
    TRY(buffer_reserve(&self->reduced, records_bytes(comm->ranks, tables)));
    TRY(ALLOC(self->duties, comm->ranks));
    TRY(ALLOC(self->keep_shares, tables));
    TRY(ALLOC(self->keep_rows, tables));
    TRY(ALLOC(self->history, HISTORY_ROUNDS));
    return round_init(&self->sweep, monitor->shard, monitor->tables);
}

void evictor_free(evictor *self)
{
    if (!self->comm) return;
    comm_free_buffer(self->comm, &self->reduced);
    free(self->duties);
    free(self->keep_shares);
    free(self->keep_rows);
    free(self->history);
    round_free(&self->sweep);
}

void evictor_reschedule(evictor *self)
{
    self->next_check = first_check_after(self->monitor->policy, steps_ended(self));
    self->interval = 1;
    monitor_mark_rates(self->monitor);
}

void evictor_start(evictor *self)
{
    monitor_restart(self->monitor);
    evictor_reschedule(self);
    self->grown_at_memory_round = monitor_growth(self->monitor);
    self->step_of_memory_round = steps_ended(self);
}

/* ---- The round ---- */

static void update_report(evictor *self)
{
    const round_tally *tally = &self->sweep.tally;
    latest_report(self)->rows = tally->spilled + tally->dropped + tally->expired;
    latest_report(self)->bytes_freed = tally->bytes;
}

static void log_round(const evictor *self)
{
    const round_report *report = latest_report(self);
    const round_tally *tally = &self->sweep.tally;
    log_line(LOG_INFO,
             "round %" PRIu64 ", steps %" PRIu64 "-%" PRIu64 ": %s%s; rank %u freed %s: %" PRIu64
             " rows spilled, %" PRIu64 " dropped, %" PRIu64 " expired",
             self->rounds, report->start_step, report->end_step,
             trigger_names(report->triggers).chars, self->cause, self->comm->rank,
             size_label((int64_t)tally->bytes).chars, tally->spilled, tally->dropped,
             tally->expired);
}

static void end_round(evictor *self)
{
    round_end(&self->sweep);
    latest_report(self)->end_step = steps_ended(self);
    self->bytes_freed += self->sweep.tally.bytes;
    self->active = false;
    log_round(self);
}

static status advance_round(evictor *self, bool to_the_end)
{
    const round_report *report = latest_report(self);
    uint64_t slices = report->end_step - report->start_step + 1;
    uint64_t done = to_the_end ? slices : steps_ended(self) - report->start_step + 1;
    failure swept;
    failure_capture(&swept, round_advance(&self->sweep, done, slices));
    update_report(self);
    if (done < slices) return failure_raise(&swept);

    end_round(self);
    /* Buffers free themselves when idle. Only a rare, deep round is worth waiting for them. */
    bool deep = self->sweep.tally.bytes > self->bytes_at_start / 3;
    if (swept.code == STATUS_OK && (deep || self->sweep.kind == ROUND_AT_ONCE))
        return monitor_shed_buffers(self->monitor);
    if (self->sweep.tally.bytes) alloc_purge();
    return failure_raise(&swept);
}

static void describe_cause(evictor *self, const decision *made, const check_records *records)
{
    self->cause[0] = '\0';
    if (made->cause_rank >= 0) {
        const rank_record *rank = &records->ranks[made->cause_rank];
        (void)snprintf(self->cause, sizeof self->cause,
                       " on rank %d (%s free of %s; the store holds %s and grows by %s a step)",
                       latest_report(self)->cause_rank,
                       size_label(MIN(rank->shared_free, rank->limit_free)).chars,
                       size_label(rank->total).chars, size_label(rank->store_bytes).chars,
                       size_label(rank->growth_bytes).chars);
    } else if (made->triggers & TRIGGER_ID_COUNT) {
        uint32_t t = 0;
        while (t + 1 < records->table_count && self->keep_shares[t] == 1) t++;
        (void)snprintf(self->cause, sizeof self->cause,
                       " (table %.64s has %" PRId64 " rows in memory, above %" PRIu64 ")",
                       self->monitor->table_names[t], records->tables[t].rows,
                       self->monitor->tables[t].rows_above);
    }
}

static void warn_of_shortfall(evictor *self, const rank_record *own, const rank_duty *duty)
{
    int64_t wanted = MAX(duty->for_free_mem, duty->for_mem_util);
    bool unreachable = wanted > own->evictable_bytes + duty->tolerance;
    bool foreign = duty->for_free_mem > 2 * duty->own_shortfall + duty->tolerance ||
                   (duty->for_free_mem > duty->tolerance && !own->growth_bytes);
    if (!unreachable && !foreign) return;
    /* Pressure that comes and goes is one spell, or each return would warn afresh. */
    uint64_t calm_steps = steps_ended(self) - self->step_of_shortfall;
    if (calm_steps > (uint64_t)CALM_CHECKS * self->monitor->policy->check_interval)
        self->shortfalls = 0;
    self->step_of_shortfall = steps_ended(self);
    if (!log_is_due(&self->shortfalls)) return;

    bool for_free_mem = duty->for_free_mem > duty->for_mem_util;
    int64_t free_bytes = MIN(own->shared_free, own->limit_free);
    int64_t others = own->total - free_bytes - own->store_bytes;
    int64_t fixed = own->store_bytes - own->evictable_bytes;
    bool blames_others = for_free_mem && others > fixed;
    log_line(LOG_WARNING,
             "rank %u, step %" PRIu64 ": %s %s: it must free %s, and %s of rows can leave. %s %s%s",
             self->comm->rank, steps_ended(self), for_free_mem ? "FREE_MEM" : "MEM_UTIL",
             unreachable ? "cannot reach its target" : "is short for a reason other than growth",
             size_label(wanted).chars, size_label(own->evictable_bytes).chars,
             blames_others ? "Other memory use, outside the store, takes"
                           : "Tables with `action: keep` and buffers take",
             size_label(blames_others ? others : fixed).chars,
             blames_others ? "; rows that leave for its sake are spilled, not dropped" : "");
}

/* Someone else's memory use must never erase a model, so `drop` is bounded by the store's new
 * rows. Those that come back from disk do not count: it may be the neighbour who sent them there.
 */
static double droppable_bytes(evictor *self, const rank_duty *duty, double for_mem_util)
{
    row_growth total = monitor_growth(self->monitor);
    double grown = (double)MIN(total.added - self->grown_at_memory_round.added,
                               total.created - self->grown_at_memory_round.created);
    /* Twice the present rate, so that this binds only once a table has all but stopped growing. */
    double growing = 2.0 * (double)monitor_growth_per_step(self->monitor).created *
                     (double)(steps_ended(self) - self->step_of_memory_round);
    self->grown_at_memory_round = total;
    self->step_of_memory_round = steps_ended(self);
    return fmin(grown, fmax(for_mem_util, fmin((double)duty->own_shortfall, growing)));
}

static void set_memory_goal(evictor *self, const rank_record *own, round_goal *goal)
{
    const rank_duty *duty = &self->duties[own_place(self)];
    warn_of_shortfall(self, own, duty);
    double evictable = (double)monitor_evictable_bytes(self->monitor);
    if ((!duty->for_free_mem && !duty->for_mem_util) || evictable == 0) return;

    /* The bytes to free were computed when the check was posted, so subtract what has been freed
     * since. FREE_MEM's forecast already covers the growth since, but MEM_UTIL's does not. */
    double freed = (double)(freed_so_far(self) - self->freed_when_posted);
    double grown = (double)(monitor_growth(self->monitor).added - self->added_when_posted);
    double for_mem_util = duty->for_mem_util ? (double)duty->for_mem_util + grown - freed : 0;
    double wanted = fmax(fmax((double)duty->for_free_mem - freed, for_mem_util), 0);
    double droppable = fmin(droppable_bytes(self, duty, for_mem_util), wanted);
    goal->leave_share = wanted / evictable;
    goal->drop_share = droppable / evictable;
    /* In steady growth the two differ only by noise, which must not fill a `drop` table's disk. */
    double noise = duty->for_free_mem > duty->for_mem_util ? droppable / 2 : 0;
    goal->drop_is_enough = wanted - droppable <= fmax((double)duty->tolerance, noise);
}

static status start_round(evictor *self, const decision *made, const check_records *records)
{
    row_shard *shard = self->monitor->shard;
    uint64_t step = steps_ended(self);
    for (uint32_t t = 0; t < shard_table_count(shard); t++)
        self->keep_rows[t] =
            self->keep_shares[t] < 1
                ? (uint64_t)llround((double)self->keep_rows[t] * self->keep_shares[t])
                : UINT64_MAX;
    round_goal goal = {.kind = made->triggers & TRIGGER_MANUAL ? ROUND_AT_ONCE : ROUND_PACED,
                       .triggers = made->triggers,
                       .at = {(uint32_t)step, made->second},
                       .keep_rows = self->keep_rows};
    set_memory_goal(self, &records->ranks[own_place(self)], &goal);

    bool takes_over = self->active;
    if (takes_over) end_round(self);
    self->rounds++;
    self->active = true;
    self->bytes_at_start = monitor_evictable_bytes(self->monitor);
    int cause_rank =
        made->cause_rank < 0 ? -1 : made->cause_rank + (int)(self->comm->rank - own_place(self));
    *latest_report(self) =
        (round_report){made->triggers, cause_rank, step, step + made->spread - 1, 0, 0};
    describe_cause(self, made, records);
    return round_begin(&self->sweep, &goal, takes_over);
}

/* ---- The check ---- */

static status post_check(evictor *self)
{
    TRY(failure_raise(&self->comm->broken));
    const row_shard *shard = self->monitor->shard;
    size_t bytes = records_bytes(voters(self), shard_table_count(shard));
    memset(self->reduced.data, 0, bytes);
    check_records records = records_of(self);
    monitor_fill_record(self->monitor, self->active ? &self->sweep : NULL,
                        self->comm->ranks / voters(self), &records.ranks[own_place(self)],
                        records.tables);
    for (uint32_t t = 0; t < shard_table_count(shard); t++)
        self->keep_rows[t] = shard_table_usage(shard, t).rows;

    records.ranks[own_place(self)].readiness = self->readiness;
    self->checks++;
    self->pending = true;
    self->posted_step = steps_ended(self);
    self->added_when_posted = monitor_growth(self->monitor).added;
    self->freed_when_posted = freed_so_far(self);
    if (self->monitor->policy->local) return STATUS_OK;
    return comm_start_sum(self->comm, CHANNEL_CHECK, self->reduced.data, bytes / sizeof(int64_t));
}

static status conclude_check(evictor *self, bool manual, bool *round_started)
{
    self->pending = false;
    if (!self->monitor->policy->local) TRY(comm_wait(self->comm, CHANNEL_CHECK));
    check_records records = records_of(self);
    self->least_readiness = INT64_MAX;
    for (uint32_t r = 0; r < records.rank_count; r++)
        self->least_readiness = MIN(self->least_readiness, records.ranks[r].readiness);
    check_context context = {self->monitor->policy, self->monitor->tables, self->posted_step,
                             self->interval, manual};
    decision made = decide(&context, &records, self->duties, self->keep_shares);
    moment *now = self->monitor->now;
    now->second = MAX(now->second, made.second);
    if (!manual) {
        self->interval = made.interval;
        self->next_check = made.next_check;
    }
    *round_started = made.triggers != 0;
    return made.triggers ? start_round(self, &made, &records) : STATUS_OK;
}

/* Does the round's work even after `result` is a failure, and returns the first. */
static status go_on(evictor *self, status result, bool to_the_end, double started)
{
    failure first;
    failure_capture(&first, result);
    if (self->active) {
        result = advance_round(self, to_the_end);
        if (first.code == STATUS_OK) failure_capture(&first, result);
    }
    self->seconds += monotonic_seconds() - started;
    return failure_raise(&first);
}

status evictor_step(evictor *self, bool *round_started)
{
    const eviction_policy *policy = self->monitor->policy;
    uint64_t step = steps_ended(self);
    *round_started = false;
    monitor_note_step(self->monitor);
    if (!policy->local) TRY(failure_raise(&self->comm->broken));
    if (!self->pending && !self->active && step != self->next_check) return STATUS_OK;

    double started = monotonic_seconds();
    status result = step == self->next_check ? post_check(self) : STATUS_OK;
    if (step % policy->check_interval == 0) monitor_mark_rates(self->monitor);
    if (result == STATUS_OK && self->pending && step == self->posted_step + policy->check_lag)
        result = conclude_check(self, false, round_started);
    return go_on(self, result, false, started);
}

status evictor_finish(evictor *self)
{
    double started = monotonic_seconds();
    bool round_started;
    status result = self->pending ? conclude_check(self, false, &round_started) : STATUS_OK;
    return go_on(self, result, true, started);
}

status evictor_abandon(evictor *self)
{
    TRY(comm_wait(self->comm, CHANNEL_CHECK));
    self->pending = false;
    if (self->active) end_round(self);
    return STATUS_OK;
}

status evictor_evict(evictor *self)
{
    double started = monotonic_seconds();
    bool round_started;
    self->monitor->engine_bytes(self->monitor->engine, true);
    status result = post_check(self);
    if (result == STATUS_OK) result = conclude_check(self, true, &round_started);
    TRY(go_on(self, result, true, started));
    shard_settle(self->monitor->shard);
    return STATUS_OK;
}

round_report evictor_report(const evictor *self, size_t index)
{
    uint64_t oldest = self->rounds > HISTORY_ROUNDS ? self->rounds - HISTORY_ROUNDS : 0;
    return self->history[(oldest + index) % HISTORY_ROUNDS];
}
