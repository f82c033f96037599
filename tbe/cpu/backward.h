/* The backward pass on the CPU: gradients are grouped by row, in input order, and each row is
 * updated once. All that can fail comes before the first write. */
#pragma once

#include "tbe/cpu/backward_job.h"

/* Checks the gradients, lists the tables, and takes all the memory that the rest needs. The caller
 * frees job->tables. */
status backward_prepare(backward_job *job);

/* Updates this rank's rows: from the routed rows if there are any, or else from the gradients. */
void backward_update(backward_job *job);

/* Does nothing if gradient->weight_grads is NULL. */
void write_weight_grads(const cpu_kernels *kernels, const open_batch *batch,
                        const ebb_gradient *gradient, float scale);
