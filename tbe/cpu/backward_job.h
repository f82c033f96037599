/* One backward call on the CPU, and where its batches keep a table's parts. */
#pragma once

#include "tbe/batch/engine.h"
#include "tbe/cpu/workspace.h"

typedef struct backward_job {
    const row_parts *parts;
    workspace *work;
    backward_source *sources;
    size_t count;
    float scale;
    double *squares;    /* by config index. If set, each table's sums are measured, not applied */
    float *routed_rows; /* under routing: the rows that the batches' cells number */
    size_t grain;       /* of those numbers */
    update_norm *update_norms; /* by config index */
    work_split split;
    uint32_t *tables; /* config indexes of all that the batches use */
    uint32_t table_count;
} backward_job;

/* NULL if the batch does not use the table. */
static inline batch_table *part_of(const backward_source *source, uint32_t table)
{
    uint32_t t = source->batch->plan.place_of_table[table];
    return t == NOT_IN_PLAN ? NULL : &source->batch->tables[t];
}

static inline uint32_t place_of(const backward_source *source, uint32_t table)
{
    return source->batch->plan.place_of_table[table];
}

static inline const int64_t *offsets_of(const open_batch *batch, const plan_feature *feature)
{
    return (const int64_t *)batch->offsets.data +
           (size_t)(feature - batch->plan.features) * batch->plan.samples;
}

static inline const float *gradient_of(const open_batch *batch, const ebb_gradient *gradient,
                                       const plan_feature *feature)
{
    return feature->pool == POOLING_NONE ? gradient->rows[feature - batch->plan.features]
                                         : gradient->pooled + feature->column;
}

static inline size_t gradient_rows(const call_plan *plan, const plan_feature *feature)
{
    return feature->pool == POOLING_NONE || !feature->id_count ? feature->id_count : plan->samples;
}
