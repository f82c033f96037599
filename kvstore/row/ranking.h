/* The order in which a table's rows leave memory, as a key for each row. Host and device share
 * this. */
#pragma once

#include "kvstore/row/half.h"
#include "kvstore/row/record.h"
#include "kvstore/row/sweep_range.h"

/* Lower keys leave first. */
#define KEY_EXPIRED UINT64_C(0)
#define KEY_STAYS UINT64_MAX

typedef struct row_ranking {
    eviction_order order;
    expiry_rule rule;
    uint32_t last_step; /* a row that was used after this step stays */
    /* Unless it is 0: a row whose step is later still was written so, and counts as the oldest. */
    uint32_t newest_step;
} row_ranking;

/* What a sweep visits next in one table. It evicts no row there whose key is above the highest. */
typedef struct sweep_slice {
    sweep_range range;
    row_ranking ranking;
    uint64_t highest_key;
} sweep_slice;

/* Maps floats to integers of the same order. */
SHARED_INLINE uint32_t ordered_bits(float value)
{
    uint32_t bits = bits_of_float(value + 0.0F);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

/* `weights` may be NULL. */
SHARED_INLINE uint64_t ranking_key(const row_ranking *ranking, const row_shape *shape,
                                   uint64_t hash, const row_usage *usage, const void *weights)
{
    const expiry_rule *rule = &ranking->rule;
    bool is_foreign = ranking->newest_step && usage->last.step > ranking->newest_step;
    if (usage->last.step > ranking->last_step && !is_foreign) return KEY_STAYS;
    if (!is_foreign && expiry_is_set(&rule->limits) && rule_expires(rule, shape, usage, weights))
        return KEY_EXPIRED;
    uint64_t worth = is_foreign ? 0 : usage->last.step;
    if (ranking->order != ORDER_LRU)
        worth = ordered_bits((ranking->order == ORDER_LFU ? usage_count(usage) : usage->score) *
                             usage_decay(usage, &rule->decay, rule->at));
    /* The hash's low half splits ties. The index, and so a round's pace, goes by its high half. */
    uint32_t tie = (uint32_t)hash;
    if (ranking->order == ORDER_LFU) tie = (tie & ~1U) | count_is_unknown(rule, usage);
    return CLAMP(worth << 32 | tie, KEY_EXPIRED + 1, KEY_STAYS - 1);
}

/* Whether a key ranks its row by a count that is unknown. Such a row may spill, but not be dropped.
 */
SHARED_INLINE bool key_lacks_count(const row_ranking *ranking, uint64_t key)
{
    return ranking->order == ORDER_LFU && key & 1;
}
