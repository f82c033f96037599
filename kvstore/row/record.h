/* A row outside memory: in a write buffer or on disk. Little-endian.
 *
 *     | flags | last step | last second | count | score | rowwise | weights ... | state ... |
 *     0       4           8             12      16      20        24
 *
 * The weights are padded to 4 bytes. A row without a vector ends after the header. */
#pragma once

#include "kvstore/row/row.h"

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

/* `weights` may be NULL. */
bool rule_expires(const expiry_rule *rule, const row_shape *shape, const row_usage *usage,
                  const void *weights);

/* A row that was used after the round began is not the round's to judge. */
static inline bool record_has_expired(const expiry_rule *rule, const row_shape *shape,
                                      const row_record *record)
{
    return record->usage.last.step <= rule->at.step &&
           rule_expires(rule, shape, &record->usage, record_weights(record));
}
