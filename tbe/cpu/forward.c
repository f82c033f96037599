#include "tbe/cpu/forward.h"

#include "tbe/batch/resident.h"

static status keep_copy(buffer *copy, const void *bytes, size_t count)
{
    TRY(buffer_reserve(copy, count));
    if (count) memcpy(copy->data, bytes, count);
    return STATUS_OK;
}

static status keep_for_backward(forward_job *job)
{
    const ebb_input *input = job->input;
    open_batch *batch = job->batch;
    TRY(plan_check_scores(&batch->plan, job->parts->catalog, input));
    TRY(check_finite(job->parts->kernels, STATUS_INVALID_ARGUMENT, "weights", input->weights,
                     input->num_ids));
    TRY(check_finite(job->parts->kernels, STATUS_INVALID_ARGUMENT, "scores", input->scores,
                     input->num_ids));
    if (input->no_touch) batch->plan.signature = hash_combine(batch->plan.signature, NOT_IN_PLAN);
    TRY(forward_reserve(job));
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
    job->split = split_work(job->parts->pool, plan->table_count, plan->id_count);
    return job->training ? keep_for_backward(job) : STATUS_OK;
}

status forward_reserve(forward_job *job)
{
    open_batch *batch = job->batch;
    const call_plan *plan = &batch->plan;
    size_t id_bytes = CALL_BYTES_PER_ID + (job->parts->group->routed ? ROUTED_BYTES_PER_ID : 0);
    size_t most_ids = 0, bytes = job->training ? job->input->num_offsets * sizeof(int64_t) : 0;
    for (const plan_table *table = plan->tables; table < plan->tables + plan->table_count;
         table++) {
        most_ids = MAX(most_ids, table->id_count);
        bytes += table->id_count * id_bytes + CALL_BYTES_PER_TABLE;
    }
    TRY(headroom_grow(job->parts->room, &batch->most_asked, bytes));
    TRY(batch_allot_tables(batch));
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
    if (!prefetched_ids_take(job->prefetched, plan, t, job->input->ids, &part->asked))
        TRY(id_set_of_table(&part->asked, plan, t, job->input->ids, &worker->cells));
    return job->training && job->input->scores ? sum_scores(job, t) : STATUS_OK;
}

static size_t seen_bytes(const open_batch *batch, uint32_t t)
{
    return batch->tables[t].asked.count * batch->plan.tables[t].dim * sizeof(float);
}

status forward_reserve_rows(const forward_job *job, size_t more_bytes)
{
    open_batch *batch = job->batch;
    uint32_t tables = batch->plan.table_count;
    for (uint32_t t = 0; batch->weighted && t < tables; t++)
        more_bytes +=
            seen_bytes(batch, t) - MIN(batch->tables[t].seen.capacity, seen_bytes(batch, t));
    /* Those bytes are only touched after the slabs have grown, so one reading must cover both. */
    for (uint32_t t = 0; more_bytes && t < tables; t++)
        more_bytes += shard_growth(&batch->tables[t].rows, false);
    TRY(resident_take(job->parts->room, batch, more_bytes));
    for (uint32_t t = 0; batch->weighted && t < tables; t++)
        TRY(buffer_reserve(&batch->tables[t].seen, seen_bytes(batch, t)));
    return resident_reserve(job->parts->room, &batch->tables[0].rows, sizeof(batch_table), tables,
                            false);
}

static status locate_table(void *context, size_t t, unsigned worker)
{
    const forward_job *job = context;
    batch_table *part = &job->batch->tables[t];
    TRY(forward_deduplicate(job, (uint32_t)t, &job->work->workers[worker]));
    return shard_find(job->parts->shard, job->batch->plan.tables[t].index, part->asked.hashes,
                      part->asked.count, &part->rows);
}

static status commit_and_pool_table(void *context, size_t t, unsigned worker)
{
    const forward_job *job = context;
    batch_table *part = &job->batch->tables[t];
    const float *scores = job->input->scores ? part->scores.data : NULL;
    resident_commit(job->parts, &part->rows,
                    (row_uses){.counts = part->asked.counts,
                               .scores = scores,
                               .no_touch = job->input->no_touch,
                               .may_defer = true});
    row_view rows = shard_view(job->parts->shard, part->rows.table);
    forward_pool(job, (uint32_t)t, &job->work->workers[worker], &rows, part->rows.slots);
    return STATUS_OK;
}

status forward_locally(forward_job *job)
{
    open_batch *batch = job->batch;
    size_t tables = batch->plan.table_count;
    TRY(pool_run(job->split.any, tables, locate_table, job));
    TRY(resident_fetch(job->parts, batch, job->split.any));
    TRY(forward_reserve_rows(job, 0));
    return pool_run(job->split.by_table, tables, commit_and_pool_table, job);
}
