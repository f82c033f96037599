/* When checks run, and the decision that follows one: a pure function of the reduced records and
 * the step, so that every rank comes to the same one. */
#pragma once

#include "eviction/check_record.h"
#include "eviction/policy.h"

/* The step of the first check after `step`, in a cold start that began at step `opened`. */
uint64_t next_check_after(const eviction_policy *policy, uint64_t opened, uint64_t step);

typedef struct check_context {
    const eviction_policy *policy;
    const table_policy *tables;
    uint64_t step;    /* at which the records were taken */
    uint64_t horizon; /* the steps from then until the next check's result */
    bool manual;
} check_context;

/* The same on every rank. */
typedef struct decision {
    uint32_t triggers; /* 0: no round */
    int cause_rank;    /* the first that is short of memory, or -1 */
    uint32_t spread;
    uint32_t second;
    bool reports_failure; /* some rank's round has failed */
} decision;

/* Sums over the ranks that share one memory. */
typedef struct pool_sums {
    int64_t free, peak, forecast, owed, evictable, target;
} pool_sums;

/* One rank's part in the round. */
typedef struct bytes_to_free {
    int64_t for_free_mem, for_mem_util;
    int64_t own_shortfall; /* as much of for_free_mem as the store's own growth can explain */
    int64_t past_below; /* as much of for_free_mem as lifts free memory from `below` to `target` */
    int64_t tolerance;  /* by which the goal may be missed */

    uint32_t first_of_pool; /* the rank whose `pool` has the sums */
    pool_sums pool;
} bytes_to_free;

/* Fills in `to_free` for each rank, and for each table the share of its rows that ID_COUNT lets
 * stay. */
decision decide(const check_context *context, const check_records *records, bytes_to_free *to_free,
                double *keep_shares);

/* Whether a rank, or a table, is so near a trigger's target that more rows will displace others. */
bool memory_is_full(const eviction_policy *policy, const rank_record *rank, const pool_sums *pool);
bool count_is_full(const table_policy *policy, const table_record *table);
