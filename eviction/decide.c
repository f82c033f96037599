#include "eviction/decide.h"

/* A step does one removal's work for every IDS_PER_REMOVAL ids of its batch, which slows it by
 * about a tenth. */
enum { IDS_PER_REMOVAL = 40, MIN_REMOVALS_PER_STEP = 4096 };

enum { WATCH_INTERVAL = 10 };

/* A round frees at least this many times as fast as the store grows. */
static const double OUTPACE = 1.25;

levels free_mem_levels(const eviction_policy *policy, int64_t total)
{
    int64_t below = amount_bytes(policy->free_mem.threshold, total);
    return (levels){below, MAX(below, amount_bytes(policy->free_mem.target, total))};
}

levels mem_util_levels(const eviction_policy *policy, int64_t share)
{
    int64_t above = amount_bytes(policy->mem_util.threshold, share);
    return (levels){above, MIN(above, amount_bytes(policy->mem_util.target, share))};
}

/* `wanted`, unless its result would still be pending at the next regular check. */
static uint64_t land_check(const eviction_policy *policy, uint64_t step, uint64_t wanted)
{
    uint64_t regular = round_up(step + 1, policy->check_interval);
    return wanted + policy->check_lag < regular ? wanted : regular;
}

static bool has_extra_checks(const eviction_policy *policy)
{
    return (policy->free_mem.on && !policy->free_mem_is_regular) || policy->mem_util.on;
}

uint64_t first_check_after(const eviction_policy *policy, uint64_t step)
{
    return land_check(policy, step, step + (has_extra_checks(policy) ? 1 : policy->check_interval));
}

static int64_t burst_of(const rank_record *rank)
{
    return MAX(rank->growth_bytes, rank->burst_bytes);
}

/* Memory that is free even at the trainer's peak. Ranks in lockstep reach their peaks together. */
static double limit_at_peak(const rank_record *rank)
{
    return (double)rank->limit_free - (double)rank->peak_bytes;
}

static double pool_at_peak(const rank_duty *pool)
{
    return (double)(pool->pool_free - pool->pool_peak);
}

static void sum_pools(const eviction_policy *policy, const check_records *records,
                      rank_duty *duties)
{
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        /* Ranks of a host are mostly neighbours, which saves the search. */
        uint32_t first = r && rank[-1].pool == rank->pool ? duties[r - 1].first_of_pool : 0;
        while (records->ranks[first].pool != rank->pool) first++;
        duties[r] = (rank_duty){.first_of_pool = first, .pool_free = rank->shared_free};
        rank_duty *pool = &duties[first];
        pool->pool_free = MIN(pool->pool_free, rank->shared_free);
        pool->pool_peak += rank->peak_bytes;
        pool->pool_growth += rank->growth_bytes;
        pool->pool_burst += burst_of(rank);
        pool->pool_owed += rank->owed_bytes;
        pool->pool_evictable += rank->evictable_bytes;
        pool->pool_target = MAX(pool->pool_target, free_mem_levels(policy, rank->total).target);
    }
}

/* Half the time until free memory falls to `below`, but no less than a round's worth of growth. */
static double steps_until_short(double free_bytes, double growth, levels free_mem)
{
    if (growth <= 0) return INFINITY;
    return fmax((double)(free_mem.target - free_mem.threshold),
                (free_bytes - (double)free_mem.threshold) / 2) /
           growth;
}

static uint32_t choose_interval(const check_context *context, const check_records *records,
                                const rank_duty *duties)
{
    const eviction_policy *policy = context->policy;
    if (!has_extra_checks(policy)) return policy->check_interval;
    double steps = 2.0 * context->last_interval;
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        const rank_duty *pool = &duties[duties[r].first_of_pool];
        double growth = (double)rank->growth_bytes;
        if (policy->free_mem.on) {
            levels free_mem = free_mem_levels(policy, rank->total);
            steps = fmin(steps,
                         steps_until_short(limit_at_peak(rank), (double)burst_of(rank), free_mem));
            steps = fmin(steps,
                         steps_until_short(pool_at_peak(pool), (double)pool->pool_burst, free_mem));
        }
        if (policy->mem_util.on && growth > 0) {
            /* This trigger has no forecast, so aim just past the crossing. */
            levels util = mem_util_levels(policy, rank->share);
            double room = (double)(util.threshold - rank->store_bytes + rank->owed_bytes);
            steps =
                fmin(steps, fmax(room, (double)(util.threshold - util.target) / 4) / growth + 1);
        }
    }
    return (uint32_t)CLAMP(steps, policy->check_lag + 1.0, (double)policy->check_interval);
}

static bool is_nearly_short(const eviction_policy *policy, const check_records *records,
                            const rank_duty *duties)
{
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        if (fmin(limit_at_peak(rank), pool_at_peak(&duties[duties[r].first_of_pool])) <
            2.0 * (double)free_mem_levels(policy, rank->total).target)
            return true;
    }
    return false;
}

/* A burst or a neighbour would otherwise meet each rank's floor in a step of its own. */
static uint64_t choose_next_check(const check_context *context, const check_records *records,
                                  const rank_duty *duties, uint64_t planned)
{
    const eviction_policy *policy = context->policy;
    uint64_t sooner = context->step + MAX(WATCH_INTERVAL, policy->check_lag + 1);
    bool watches = policy->free_mem.on && !policy->free_mem_is_regular &&
                   sooner + policy->check_lag < planned && is_nearly_short(policy, records, duties);
    return watches ? sooner : planned;
}

static int64_t whole_bytes(double bytes)
{
    return (int64_t)CLAMP(bytes, 0, 0x1p62);
}

/* The running round counts in full, unless it is so slow that growth would come near the floor
 * first. */
static bool will_be_short(const check_context *context, double free_bytes, int64_t growth,
                          int64_t owed, double steps, levels free_mem)
{
    double forecast = (double)growth * steps, left = free_bytes - forecast;
    double in_time = (double)owed * fmin(steps / ((double)context->round_steps_left + 1), 1);
    return left + (double)owed < (double)free_mem.threshold ||
           (forecast > in_time && left + in_time < (double)free_mem.threshold * 3 / 4);
}

static bool free_mem_fires(const check_context *context, const rank_record *rank,
                           const rank_duty *pool, double steps)
{
    levels free_mem = free_mem_levels(context->policy, rank->total);
    return will_be_short(context, limit_at_peak(rank), rank->growth_bytes, rank->owed_bytes, steps,
                         free_mem) ||
           will_be_short(context, pool_at_peak(pool), pool->pool_growth, pool->pool_owed, steps,
                         free_mem);
}

/* Fills in what the rank must free if FREE_MEM fires. */
static void assess_free_mem(const eviction_policy *policy, const rank_record *rank,
                            const rank_duty *pool, double horizon, rank_duty *duty)
{
    levels free_mem = free_mem_levels(policy, rank->total);
    double own_forecast = (double)rank->growth_bytes * horizon;
    double limit_left = limit_at_peak(rank) - own_forecast;
    double pool_left = pool_at_peak(pool) - (double)pool->pool_growth * horizon;
    double portion =
        pool->pool_evictable ? (double)rank->evictable_bytes / (double)pool->pool_evictable : 1;
    double for_limit = (double)free_mem.target - limit_left;
    double for_pool = ((double)pool->pool_target - pool_left) * portion;
    double gap = (double)(free_mem.target - free_mem.threshold);

    duty->for_free_mem = whole_bytes(fmax(for_limit, for_pool));
    duty->past_below = whole_bytes(gap * (for_pool > for_limit ? portion : 1));
    duty->own_shortfall =
        whole_bytes(fmin((double)duty->for_free_mem, (double)duty->past_below + own_forecast));
}

static bool assess_mem_util(const eviction_policy *policy, const rank_record *rank, rank_duty *duty)
{
    levels util = mem_util_levels(policy, rank->share);
    duty->for_mem_util = MAX(rank->store_bytes - util.target, 0);
    return rank->store_bytes - rank->owed_bytes > util.threshold;
}

/* The most steps in which freeing this much still outpaces the growth. */
static double steps_to_outpace(double freed, int64_t growth)
{
    return growth > 0 && freed > 0 ? freed / (OUTPACE * (double)growth) : INFINITY;
}

static double decide_memory(const check_context *context, const check_records *records,
                            rank_duty *duties, decision *made)
{
    const eviction_policy *policy = context->policy;
    /* A whole interval even if the next check comes sooner, so that rounds are of a steady size. */
    uint64_t to_planned = made->planned_check - context->step;
    uint64_t steps = MAX(to_planned, made->interval);
    double horizon = context->manual ? 0 : (double)(steps + policy->check_lag);
    bool is_watching = context->step < context->planned_check;
    double firing_horizon = is_watching ? (double)(to_planned + policy->check_lag) : horizon;
    bool free_mem_is_due = !policy->free_mem_is_regular || context->manual ||
                           context->step % policy->check_interval == 0;
    double deadline = INFINITY;
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        rank_duty *duty = &duties[r];
        uint32_t fired = 0;
        const rank_duty *pool = &duties[duty->first_of_pool];
        if (policy->free_mem.on && free_mem_is_due) {
            assess_free_mem(policy, rank, pool, horizon, duty);
            if (free_mem_fires(context, rank, pool, firing_horizon)) fired |= TRIGGER_FREE_MEM;
        }
        if (policy->mem_util.on && assess_mem_util(policy, rank, duty)) fired |= TRIGGER_MEM_UTIL;
        if (!fired || context->manual) continue;
        made->triggers |= fired;
        if (made->cause_rank < 0) made->cause_rank = (int)r;
        int64_t freed = MAX(duty->for_free_mem, duty->for_mem_util);
        deadline = fmin(deadline, steps_to_outpace((double)freed, rank->growth_bytes));
    }
    /* Ranks that are not short top up, but only for a trigger that fired somewhere. */
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        rank_duty *duty = &duties[r];
        if (!(made->triggers & (TRIGGER_FREE_MEM | TRIGGER_MANUAL)))
            duty->for_free_mem = duty->own_shortfall = 0;
        if (!(made->triggers & (TRIGGER_MEM_UTIL | TRIGGER_MANUAL))) duty->for_mem_util = 0;
        duty->tolerance = (duty->for_free_mem > duty->for_mem_util
                               ? free_mem_levels(policy, rank->total).target
                               : mem_util_levels(policy, rank->share).target) /
                          50;
    }
    return deadline;
}

static double decide_counts(const check_context *context, const check_records *records,
                            double *keep_shares, decision *made)
{
    bool regular = context->step % context->policy->check_interval == 0;
    double deadline = INFINITY;
    for (uint32_t t = 0; t < records->table_count; t++) {
        const table_policy *policy = &context->tables[t];
        const table_record *table = &records->tables[t];
        keep_shares[t] = 1;
        if (!policy->rows_above || policy->action == ACTION_KEEP) continue;
        bool fires = !context->manual && regular &&
                     (uint64_t)(table->rows - table->owed_rows) > policy->rows_above;
        bool called_on = context->manual ||
                         (policy_drops_only_to_target(policy) &&
                          policy_forgets_in(policy, made->triggers & ~(uint32_t)TRIGGER_ID_COUNT));
        if (!fires && !(called_on && (uint64_t)table->rows > policy->rows_target)) continue;
        keep_shares[t] = (double)policy->rows_target / (double)table->rows;
        if (fires) made->triggers |= TRIGGER_ID_COUNT;
        double freed = (double)table->rows - (double)policy->rows_target;
        deadline = fmin(deadline, steps_to_outpace(freed, table->growth_rows));
    }
    return deadline;
}

/* The steps that the busiest rank needs, if each does a small share of a step's work. */
static double unhurried_spread(const check_records *records, const rank_duty *duties,
                               const double *keep_shares)
{
    double counted_rows = 0;
    for (uint32_t t = 0; t < records->table_count; t++)
        counted_rows += (double)records->tables[t].rows * (1 - keep_shares[t]);
    double steps = 1;
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        double bytes = (double)MAX(duties[r].for_free_mem, duties[r].for_mem_util);
        double share = rank->evictable_bytes ? fmin(bytes / (double)rank->evictable_bytes, 1) : 0;
        double removals = fmax(share * (double)rank->rows, counted_rows / records->rank_count);
        double pace = fmax((double)rank->ids_per_step / IDS_PER_REMOVAL, MIN_REMOVALS_PER_STEP);
        /* Sweeping past a row costs a fraction of a removal. */
        steps = fmax(steps, ceil((removals + (double)rank->rows / 12) / pace));
    }
    return steps;
}

decision decide(const check_context *context, const check_records *records, rank_duty *duties,
                double *keep_shares)
{
    const eviction_policy *policy = context->policy;
    decision made = {.triggers = context->manual ? TRIGGER_MANUAL : 0, .cause_rank = -1};
    for (uint32_t r = 0; r < records->rank_count; r++) {
        made.second = MAX(made.second, (uint32_t)records->ranks[r].second);
        made.reports_failure |= records->ranks[r].has_failed != 0;
    }

    sum_pools(policy, records, duties);
    made.interval = choose_interval(context, records, duties);
    made.planned_check = land_check(policy, context->step, context->step + made.interval);
    if (context->step < context->planned_check)
        made.planned_check = MIN(made.planned_check, context->planned_check);
    made.next_check = choose_next_check(context, records, duties, made.planned_check);

    double deadline = decide_memory(context, records, duties, &made);
    if (policy->iteration_every) {
        deadline = fmin(deadline, (double)policy->iteration_every);
        if (!context->manual && context->step % policy->iteration_every == 0)
            made.triggers |= TRIGGER_ITERATION;
    }
    deadline = fmin(deadline, decide_counts(context, records, keep_shares, &made));
    double automatic = fmin(unhurried_spread(records, duties, keep_shares), deadline);
    made.spread = policy->spread ? policy->spread : (uint32_t)CLAMP(automatic, 1, INT32_MAX);
    if (context->manual) made.spread = 1;
    return made;
}
