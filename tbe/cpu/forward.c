#include "tbe/cpu/forward.h"

#include "tbe/batch/resident.h"

static status keep_copy(buffer *copy, const void *bytes, size_t count)
{
    TRY(buffer_reserve(copy, count));
    if (count) memcpy(copy->data, bytes, count);
    return STATUS_OK;
}

static status keep_for_backward(const forward_job *job)
{
    const ebb_input *input = job->input;
    open_batch *batch = job->batch;
    TRY(plan_check_scores(&batch->plan, job->parts->catalog, input));
    TRY(check_finite(job->parts->kernels, STATUS_INVALID_ARGUMENT, "weights", input->weights,
                     input->num_ids));
    TRY(check_finite(job->parts->kernels, STATUS_INVALID_ARGUMENT, "scores", input->scores,
                     input->num_ids));
    if (input->no_touch) batch->plan.signature = hash_combine(batch->plan.signature, NOT_IN_PLAN);
    batch->weighted = input->weights != NULL;
    if (batch->weighted)
        TRY(keep_copy(&batch->weights, input->weights, input->num_ids * sizeof(float)));
    return keep_copy(&batch->offsets, input->offsets, input->num_offsets * sizeof(int64_t));
}

status forward_prepare(forward_job *job)
{
    call_plan *plan = &job->batch->plan;
    TRY(plan_features(plan, job->parts->catalog, job->input));
    TRY(plan_offsets(plan, job->input->offsets));
    TRY(plan_check_arrays(plan, "output", job->output->pooled, job->output->pooled_len,
                          (const float *const *)job->output->rows));
    if (job->training) TRY(keep_for_backward(job));
    job->split = split_work(job->parts->pool, plan->table_count, plan->id_count);
    if (!job->training && !job->parts->group->routed) return STATUS_OK;
    TRY(batch_allot_tables(job->batch));
    size_t most_ids = 0;
    for (uint32_t t = 0; t < plan->table_count; t++)
        most_ids = MAX(most_ids, plan->tables[t].id_count);
    return RESERVE_WORKERS(job->work, slots, most_ids * sizeof(uint32_t));
}

static status sum_scores(const forward_job *job, uint32_t t)
{
    batch_table *part = &job->batch->tables[t];
    TRY(buffer_reserve(&part->scores, part->asked.count * sizeof(float)));
    float *sums = memset(part->scores.data, 0, part->asked.count * sizeof(float));
    FOR_FEATURES_OF (feature, &job->batch->plan, t)
        for (size_t i = 0; i < feature->id_count; i++)
            sums[part->asked.places[feature->table_start + i]] +=
                job->input->scores[feature->first_id + i];
    return STATUS_OK;
}

status id_set_of_table(id_set *set, const call_plan *plan, uint32_t t, const uint64_t *ids,
                       buffer *cells)
{
    TRY(id_set_begin(set, plan->tables[t].id_count, cells));
    FOR_FEATURES_OF (feature, plan, t)
        if (feature->id_count) id_set_add_ids(set, ids + feature->first_id, feature->id_count);
    return STATUS_OK;
}

status forward_deduplicate(const forward_job *job, uint32_t t, worker_scratch *worker)
{
    const call_plan *plan = &job->batch->plan;
    batch_table *part = &job->batch->tables[t];
    TRY(id_set_of_table(&part->asked, plan, t, job->input->ids, &worker->cells));
    if (!job->training) return STATUS_OK;
    if (job->batch->weighted)
        TRY(buffer_reserve(&part->seen, part->asked.count * plan->tables[t].dim * sizeof(float)));
    return job->input->scores ? sum_scores(job, t) : STATUS_OK;
}

void forward_gather(const forward_job *job, const plan_feature *feature, const row_view *rows,
                    const uint32_t *slots, size_t first_id, size_t count)
{
    const float *weights = job->input->weights;
    float *out = job->output->rows[feature - job->batch->plan.features];
    job->parts->kernels->gather(rows, slots, weights ? weights + first_id : NULL, count,
                                out + (first_id - feature->first_id) * rows->shape.dim);
}

bag_list forward_bags(const forward_job *job, const plan_feature *feature, const uint32_t *slots,
                      size_t first_id, size_t first_bag)
{
    const call_plan *plan = &job->batch->plan;
    /* Offsets count from the start of the input, so shift the slots to match. */
    uintptr_t shifted = (uintptr_t)slots - first_id * sizeof *slots;
    size_t f = (size_t)(feature - plan->features);
    return (bag_list){.slots = (const uint32_t *)shifted, // NOLINT(*-int-to-ptr)
                      .weights = job->input->weights,
                      .offsets = job->input->offsets + f * plan->samples + first_bag,
                      .mean = feature->pool == POOLING_MEAN};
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
    size_t items = feature->pool == POOLING_NONE ? feature->id_count : call->batch->plan.samples;
    size_t first = piece_start(items, piece, call->split.pieces);
    size_t count = piece_start(items, piece + 1, call->split.pieces) - first;
    if (!count) return STATUS_OK;

    if (feature->pool == POOLING_NONE) {
        forward_gather(call, feature, job->rows, job->slots + first, feature->first_id + first,
                       count);
        return STATUS_OK;
    }
    bag_list bags = forward_bags(call, feature, job->slots, feature->first_id, first);
    bags.count = count;
    call->parts->kernels->pool(job->rows, &bags, forward_bag_output(call, feature, first),
                               call->batch->plan.pooled_width);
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

static status locate_table(void *context, size_t t, unsigned worker)
{
    const forward_job *job = context;
    batch_table *part = &job->batch->tables[t];
    TRY(forward_deduplicate(job, (uint32_t)t, &job->work->workers[worker]));
    TRY(shard_find(job->parts->shard, job->batch->plan.tables[t].index, part->asked.hashes,
                   part->asked.count, &part->rows));
    return shard_fetch(&part->rows);
}

static status commit_and_pool_table(void *context, size_t t, unsigned worker)
{
    const forward_job *job = context;
    batch_table *part = &job->batch->tables[t];
    const float *scores = job->input->scores ? part->scores.data : NULL;
    resident_commit(job->parts, &part->rows,
                    (row_uses){.counts = part->asked.counts,
                               .scores = scores,
                               .no_touch = job->input->no_touch});
    row_view rows = shard_view(job->parts->shard, part->rows.table);
    forward_pool(job, (uint32_t)t, &job->work->workers[worker], &rows, part->rows.slots);
    return STATUS_OK;
}

status forward_locally(forward_job *job)
{
    open_batch *batch = job->batch;
    size_t tables = batch->plan.table_count;
    TRY(pool_run(job->split.any, tables, locate_table, job));
    TRY(resident_reserve(job->parts->room, &batch->tables[0].rows, sizeof(batch_table), tables,
                         false));
    return pool_run(job->split.by_table, tables, commit_and_pool_table, job);
}
