/* The decision that follows a check: a pure function of the reduced records and the step, so that
 * every rank comes to the same one. */
#pragma once

#include "eviction/check_record.h"
#include "eviction/policy.h"

typedef struct check_context {
    const eviction_policy *policy;
    const table_policy *tables;
    uint64_t step;          /* at which the records were taken */
    uint32_t last_interval; /* as the previous decision gave it; 1 at a cold start */
    bool manual;
    uint64_t round_steps_left; /* of the running round */
    uint64_t planned_check;    /* as the previous decision gave it; 0 at a cold start */
} check_context;

/* The same on every rank. */
typedef struct decision {
    uint32_t triggers; /* 0: no round */
    int cause_rank;    /* the first that is short of memory, or -1 */
    uint32_t spread;
    uint32_t second;
    uint32_t interval;
    /* The forecast is for the time until the planned check. While memory is nearly short, there are
     * checks before it, which fire only if something unforeseen has happened. */
    uint64_t planned_check, next_check;
    bool reports_failure; /* some rank's round has failed */
} decision;

/* One rank's part in the round. */
typedef struct rank_duty {
    int64_t for_free_mem; /* bytes to free */
    int64_t for_mem_util;
    int64_t own_shortfall; /* as much of for_free_mem as the store's own growth can explain */
    int64_t past_below;    /* as much of it as only lifts free memory from `below` to `target` */
    int64_t tolerance;     /* by which those may be missed */

    /* Sums over the ranks that share this one's memory. */
    uint32_t first_of_pool;
    int64_t pool_free, pool_peak, pool_growth, pool_burst, pool_owed, pool_evictable, pool_target;
} rank_duty;

/* Fills a duty for each rank, and for each table the share of its rows that ID_COUNT lets stay. */
decision decide(const check_context *context, const check_records *records, rank_duty *duties,
                double *keep_shares);

/* The step of the first check after opening at `step`. */
uint64_t first_check_after(const eviction_policy *policy, uint64_t step);

/* A trigger's levels in bytes. The target is never on the wrong side of the threshold. */
typedef struct levels {
    int64_t threshold, target;
} levels;

levels free_mem_levels(const eviction_policy *policy, int64_t total);
levels mem_util_levels(const eviction_policy *policy, int64_t share);
