/* Two miniatures of a table's memory, which play a sample of its ids: one under LRU, and one with a
 * probation. Probation saves a fifth of the reads where popularity lasts, and can double them where
 * it is brief. So a table has one only while that miniature reads fewer rows.
 *
 * Each is set-associative, with a set's rows in the order of their last use. In the second, a set's
 * last way is the probation. */
#pragma once

#include "kvstore/base/budget.h"
#include "kvstore/row/row.h"

typedef struct miniature_row {
    uint32_t tag;
    uint32_t last_step; /* 0 in an empty way */
    float count;
} miniature_row;

/* Zero it to start. */
typedef struct miniatures {
    miniature_row plain[MINIATURE_SETS][MINIATURE_WAYS], guarded[MINIATURE_SETS][MINIATURE_WAYS];
    uint32_t plain_reads, guarded_reads;
    uint32_t table_rows;    /* that each stands for */
    uint32_t sampled_below; /* of a hash's low half */
    bool probation_wins;
} miniatures;

/* Sizes the sample for a table with that many rows in memory, MINIATURE_ROWS or more. */
void miniatures_scale(miniatures *self, uint32_t table_rows);

static inline bool miniatures_sample(const miniatures *self, uint64_t hash)
{
    return (uint32_t)hash < self->sampled_below;
}

/* Plays a use of a sampled row. `before` is its usage until now, or NULL for a new row. */
void miniatures_play(miniatures *self, uint64_t hash, const row_usage *before, uint32_t step);

/* The row that would be displaced next by one that needs no probation. */
typedef struct weakest_row {
    uint32_t idle_steps;
    float count;
} weakest_row;

/* The median of the sets. */
weakest_row miniatures_weakest(const miniatures *self, uint32_t step);

/* Whether a row that comes from disk with that usage needs no probation. */
static inline bool outranks(const row_usage *before, uint32_t step, weakest_row rival)
{
    return step - before->last.step <= rival.idle_steps / SOON_DIVISOR ||
           usage_count(before) >= rival.count;
}
