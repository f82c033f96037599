#include "eviction/decide.h"

uint64_t next_check_after(const eviction_policy *policy, uint64_t opened, uint64_t step)
{
    uint64_t regular = round_up(step + 1, policy->check_interval);
    /* In a cold start the gaps double. Only one check may be pending at a time. */
    uint64_t early = step + 1 + (step == opened ? 0 : MAX(step - opened, policy->check_lag));
    return policy->checks_in_cold_start && early + policy->check_lag < regular ? early : regular;
}

static int64_t forecast_of(const check_context *context, const rank_record *rank)
{
    int64_t most = rank->share / FORECAST_DIVISOR;
    return (int64_t)fmin((double)rank->growth_bytes * (double)context->horizon, (double)most);
}

/* Ranks in lockstep reach their peaks together. */
static void sum_pools(const check_context *context, const check_records *records,
                      bytes_to_free *to_free)
{
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        /* Ranks of a host are mostly neighbours, which saves the search. */
        uint32_t first = r && rank[-1].pool == rank->pool ? to_free[r - 1].first_of_pool : 0;
        while (records->ranks[first].pool != rank->pool) first++;
        to_free[r] = (bytes_to_free){.first_of_pool = first, .pool.free = rank->shared_free};
        pool_sums *pool = &to_free[first].pool;
        pool->free = MIN(pool->free, rank->shared_free);
        pool->peak += rank->peak_bytes;
        pool->forecast += forecast_of(context, rank);
        pool->owed += rank->owed_bytes;
        pool->evictable += rank->evictable_bytes;
        pool->target = MAX(pool->target, free_mem_levels(context->policy, rank->total).target);
    }
}

static int64_t whole_bytes(double bytes)
{
    return (int64_t)CLAMP(bytes, 0, 0x1p62);
}

/* Fills in what the rank must free in a FREE_MEM round, and returns whether it fires one. */
static bool assess_free_mem(const check_context *context, const rank_record *rank,
                            const pool_sums *pool, bytes_to_free *own)
{
    levels free_mem = free_mem_levels(context->policy, rank->total);
    double forecast = (double)forecast_of(context, rank);
    double limit_left = (double)rank->limit_free - (double)rank->peak_bytes - forecast;
    double pool_left = (double)(pool->free - pool->peak - pool->forecast);
    double portion = pool->evictable ? (double)rank->evictable_bytes / (double)pool->evictable : 1;
    double for_limit = (double)free_mem.target - limit_left;
    double for_pool = ((double)pool->target - pool_left) * portion;
    double gap = (double)(free_mem.target - free_mem.threshold);

    own->for_free_mem = whole_bytes(fmax(for_limit, for_pool));
    own->past_below = whole_bytes(gap * (for_pool > for_limit ? portion : 1));
    double droppable = fmin((double)own->past_below + forecast,
                            (double)rank->evictable_bytes * MOST_DROPPED_PERCENT / 100);
    own->own_shortfall = whole_bytes(fmin((double)own->for_free_mem, droppable));
    return fmin(limit_left + (double)rank->owed_bytes, pool_left + (double)pool->owed) <
           (double)free_mem.threshold;
}

/* The same for MEM_UTIL. */
static bool assess_mem_util(const eviction_policy *policy, const rank_record *rank,
                            bytes_to_free *own)
{
    levels util = mem_util_levels(policy, rank->share);
    own->for_mem_util = MAX(rank->store_bytes - util.target, 0);
    return rank->store_bytes - rank->owed_bytes > util.threshold;
}

/* The most steps in which freeing this much still outpaces the growth. */
static double steps_to_outpace(double freed, int64_t growth)
{
    return growth > 0 && freed > 0 ? 100 * freed / (OUTPACE_PERCENT * (double)growth) : INFINITY;
}

/* This and decide_counts return the most steps that the round may take. */
static double decide_memory(const check_context *context, const check_records *records,
                            bytes_to_free *to_free, decision *made)
{
    const eviction_policy *policy = context->policy;
    double deadline = INFINITY;
    sum_pools(context, records, to_free);
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        bytes_to_free *own = &to_free[r];
        const pool_sums *pool = &to_free[own->first_of_pool].pool;
        uint32_t fired = 0;
        if (policy->free_mem.on && assess_free_mem(context, rank, pool, own))
            fired |= TRIGGER_FREE_MEM;
        if (policy->mem_util.on && assess_mem_util(policy, rank, own)) fired |= TRIGGER_MEM_UTIL;
        if (!fired || context->manual) continue;
        made->triggers |= fired;
        if (made->cause_rank < 0) made->cause_rank = (int)r;
        int64_t freed = MAX(own->for_free_mem, own->for_mem_util);
        deadline = fmin(deadline, steps_to_outpace((double)freed, rank->growth_bytes));
    }
    /* Ranks that are not short top up, but only for a trigger that fired somewhere. */
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        bytes_to_free *own = &to_free[r];
        if (!(made->triggers & (TRIGGER_FREE_MEM | TRIGGER_MANUAL)))
            own->for_free_mem = own->own_shortfall = 0;
        if (!(made->triggers & (TRIGGER_MEM_UTIL | TRIGGER_MANUAL))) own->for_mem_util = 0;
        levels binding = own->for_free_mem > own->for_mem_util
                             ? free_mem_levels(policy, rank->total)
                             : mem_util_levels(policy, rank->share);
        own->tolerance = binding.target / TOLERANCE_DIVISOR;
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
        bool called_on = policy->counts_in & made->triggers;
        if (!fires && !(called_on && (uint64_t)table->rows > policy->rows_target)) continue;
        keep_shares[t] = (double)policy->rows_target / (double)table->rows;
        if (fires) made->triggers |= TRIGGER_ID_COUNT;
        double freed = (double)table->rows - (double)policy->rows_target;
        deadline = fmin(deadline, steps_to_outpace(freed, table->growth_rows));
    }
    return deadline;
}

/* The steps that the busiest rank needs, if each does a small share of a step's work. */
static double unhurried_spread(const check_records *records, const bytes_to_free *to_free,
                               const double *keep_shares)
{
    double counted_rows = 0;
    for (uint32_t t = 0; t < records->table_count; t++)
        counted_rows += (double)records->tables[t].rows * (1 - keep_shares[t]);
    double steps = 1;
    for (uint32_t r = 0; r < records->rank_count; r++) {
        const rank_record *rank = &records->ranks[r];
        double bytes = (double)MAX(to_free[r].for_free_mem, to_free[r].for_mem_util);
        double share = rank->evictable_bytes ? fmin(bytes / (double)rank->evictable_bytes, 1) : 0;
        double removals = fmax(share * (double)rank->rows, counted_rows / records->rank_count);
        double pace = fmax((double)rank->ids_per_step / IDS_PER_REMOVAL, LEAST_REMOVALS_PER_STEP);
        double work = removals + (double)rank->rows / ROWS_SWEPT_PER_REMOVAL;
        if (work > UNSPREAD_REMOVALS) steps = fmax(steps, ceil(work / pace));
    }
    return steps;
}

decision decide(const check_context *context, const check_records *records, bytes_to_free *to_free,
                double *keep_shares)
{
    const eviction_policy *policy = context->policy;
    decision made = {.triggers = context->manual ? TRIGGER_MANUAL : 0, .cause_rank = -1};
    for (uint32_t r = 0; r < records->rank_count; r++) {
        made.second = MAX(made.second, (uint32_t)records->ranks[r].second);
        made.reports_failure |= records->ranks[r].has_failed != 0;
    }

    double deadline = decide_memory(context, records, to_free, &made);
    if (policy->iteration_every) {
        deadline = fmin(deadline, (double)policy->iteration_every);
        if (!context->manual && context->step % policy->iteration_every == 0)
            made.triggers |= TRIGGER_ITERATION;
    }
    deadline = fmin(deadline, decide_counts(context, records, keep_shares, &made));
    double automatic = fmin(unhurried_spread(records, to_free, keep_shares), deadline);
    made.spread = policy->spread ? policy->spread : (uint32_t)CLAMP(automatic, 1, INT32_MAX);
    if (context->manual) made.spread = 1;
    return made;
}

bool memory_is_full(const eviction_policy *policy, const rank_record *rank, const pool_sums *pool)
{
    int64_t near = rank->evictable_bytes / FULL_DIVISOR;
    int64_t limit_left = rank->limit_free - rank->peak_bytes, pool_left = pool->free - pool->peak;
    return (policy->free_mem.on &&
            (limit_left < free_mem_levels(policy, rank->total).target + near ||
             pool_left < pool->target + pool->evictable / FULL_DIVISOR)) ||
           (policy->mem_util.on &&
            rank->store_bytes + near > mem_util_levels(policy, rank->share).target);
}

bool count_is_full(const table_policy *policy, const table_record *table)
{
    return policy->rows_above &&
           (uint64_t)(table->rows + table->rows / FULL_DIVISOR) > policy->rows_target;
}
