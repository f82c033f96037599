/* The forward pass on the CPU: from a batch's ids to its output. */
#pragma once

#include "tbe/cpu/prefetched_ids.h"
#include "tbe/cpu/workspace.h"
#include "tbe/store/parts.h"

typedef struct forward_job {
    const row_parts *parts;
    open_batch *batch;
    workspace *work;
    prefetched_ids *prefetched;
    const ebb_input *input;
    const ebb_output *output;
    bool training; /* a forward, not a lookup */
    work_split split;
} forward_job;

/* Checks and plans the call. */
status forward_prepare(forward_job *job);

/* Makes room for the plan's ids, and reserves the scratch to pool them. */
status forward_reserve(forward_job *job);

/* The whole of a training call, on this rank's own rows. */
status forward_locally(forward_job *job);

/* Some ids of one feature: whole bags, or a part of one. Unpooled ids need no bags. */
typedef struct feature_piece {
    const plan_feature *feature;
    size_t first_id, id_count; /* in the input */
    size_t first_bag, bag_count;
} feature_piece;

/* Writes a piece's output. `slots` go by its ids. A bag's parts must come in order, and then add up
 * as the whole would. */
void forward_write(const forward_job *job, const feature_piece *ids, const row_view *rows,
                   const uint32_t *slots);

/* The steps that a routed call shares with a local one. `t` is a table of the plan. */

/* Fills the part's `asked`, and its `scores` if the input has any. */
status forward_deduplicate(const forward_job *job, uint32_t t, worker_scratch *worker);

/* Pins a fetched batch, and makes room for its commit and for `more_bytes`. */
status forward_reserve_rows(const forward_job *job, size_t more_bytes);

/* Writes the table's features' output. Asked hash i has its row in rows_by_hash[i] of `rows`. */
void forward_pool(const forward_job *job, uint32_t t, worker_scratch *worker, const row_view *rows,
                  const uint32_t *rows_by_hash);

/* The distinct hashes of the ids of the plan's table `t`. */
status id_set_of_table(id_set *set, const call_plan *plan, uint32_t t, const uint64_t *ids,
                       buffer *cells);
