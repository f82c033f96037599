/* The backward pass on the CPU: gradients are grouped by row, in input order, and each row is
 * updated once. All that can fail comes before the first write. */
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

/* Checks the gradients, lists the tables, and takes all the memory that the rest needs. The caller
 * frees job->tables. */
status backward_prepare(backward_job *job);

/* Under routing: sums one batch's gradients for each asked row of a table, into the routed rows. */
void backward_reduce(const backward_job *job, const backward_source *source, uint32_t table,
                     worker_scratch *worker);

/* Updates this rank's rows: from the routed rows if there are any, or else from the gradients. */
void backward_update(backward_job *job);

/* Does nothing if gradient->weight_grads is NULL. */
void write_weight_grads(const cpu_kernels *kernels, const open_batch *batch,
                        const ebb_gradient *gradient, float scale);
