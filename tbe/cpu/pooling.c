/* Writing a call's output from rows that have been found. */
#include "tbe/cpu/forward.h"

void forward_write(const forward_job *job, const feature_piece *ids, const row_view *rows,
                   const uint32_t *slots)
{
    const call_plan *plan = &job->batch->plan;
    const cpu_kernels *kernels = job->parts->kernels;
    const float *weights = job->input->weights;
    size_t f = (size_t)(ids->feature - plan->features), dim = rows->shape.dim;
    const int64_t *offsets = job->input->offsets + f * plan->samples;
    if (ids->feature->pool == POOLING_NONE) {
        kernels->gather(rows, slots, weights ? weights + ids->first_id : NULL, ids->id_count,
                        job->output->rows[f] + (ids->first_id - (size_t)offsets[0]) * dim);
        return;
    }
    offsets += ids->first_bag;
    int64_t ends[] = {(int64_t)ids->first_id, (int64_t)(ids->first_id + ids->id_count)};
    bool is_part = ends[0] > offsets[0] || ends[1] < offsets[ids->bag_count];
    bool mean = ids->feature->pool == POOLING_MEAN;
    /* Offsets count from the start of the input, so shift the slots to match. */
    uintptr_t shifted = (uintptr_t)slots - ids->first_id * sizeof *slots;
    bag_list bags = {.slots = (const uint32_t *)shifted, // NOLINT(*-int-to-ptr)
                     .weights = weights,
                     .offsets = is_part ? ends : offsets,
                     .count = ids->bag_count,
                     .mean = mean && !is_part,
                     .adds = ends[0] > offsets[0]};
    float *out = job->output->pooled + ids->first_bag * plan->pooled_width + ids->feature->column;
    kernels->pool(rows, &bags, out, plan->pooled_width);
    if (mean && is_part && ends[1] == offsets[1])
        kernels->pack(out, 0, 1, dim, 1 / (float)(offsets[1] - offsets[0]), out);
}

typedef struct pooling_job {
    const forward_job *call;
    const plan_feature *feature;
    const row_view *rows;
    const uint32_t *slots; /* by the feature's ids */
} pooling_job;

static status pool_piece(void *context, size_t piece, unsigned worker)
{
    (void)worker;
    const pooling_job *job = context;
    const forward_job *call = job->call;
    const plan_feature *feature = job->feature;
    size_t items = feature->pool == POOLING_NONE ? feature->id_count : feature->bag_count;
    size_t first = piece_start(items, piece, call->split.pieces);
    size_t count = piece_start(items, piece + 1, call->split.pieces) - first;
    if (!count) return STATUS_OK;

    feature_piece ids = {feature, feature->first_id + first, count, feature->first_bag + first,
                         count};
    if (feature->pool != POOLING_NONE) {
        const call_plan *plan = &call->batch->plan;
        const int64_t *offsets = call->input->offsets +
                                 (size_t)(feature - plan->features) * plan->samples + ids.first_bag;
        ids.first_id = MAX((size_t)offsets[0], feature->first_id);
        ids.id_count =
            MIN((size_t)offsets[count], feature->first_id + feature->id_count) - ids.first_id;
    }
    forward_write(call, &ids, job->rows, job->slots + (ids.first_id - feature->first_id));
    return STATUS_OK;
}

void forward_pool(const forward_job *job, uint32_t t, worker_scratch *worker, const row_view *rows,
                  const uint32_t *rows_by_hash)
{
    const batch_table *part = &job->batch->tables[t];
    uint32_t *slots = worker->slots.data;
    const uint32_t *places = part->asked.places;
    for (size_t i = 0, total = part->asked.total; i < total; i++)
        slots[i] = rows_by_hash[places[i]];
    FOR_FEATURES_OF (feature, &job->batch->plan, t) {
        pooling_job pieces = {job, feature, rows, slots + feature->table_start};
        (void)pool_run(job->split.by_piece, job->split.pieces, pool_piece, &pieces);
    }
    if (job->training && job->batch->weighted)
        job->parts->kernels->gather(rows, rows_by_hash, NULL, part->asked.count, part->seen.data);
}
