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
    TRIGGER_KINDS = 5,
    /* As one table sees a round: ID_COUNT has fired, but only for other tables. */
    TRIGGER_OTHER_COUNT = 32,
    TRIGGER_ANY = 63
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

/* A trigger's levels in bytes. The target is never on the wrong side of the threshold. */
typedef struct levels {
    int64_t threshold, target;
} levels;

typedef enum eviction_action { ACTION_SPILL, ACTION_DROP, ACTION_KEEP } eviction_action;

typedef struct table_policy {
    eviction_order order;
    bool order_is_auto; /* which is LRU, with a probation if the table spills */
    eviction_action action;
    decay_rule decay;
    expiry expire;
    uint32_t expire_triggers; /* as the config lists them, only to describe it. 0: all */
    uint32_t admit_after;
    uint64_t min_rows;   /* over all ranks: memory rounds leave this many */
    uint64_t rows_above; /* ID_COUNT, over all ranks. 0: off */
    uint64_t rows_target;

    /* What `action` and `expire.triggers` come to. The first three are sets of TRIGGER_ bits. */
    uint32_t expires_in; /* the rounds that apply `expire` */
    uint32_t counts_in;  /* those that cut it to `rows_target`, even if it is not over */
    uint32_t drops_in;   /* those in which the rows over `rows_target` are dropped */
    bool drops_for_memory;
} table_policy;

/* `expire` is the policy's own, or what one round applies of it. */
static inline bool policy_forgets(const table_policy *policy, const expiry *expire)
{
    return policy->action == ACTION_DROP || expiry_is_set(expire);
}

typedef struct eviction_policy {
    uint32_t check_interval;
    uint32_t check_lag;
    uint32_t spread; /* 0: auto */
    bool local;      /* sync: local */
    bool checks_in_cold_start;
    memory_trigger free_mem;
    memory_trigger mem_util;
    uint64_t iteration_every; /* 0: off */
} eviction_policy;

static inline levels free_mem_levels(const eviction_policy *policy, int64_t total)
{
    int64_t below = amount_bytes(policy->free_mem.threshold, total);
    return (levels){below, MAX(below, amount_bytes(policy->free_mem.target, total))};
}

static inline levels mem_util_levels(const eviction_policy *policy, int64_t share)
{
    int64_t above = amount_bytes(policy->mem_util.threshold, share);
    return (levels){above, MIN(above, amount_bytes(policy->mem_util.target, share))};
}
