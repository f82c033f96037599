/* Groups a table's gradients by row, in input order, with a counting sort. Nothing here can fail:
 * backward_prepare has reserved the scratch. */
#pragma once

#include "tbe/cpu/backward_job.h"

/* Under routing: sums one batch's gradients for each asked row, into the routed rows. */
void reduce_gradients(const backward_job *job, const backward_source *source, uint32_t table,
                      worker_scratch *worker);

/* The gradients of the table's `count` rows: the sums that ranks have sent or, without routing, the
 * batches' own. With several batches, `merged` has the group of each one's rows, end to end. */
gradient_groups group_gradients(const backward_job *job, uint32_t table, size_t count,
                                const uint32_t *merged, worker_scratch *worker);
