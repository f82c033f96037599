#include "eviction/evictor.h"

#include "eviction/min_free.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"

#include <inttypes.h>
#include <stdlib.h>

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
    return history_latest(&self->room->history);
}

static uint64_t freed_so_far(const evictor *self)
{
    return self->bytes_freed + (self->active ? self->sweep.tally.bytes : 0) +
           self->room->freed_in_emergencies;
}

status evictor_init(evictor *self, headroom *room, communicator *comm)
{
    memory_monitor *monitor = room->monitor;
    *self = (evictor){.room = room,
                      .monitor = monitor,
                      .comm = comm,
                      .log = {.monitor = monitor, .history = &room->history, .rank = comm->rank}};
    uint32_t tables = shard_table_count(monitor->shard);
    TRY(buffer_reserve(&self->reduced, records_bytes(comm->ranks, tables)));
    TRY(ALLOC(self->to_free, comm->ranks));
    TRY(ALLOC(self->keep_shares, tables));
    TRY(ALLOC(self->most_rows, tables));
    return round_init(&self->sweep, monitor->shard, monitor->tables);
}

void evictor_free(evictor *self)
{
    if (!self->comm) return;
    comm_free_buffer(self->comm, &self->reduced);
    free(self->to_free);
    free(self->keep_shares);
    free(self->most_rows);
    round_free(&self->sweep);
}

void evictor_reschedule(evictor *self)
{
    uint64_t step = self->opened_step = steps_ended(self);
    self->next_check = next_check_after(self->monitor->policy, step, step);
    monitor_mark_rates(self->monitor);
}

void evictor_start(evictor *self)
{
    monitor_restart(self->monitor);
    evictor_reschedule(self);
    self->grown_at_memory_round = monitor_growth(self->monitor);
    self->step_of_memory_round = steps_ended(self);
    self->log.expired_on_disk = 0;
}

/* ---- The round ---- */

static void update_report(evictor *self)
{
    const round_tally *tally = &self->sweep.tally;
    round_report *report = latest_report(self);
    report->rows = tally->spilled + tally->dropped + tally->expired;
    report->bytes_freed = tally->bytes;
}

/* The round is over even after a failure. */
static status end_round(evictor *self)
{
    failure ended;
    failure_capture(&ended, round_end(&self->sweep));
    latest_report(self)->end_step = steps_ended(self);
    self->bytes_freed += self->sweep.tally.bytes;
    self->active = false;
    /* `evict` tells of its round once the disk has caught up. */
    if (self->sweep.goal.kind == ROUND_PACED) explain_end(&self->log, &self->sweep);
    return failure_raise(&ended);
}

/* The part of the running round's goal in bytes that lies ahead. An emergency takes the coldest
 * rows first, and so those that the round was going to. */
static double share_owed(const evictor *self)
{
    if (!self->active || self->sweep.goal.bytes.leave <= 0) return 0;
    double taken = (double)(self->room->freed_in_emergencies - self->emergencies_at_start);
    return (1 - self->sweep.progress) * fmax(1 - taken / self->sweep.goal.bytes.leave, 0);
}

static uint64_t slices_due(const round_report *round, uint64_t step)
{
    return step - round->start_step + 1;
}

static uint64_t slices_in(const round_report *round)
{
    return slices_due(round, round->end_step);
}

static status advance_round(evictor *self, bool to_the_end)
{
    const round_report *report = latest_report(self);
    uint64_t slices = slices_in(report);
    uint64_t done = to_the_end ? slices : slices_due(report, steps_ended(self));
    bool used_disk = shard_uses_disk(self->monitor->shard);
    failure swept;
    failure_capture(&swept, round_advance(&self->sweep, done, slices));
    update_report(self);
    /* The first spill is written at once, so that the next reading includes RocksDB's start. */
    if (swept.code == STATUS_OK && !used_disk && shard_uses_disk(self->monitor->shard)) {
        failure_capture(&swept, shard_drain(self->monitor->shard));
        monitor_read(self->monitor);
    }
    if (done < slices) return failure_raise(&swept);

    status ended = end_round(self);
    if (swept.code == STATUS_OK) failure_capture(&swept, ended);
    /* Buffers free themselves when idle. Only a rare, deep round is worth waiting for them. */
    bool deep = self->sweep.tally.bytes > self->bytes_at_start / DEEP_ROUND_DIVISOR;
    if (swept.code == STATUS_OK && (deep || self->sweep.goal.kind == ROUND_AT_ONCE))
        return headroom_shed_buffers(self->room);
    if (self->sweep.tally.bytes) alloc_purge();
    return failure_raise(&swept);
}

/* Someone else's memory use must never erase a model, so `drop` is bounded by the store's new
 * rows. A load does not count, nor do rows that come back from disk: it may be the neighbour who
 * sent them there. */
static double droppable_bytes(evictor *self, const bytes_to_free *to_free, double for_mem_util)
{
    row_growth total = monitor_growth(self->monitor);
    double grown = (double)MIN(total.added - self->grown_at_memory_round.added,
                               total.created - self->grown_at_memory_round.created);
    /* This binds only once the tables have all but stopped growing. */
    double growing = DROP_GROWTH_FACTOR * (double)monitor_growth_per_step(self->monitor).created *
                     (double)(steps_ended(self) - self->step_of_memory_round);
    self->grown_at_memory_round = total;
    self->step_of_memory_round = steps_ended(self);
    return fmin(grown, fmax(for_mem_util, fmin((double)to_free->own_shortfall, growing)));
}

/* The bytes that the disk tier's index gains when that many bytes of rows are to be freed. */
static double index_growth(const memory_monitor *monitor, double freed)
{
    row_holdings held = monitor_holdings(monitor);
    disk_usage disk = shard_disk_usage(monitor->shard);
    double per_byte =
        LOCATOR_BYTES_PER_ROW * (double)held.spilled_rows / (double)MAX(held.evictable, 1);
    double room = (double)index_share((size_t)monitor_budget(monitor)) -
                  (double)(disk.memory_bytes - disk.in_flight_bytes);
    return CLAMP(freed * per_byte / (1 - per_byte), 0, fmax(room, 0));
}

static void set_memory_goal(evictor *self, const rank_record *own, round_goal *goal)
{
    const bytes_to_free *to_free = &self->to_free[own_place(self)];
    row_growth total = monitor_growth(self->monitor);
    explain_shortfall(&self->log, own, to_free,
                      (int64_t)(total.loaded - self->grown_at_memory_round.loaded));
    const round_goal *last = &self->sweep.goal;
    goal->bytes.leave = share_owed(self) * last->bytes.leave;
    goal->bytes.drop = share_owed(self) * last->bytes.drop;
    goal->drop_is_enough = last->drop_is_enough;
    if (!to_free->for_free_mem && !to_free->for_mem_util) return;

    /* The bytes to free were computed when the check was posted, so subtract what has been freed
     * since. FREE_MEM's forecast already covers the growth since, but MEM_UTIL's does not. */
    double freed = (double)(freed_so_far(self) - self->freed_when_posted);
    double grown = (double)(total.added - self->added_when_posted);
    double for_mem_util = to_free->for_mem_util ? (double)to_free->for_mem_util + grown - freed : 0;
    for_mem_util -= for_mem_util / SLAB_SLACK_DIVISOR;
    double net = fmax((double)to_free->for_free_mem - freed, for_mem_util);
    double gross = net + index_growth(self->monitor, net);
    double wanted = fmax(gross, goal->bytes.leave);
    self->net_share = net > 0 ? net / gross : 1;
    double droppable =
        fmin(goal->bytes.drop + droppable_bytes(self, to_free, for_mem_util), wanted);
    goal->bytes.leave = wanted;
    goal->bytes.drop = droppable;
    /* In steady growth the two differ only by noise, which must not fill a `drop` table's disk. */
    int64_t noise = to_free->for_free_mem > to_free->for_mem_util ? to_free->past_below : 0;
    goal->drop_is_enough =
        wanted * self->net_share - droppable <= (double)MAX(to_free->tolerance, noise);
}

static status start_round(evictor *self, const decision *made, const check_records *records)
{
    memory_monitor *monitor = self->monitor;
    uint64_t step = steps_ended(self);
    for (uint32_t t = 0; t < records->table_count; t++)
        self->most_rows[t] =
            self->keep_shares[t] < 1
                ? (uint64_t)llround((double)self->most_rows[t] * self->keep_shares[t])
                : UINT64_MAX;
    round_goal goal = {.kind = made->triggers & TRIGGER_MANUAL ? ROUND_AT_ONCE : ROUND_PACED,
                       .triggers = made->triggers,
                       .at = {(uint32_t)step, made->second},
                       .spread = made->spread,
                       .most_rows = self->most_rows,
                       .min_rows = monitor->min_rows};
    min_free kept = min_free_bytes(monitor, false);
    goal.free_bytes = MAX(reading_free(&monitor->reading) - kept.code - kept.disk, 1);
    set_memory_goal(self, &records->ranks[own_place(self)], &goal);

    bool takes_over = self->active;
    failure ended;
    failure_capture(&ended, takes_over ? end_round(self) : STATUS_OK);
    self->active = true;
    if (!takes_over) self->slack_before = monitor_holdings(monitor).slack;
    self->bytes_at_start = (uint64_t)monitor_holdings(monitor).evictable;
    self->emergencies_at_start = self->room->freed_in_emergencies;
    int cause_rank =
        made->cause_rank < 0 ? -1 : made->cause_rank + (int)(self->comm->rank - own_place(self));
    history_add(&self->room->history, made->triggers, cause_rank, step)->end_step +=
        made->spread - 1;
    explain_start(&self->log, made, records, self->keep_shares);
    TRY(round_begin(&self->sweep, &goal, takes_over));
    return failure_raise(&ended);
}

/* ---- The check ---- */

static void record_debts(const evictor *self, uint32_t table_scale, rank_record *rank,
                         table_record *tables)
{
    const row_shard *shard = self->monitor->shard;
    for (uint32_t t = 0; self->active && t < shard_table_count(shard); t++) {
        table_usage table = shard_table_usage(shard, t);
        uint64_t owed = round_owed_rows(&self->sweep, t);
        tables[t].owed_rows = (int64_t)(owed * table_scale);
        if (owed) rank->owed_bytes += (int64_t)(table.row_bytes / table.rows * owed);
    }
    double for_memory =
        share_owed(self) * fmin(self->sweep.goal.bytes.leave, (double)self->bytes_at_start);
    rank->owed_bytes = MAX(rank->owed_bytes, (int64_t)(for_memory * self->net_share));
    /* While it runs, a round fills a second write buffer, and leaves the slabs some room. */
    if (self->active)
        rank->store_bytes -= (int64_t)shard_disk_usage(shard).in_flight_bytes +
                             MAX(monitor_holdings(self->monitor).slack - self->slack_before, 0);
    rank->has_failed = self->failed.code != STATUS_OK;
}

static status post_check(evictor *self)
{
    TRY(failure_raise(&self->comm->broken));
    const row_shard *shard = self->monitor->shard;
    size_t bytes = records_bytes(voters(self), shard_table_count(shard));
    memset(self->reduced.data, 0, bytes);
    check_records records = records_of(self);
    rank_record *own = &records.ranks[own_place(self)];
    record_fill(self->monitor, self->comm->ranks / voters(self), own, records.tables);
    record_debts(self, self->comm->ranks / voters(self), own, records.tables);
    for (uint32_t t = 0; t < shard_table_count(shard); t++)
        self->most_rows[t] = shard_table_usage(shard, t).rows;

    own->readiness = self->readiness;
    self->checks++;
    self->pending = true;
    self->posted_step = steps_ended(self);
    self->added_when_posted = monitor_growth(self->monitor).added;
    self->freed_when_posted = freed_so_far(self);
    if (self->monitor->policy->local) return STATUS_OK;
    return comm_start_sum(self->comm, CHANNEL_CHECK, self->reduced.data, bytes / sizeof(int64_t));
}

/* Each rank keeps its part of `min_rows`, or all its rows and an equal part of what is lacking. */
static void share_min_rows(evictor *self, const check_records *records)
{
    for (uint32_t t = 0; t < records->table_count; t++) {
        uint64_t least = self->monitor->tables[t].min_rows, own = self->most_rows[t];
        uint64_t all = (uint64_t)records->tables[t].rows;
        self->monitor->min_rows[t] = all > least
                                         ? (uint64_t)(((__uint128_t)own * least + all - 1) / all)
                                         : own + divide_up(least - all, MAX(self->comm->ranks, 1));
    }
}

/* A probation changes when the table's ID_COUNT fires, and so what all tables forget. */
static void set_probations(evictor *self, const check_records *records, const pool_sums *pool)
{
    const memory_monitor *monitor = self->monitor;
    bool is_full = memory_is_full(monitor->policy, &records->ranks[own_place(self)], pool);
    bool forgets = false;
    for (uint32_t t = 0; t < records->table_count; t++)
        forgets |= policy_forgets(&monitor->tables[t], &monitor->tables[t].expire);
    for (uint32_t t = 0; t < records->table_count; t++) {
        const table_policy *table = &monitor->tables[t];
        bool may = table->order_is_auto && table->action == ACTION_SPILL &&
                   !(table->rows_above && forgets);
        shard_set_probation(monitor->shard, t,
                            may && (is_full || count_is_full(table, &records->tables[t])));
    }
}

static status conclude_check(evictor *self, bool manual, bool *round_started)
{
    self->pending = false;
    if (!self->monitor->policy->local) TRY(comm_wait(self->comm, CHANNEL_CHECK));
    check_records records = records_of(self);
    self->least_readiness = INT64_MAX;
    for (uint32_t r = 0; r < records.rank_count; r++)
        self->least_readiness = MIN(self->least_readiness, records.ranks[r].readiness);
    const eviction_policy *policy = self->monitor->policy;
    uint64_t horizon = manual ? 0 : self->next_check - self->posted_step + policy->check_lag;
    check_context context = {policy, self->monitor->tables, self->posted_step, horizon, manual};
    decision made = decide(&context, &records, self->to_free, self->keep_shares);
    moment *now = self->monitor->now;
    now->second = MAX(now->second, made.second);
    share_min_rows(self, &records);
    const pool_sums *pool = &self->to_free[self->to_free[own_place(self)].first_of_pool].pool;
    self->room->peak_of_others = pool->peak - records.ranks[own_place(self)].peak_bytes;
    set_probations(self, &records, pool);
    self->failure_is_due = made.reports_failure;
    *round_started = made.triggers != 0;
    return made.triggers ? start_round(self, &made, &records) : STATUS_OK;
}

/* Does the round's work even after `result` is a failure, and returns the first. */
static status go_on(evictor *self, status result, bool to_the_end, double started)
{
    failure first;
    failure_capture(&first, result);
    bool in_round = self->active;
    if (in_round) {
        result = advance_round(self, to_the_end);
        if (first.code == STATUS_OK) failure_capture(&first, result);
    }
    double now = monotonic_seconds();
    self->room->history.seconds += now - started;
    if (in_round) {
        round_report *report = latest_report(self);
        report->duration = now - report->started;
        report->seconds_at_work += now - fmax(started, report->started);
    }
    return failure_raise(&first);
}

static status hold_failure(evictor *self, status result)
{
    if (result == STATUS_OK || voters(self) == 1 || comm_is_broken(self->comm)) return result;
    failure_capture(&self->failed, result);
    if (log_is_due(&self->failures))
        log_line(LOG_WARNING,
                 "rank %u, step %" PRIu64 ": a round has failed, which `step` will report on all "
                 "ranks after the next check: %s",
                 self->comm->rank, steps_ended(self), self->failed.message);
    return STATUS_OK;
}

status evictor_step(evictor *self, bool *round_started)
{
    const eviction_policy *policy = self->monitor->policy;
    uint64_t step = steps_ended(self);
    *round_started = false;
    monitor_note_step(self->monitor);
    if (!policy->local) TRY(failure_raise(&self->comm->broken));
    bool checks = step == self->next_check;
    if (!checks && !self->pending && !self->active) return STATUS_OK;

    double started = monotonic_seconds();
    if (checks) self->next_check = next_check_after(policy, self->opened_step, step);
    status result = checks ? post_check(self) : STATUS_OK;
    if (step % policy->check_interval == 0) monitor_mark_rates(self->monitor);
    if (result == STATUS_OK && self->pending && step == self->posted_step + policy->check_lag)
        result = conclude_check(self, false, round_started);
    return hold_failure(self, go_on(self, result, false, started));
}

bool evictor_may_work_ahead(const evictor *self)
{
    const memory_monitor *monitor = self->monitor;
    if (!shard_uses_disk(monitor->shard) || shard_has_upper_cache(monitor->shard)) return false;
    for (uint32_t t = 0; t < shard_table_count(monitor->shard); t++)
        if (monitor->tables[t].rows_above) return false;
    return true;
}

void evictor_work_ahead(evictor *self)
{
    if (!self->active || !round_only_spills(&self->sweep)) return;
    const round_report *report = latest_report(self);
    (void)round_advance(&self->sweep, slices_due(report, steps_ended(self) + 1), slices_in(report));
    update_report(self);
}

status evictor_finish(evictor *self)
{
    double started = monotonic_seconds();
    bool round_started;
    status result = self->pending ? conclude_check(self, false, &round_started) : STATUS_OK;
    /* The caller is collective, and so shares any failure that is still there. */
    self->failure_is_due = false;
    self->failed.code = STATUS_OK;
    return go_on(self, result, true, started);
}

status evictor_abandon(evictor *self)
{
    TRY(comm_wait(self->comm, CHANNEL_CHECK));
    self->pending = false;
    self->failed.code = STATUS_OK;
    /* The rows are about to go, so the round's rules no longer matter. */
    if (self->active) (void)end_round(self);
    return STATUS_OK;
}

status evictor_evict(evictor *self)
{
    double started = monotonic_seconds();
    bool round_started;
    self->monitor->engine_bytes(self->monitor->engine, true);
    monitor_read(self->monitor);
    status result = post_check(self);
    if (result == STATUS_OK) result = conclude_check(self, true, &round_started);
    bool has_round = self->active;
    failure outcome;
    failure_capture(&outcome, go_on(self, result, true, started));
    if (outcome.code == STATUS_OK) shard_settle(self->monitor->shard);
    if (has_round) explain_end(&self->log, &self->sweep);
    return failure_raise(&outcome);
}
