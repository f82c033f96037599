/* A row outside memory: in a write buffer or on disk. Little-endian.
 *
 *     | flags | last step | last second | count | score | rowwise | weights ... | state ... |
 *     0       4           8             12      16      20        24
 *
 * The weights are padded to 4 bytes. A row without a vector ends after the header. */
#pragma once

#include "kvstore/row/half.h"

enum {
    RECORD_HAS_VECTOR = 1,
    RECORD_RESIDENT = 2 /* the row stayed in memory. A run keeps this in a bitmap instead */
};

typedef struct row_record {
    uint32_t flags;
    row_usage usage;
    float rowwise;
} row_record;

enum { MAX_RECORD_BYTES = sizeof(row_record) + 3 * ROW_MAX_DIM * sizeof(float) };

static inline size_t record_size(const row_shape *shape, bool has_vector)
{
    return sizeof(row_record) +
           (has_vector ? shape_weight_bytes(shape) + shape_state_bytes(shape) : 0);
}

/* NULL for a row without a vector. */
static inline const char *record_weights(const row_record *record)
{
    return record->flags & RECORD_HAS_VECTOR ? (const char *)(record + 1) : NULL;
}

/* Whether stored bytes, at any alignment, are a record of this shape. */
bool record_is_valid(const row_shape *shape, const void *bytes, size_t size);

/* What a round forgets, by the clock at which it began. */
typedef struct expiry_rule {
    expiry limits;
    decay_rule decay;
    moment at;
} expiry_rule;

SHARED_INLINE bool norm_is_below(const row_shape *shape, const void *weights, double limit)
{
    double remaining = limit * limit;
    for (size_t i = 0; i < shape->dim && remaining > 0; i++) {
        double weight = weight_at(weights, shape->type, i);
        remaining -= weight * weight;
    }
    return remaining > 0;
}

/* A row that was written without a count has a `ttl`, or else a `half_life`, in which to earn one.
 * The time of the write is not kept, so that runs from the row's last use. */
SHARED_INLINE bool count_is_unknown(const expiry_rule *rule, const row_usage *usage)
{
    double time_to_earn = rule->limits.ttl > 0 ? rule->limits.ttl : rule->decay.half_life;
    return usage_lacks_count(usage) &&
           (time_to_earn == 0 || usage_age(usage, rule->decay.unit, rule->at) <= time_to_earn);
}

/* `weights` is NULL for an id that has no vector yet, to which only the other conditions apply. */
SHARED_INLINE bool rule_expires(const expiry_rule *rule, const row_shape *shape,
                                const row_usage *usage, const void *weights)
{
    const expiry *limits = &rule->limits;
    if (limits->ttl > 0 && usage_age(usage, rule->decay.unit, rule->at) <= limits->ttl)
        return false;
    if (limits->min_count > 0 &&
        (count_is_unknown(rule, usage) ||
         usage_count(usage) * usage_decay(usage, &rule->decay, rule->at) >= limits->min_count))
        return false;
    if (weights && limits->min_l2 > 0) return norm_is_below(shape, weights, limits->min_l2);
    return limits->ttl > 0 || limits->min_count > 0;
}

/* A row that was used after the round began is not the round's to judge. */
static inline bool row_has_expired(const expiry_rule *rule, const row_shape *shape,
                                   const row_usage *usage, const void *weights)
{
    return usage->last.step <= rule->at.step && rule_expires(rule, shape, usage, weights);
}
