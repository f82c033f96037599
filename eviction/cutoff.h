/* Who leaves a table in a round: cut-offs on a key that orders its rows, set from a sample. */
#ifndef EVICTION_CUTOFF_H
#define EVICTION_CUTOFF_H

#include "eviction/policy.h"
#include "kvstore/memory/table.h"
#include "kvstore/row/half.h"
#include "kvstore/row/sweep_range.h"

/* Lower keys leave first. */
#define KEY_EXPIRED UINT64_C(0)
#define KEY_STAYS UINT64_MAX

typedef struct row_ranking {
    eviction_order order;
    expiry_rule rule;
    uint32_t last_step; /* a row used after this one stays */
} row_ranking;

/* Maps floats to integers of the same order. */
static inline uint32_t ordered_bits(float value)
{
    uint32_t bits = bits_of_float(value + 0.0F);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

static inline uint64_t eviction_key(const row_ranking *ranking, const row_set *set, uint32_t slot)
{
    const row_meta *meta = &row_set_meta(set)[slot];
    const expiry_rule *rule = &ranking->rule;
    if (meta->pinned || meta->usage.last.step > ranking->last_step) return KEY_STAYS;
    if (expiry_is_set(&rule->limits) &&
        rule_expires(rule, &set->shape, &meta->usage, row_set_weights(set, slot)))
        return KEY_EXPIRED;
    uint64_t worth = meta->usage.last.step;
    if (ranking->order != ORDER_LRU)
        worth = ordered_bits((ranking->order == ORDER_LFU ? meta->usage.count : meta->usage.score) *
                             usage_decay(&meta->usage, &rule->decay, rule->at));
    /* The hash's low half splits ties. The index, and so a round's pace, goes by its high half. */
    return CLAMP(worth << 32 | (uint32_t)meta->hash, KEY_EXPIRED + 1, KEY_STAYS - 1);
}

/* A sample gives the quota's cut-off only roughly. So rows under `surely` go, and rows between it
 * and `maybe` go while the sweep is behind its pace, which meets the quota almost exactly. */
typedef struct cutoff {
    uint64_t surely, maybe;
    uint64_t quota; /* besides the rows that expire */
    uint64_t taken;
} cutoff;

/* `progress` is the share of the sweep that lies before the row. */
static inline bool cutoff_take(cutoff *line, uint64_t key, double progress)
{
    bool goes = line->taken < line->quota && key < line->maybe &&
                (key < line->surely || (double)line->taken < progress * (double)line->quota);
    line->taken += goes;
    return goes;
}

/* Whichever is more: a number of rows, or a share of the table's bytes. Expired rows count. */
typedef struct demand {
    uint64_t rows;
    double byte_share;
} demand;

/* The rows that cutoffs_find looks at. */
sweep_range sample_range_of(const row_table *table);

/* Draws one sample, and sets a cut-off for each demand. The sample depends on hashes alone, never
 * on slots. `items` and `found` are scratch. */
status cutoffs_find(const row_table *table, const row_ranking *ranking, const demand *demands,
                    cutoff *cutoffs, size_t count, buffer *items, buffer *found);

#endif
