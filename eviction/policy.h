/* The eviction settings, with every default filled in. */
#pragma once

#include "kvstore/row/row.h"

#include <stdio.h>

/* The same bits as the public EBB_TRIGGER_ values. */
enum {
    TRIGGER_FREE_MEM = 1,
    TRIGGER_MEM_UTIL = 2,
    TRIGGER_ID_COUNT = 4,
    TRIGGER_ITERATION = 8,
    TRIGGER_MANUAL = 16,
    TRIGGER_KINDS = 5
};

static inline const char *trigger_name(int bit_index)
{
    static const char *const names[TRIGGER_KINDS] = {"FREE_MEM", "MEM_UTIL", "ID_COUNT",
                                                     "ITERATION", "MANUAL"};
    return names[bit_index];
}

typedef struct trigger_list {
    char chars[64];
} trigger_list;

/* Such as "FREE_MEM+ITERATION". */
static inline trigger_list trigger_names(uint32_t triggers)
{
    trigger_list names = {""};
    for (int bit = 0, length = 0; bit < TRIGGER_KINDS; bit++)
        if (triggers >> bit & 1)
            length += snprintf(names.chars + length, sizeof names.chars - (size_t)length, "%s%s",
                               length ? "+" : "", trigger_name(bit));
    return names;
}

/* A size in bytes, or a fraction of some total. */
typedef struct amount {
    double value;
    bool is_fraction;
} amount;

static inline int64_t amount_bytes(amount size, int64_t total)
{
    return (int64_t)(size.is_fraction ? size.value * (double)total : size.value);
}

typedef struct memory_trigger {
    bool on;
    amount threshold; /* FREE_MEM's `below`, MEM_UTIL's `above` */
    amount target;
} memory_trigger;

typedef enum eviction_action { ACTION_SPILL, ACTION_DROP, ACTION_KEEP } eviction_action;

typedef struct table_policy {
    eviction_order order;
    eviction_action action;
    decay_rule decay;
    expiry expire;
    uint32_t expire_triggers; /* TRIGGER_ bits: the rounds that may forget rows. 0: all */
    uint32_t admit_after;
    uint64_t min_rows;   /* over all ranks: memory rounds leave this many */
    uint64_t rows_above; /* ID_COUNT, over all ranks. 0: off */
    uint64_t rows_target;
} table_policy;

static inline bool policy_forgets_in(const table_policy *policy, uint32_t triggers)
{
    return !policy->expire_triggers || (policy->expire_triggers & triggers);
}

/* Whether a round at any one moment expires the same rows under both. */
static inline bool policies_expire_alike(const table_policy *a, const table_policy *b)
{
    return a->expire.ttl == b->expire.ttl && a->expire.min_count == b->expire.min_count &&
           a->expire.min_l2 == b->expire.min_l2 && a->decay.unit == b->decay.unit &&
           a->decay.half_life == b->decay.half_life;
}

/* `expire.triggers` with no condition: its rounds drop down to ID_COUNT's target, and any other row
 * that leaves memory spills. */
static inline bool policy_drops_only_to_target(const table_policy *policy)
{
    return policy->expire_triggers && !expiry_is_set(&policy->expire) &&
           policy->action == ACTION_DROP && policy->rows_above;
}

typedef struct eviction_policy {
    uint32_t check_interval;
    uint32_t check_lag;
    uint32_t spread; /* 0: auto */
    bool local;      /* sync: local */
    memory_trigger free_mem;
    bool free_mem_is_regular; /* it gets no extra checks */
    memory_trigger mem_util;
    uint64_t iteration_every; /* 0: off */
} eviction_policy;
