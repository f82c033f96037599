/* The backward pass on the CPU: gradients are grouped by row, in input order, and each row is
 * updated once. All that can fail comes before the first write. */
#ifndef TBE_CPU_BACKWARD_H
#define TBE_CPU_BACKWARD_H

#include "tbe/batch/batch.h"

/* One of the batches of a call. */
typedef struct backward_source {
    open_batch *batch;
    const ebb_gradient *gradient;
    uint32_t first_row; /* under routing: where its rows start in the exchange buffer */
} backward_source;

typedef struct backward_job {
    ebb_store *store;
    workspace *work;
    backward_source *sources;
    size_t count;
    float scale;
    work_split split;
    uint32_t *tables; /* config indexes of all that the batches use, by dim */
    uint32_t table_count;
} backward_job;

/* Checks the gradients, lists the tables, and takes all the memory that the rest needs. The caller
 * frees job->tables. */
status backward_prepare(backward_job *job);

/* The whole update, on this rank's own rows. */
void backward_locally(backward_job *job);

/* Under routing. Sums one batch's gradients for each asked row of a table, into `rows`; and updates
 * a table from the sums that the ranks sent, in `rows`. */
void backward_reduce(const backward_job *job, const backward_source *source, uint32_t table,
                     worker_scratch *worker, float *rows);
void backward_from_rows(const backward_job *job, uint32_t table, worker_scratch *worker,
                        const float *rows);

status gradient_check_arrays(const open_batch *batch, const ebb_gradient *gradient);

/* The first checks that the gradient has a place for what the second writes. */
status gradient_check_result(const open_batch *batch, const ebb_gradient *gradient);
void write_weight_grads(const ebb_store *store, const open_batch *batch,
                        const ebb_gradient *gradient, float scale);

#endif
