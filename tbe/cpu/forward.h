/* The forward pass on the CPU: from a batch's ids to its output. */
#pragma once

#include "tbe/cpu/workspace.h"
#include "tbe/store/parts.h"

typedef struct forward_job {
    const row_parts *parts;
    open_batch *batch;
    workspace *work;
    const ebb_input *input;
    const ebb_output *output;
    bool training; /* a forward, not a lookup */
    work_split split;
} forward_job;

/* Checks the call, and takes all the memory that its input alone decides. */
status forward_prepare(forward_job *job);

/* The whole of a training call, on this rank's own rows. */
status forward_locally(forward_job *job);

/* Where a feature's output goes. In both, slots[0] is that of the input's id `first_id`. The bags'
 * count is the caller's to set. */
void forward_gather(const forward_job *job, const plan_feature *feature, const row_view *rows,
                    const uint32_t *slots, size_t first_id, size_t count);
bag_list forward_bags(const forward_job *job, const plan_feature *feature, const uint32_t *slots,
                      size_t first_id, size_t first_bag);

static inline float *forward_bag_output(const forward_job *job, const plan_feature *feature,
                                        size_t bag)
{
    return job->output->pooled + bag * job->batch->plan.pooled_width + feature->column;
}

/* The steps that a routed call shares with a local one. `t` is a table of the plan. */

/* Fills the part's `asked`, and its `scores` if the input has any. */
status forward_deduplicate(const forward_job *job, uint32_t t, worker_scratch *worker);

/* Writes the table's features' output. Asked hash i has its row in rows_by_hash[i] of `rows`. */
void forward_pool(const forward_job *job, uint32_t t, worker_scratch *worker, const row_view *rows,
                  const uint32_t *rows_by_hash);

/* The distinct hashes of the ids of the plan's table `t`. */
status id_set_of_table(id_set *set, const call_plan *plan, uint32_t t, const uint64_t *ids,
                       buffer *cells);
