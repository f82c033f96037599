#include "tbe/cpu/lookup.h"

#include "tbe/batch/resident.h"
#include "tbe/batch/zero_reads.h"

/* A piece's hashes and slots stay in the CPU's cache. */
enum { MOST_PIECE_IDS = 32 * 1024, SMALL_CALL_IDS = 512 };

static uint32_t table_of(const forward_job *job, const plan_feature *feature)
{
    return job->batch->plan.tables[feature->table].index;
}

/* Rows from the disk stay out of the table, so if there are any, this pools from a copy of the
 * distinct rows. `slots` are shard_find_all's. */
static status look_up_with_fetching(const forward_job *job, const feature_piece *ids,
                                    const uint32_t *slots, worker_scratch *worker)
{
    id_set *distinct = &worker->merged;
    row_batch *found = &worker->found;
    TRY(id_set_begin(distinct, ids->id_count, &worker->cells));
    id_set_add_ids(distinct, job->input->ids + ids->first_id, ids->id_count);
    TRY(shard_find(job->parts->shard, table_of(job, ids->feature), distinct->hashes,
                   distinct->count, found));
    TRY(shard_fetch(found));
    shard_count_occurrences(found, distinct->counts, distinct->total);
    count_zero_reads(found, distinct->counts);
    if (!found->fetched) {
        row_view rows = shard_view(found->shard, found->table);
        forward_write(job, ids, &rows, slots);
        return STATUS_OK;
    }

    uint32_t dim = job->batch->plan.tables[ids->feature->table].dim;
    TRY(buffer_reserve(&worker->rows, distinct->count * dim * sizeof(float)));
    TRY(buffer_reserve(&worker->terms, distinct->count * sizeof(uint32_t)));
    resident_gather(job->parts->kernels, found, NULL, distinct->count, worker->terms.data,
                    worker->rows.data);
    row_view rows = float_view(worker->rows.data, dim, 0);
    forward_write(job, ids, &rows, distinct->places);
    return STATUS_OK;
}

/* While all ids are in memory, probing each is faster than deduplicating first. */
static status look_up_piece(const forward_job *job, const feature_piece *ids,
                            worker_scratch *worker)
{
    uint32_t table = table_of(job, ids->feature);
    TRY(buffer_reserve(&worker->hashes, ids->id_count * sizeof(uint64_t)));
    TRY(buffer_reserve(&worker->slots, ids->id_count * sizeof(uint32_t)));
    if (ids->id_count)
        hash_ids(job->input->ids + ids->first_id, ids->id_count, worker->hashes.data);
    if (!shard_find_all(job->parts->shard, table, worker->hashes.data, ids->id_count,
                        worker->slots.data))
        return look_up_with_fetching(job, ids, worker->slots.data, worker);
    row_view rows = shard_view(job->parts->shard, table);
    forward_write(job, ids, &rows, worker->slots.data);
    return STATUS_OK;
}

/* Cuts unpooled ids, or one long bag. */
static status look_up_in_parts(const forward_job *job, feature_piece whole, size_t most,
                               worker_scratch *worker)
{
    feature_piece part = whole;
    for (size_t done = 0; done < whole.id_count; done += most) {
        part.first_id = whole.first_id + done;
        part.id_count = MIN(whole.id_count - done, most);
        TRY(look_up_piece(job, &part, worker));
    }
    return STATUS_OK;
}

/* Each feature is split.pieces tasks. */
static status look_up_share(void *context, size_t task, unsigned worker_index)
{
    const forward_job *job = context;
    const call_plan *plan = &job->batch->plan;
    worker_scratch *worker = &job->work->workers[worker_index];
    size_t shares = job->split.pieces, f = task / shares, share = task % shares;
    const plan_feature *feature = &plan->features[f];
    size_t fetchable = shard_fetch_limit(job->parts->shard, table_of(job, feature));
    size_t most = CLAMP(fetchable / pool_threads(job->split.any), 1, MOST_PIECE_IDS);

    size_t items = feature->pool == POOLING_NONE ? feature->id_count : plan->samples;
    size_t first = piece_start(items, share, shares), end = piece_start(items, share + 1, shares);
    if (feature->pool == POOLING_NONE)
        return look_up_in_parts(
            job, (feature_piece){feature, feature->first_id + first, .id_count = end - first}, most,
            worker);
    const int64_t *offsets = job->input->offsets + f * plan->samples;
    for (size_t bag = first, bags; bag < end; bag += bags) {
        bags = bags_that_fit(offsets + bag, end - bag, most);
        size_t ids = (size_t)(offsets[bag + bags] - offsets[bag]);
        feature_piece next = {feature, (size_t)offsets[bag], ids, bag, bags};
        TRY(ids > most ? look_up_in_parts(job, next, most, worker)
                       : look_up_piece(job, &next, worker));
    }
    return STATUS_OK;
}

/* A feature has too few ids for their cache misses to overlap, so each pass covers the call. */
static status look_up_small_call(const forward_job *job)
{
    const call_plan *plan = &job->batch->plan;
    const plan_feature *end = plan->features + plan->feature_count;
    row_shard *shard = job->parts->shard;
    uint64_t hashes[SMALL_CALL_IDS];
    uint32_t slots[SMALL_CALL_IDS];
    bool fetches[SMALL_CALL_IDS]; /* at each feature's first id */
    hash_ids(job->input->ids, plan->id_count, hashes);
    for (const plan_feature *feature = plan->features; feature < end; feature++)
        shard_expect_hashes(shard, table_of(job, feature), hashes + feature->first_id,
                            feature->id_count);
    for (const plan_feature *feature = plan->features; feature < end; feature++) {
        size_t first = feature->first_id, count = feature->id_count;
        if (!count) continue;
        uint32_t table = table_of(job, feature);
        fetches[first] = !shard_find_all(shard, table, hashes + first, count, slots + first);
        shard_expect_slots(shard, table, slots + first, count);
    }
    for (const plan_feature *feature = plan->features; feature < end; feature++) {
        feature_piece ids = {feature, feature->first_id, feature->id_count, 0, plan->samples};
        row_view rows = shard_view(shard, table_of(job, feature));
        if (ids.id_count && fetches[ids.first_id])
            TRY(look_up_with_fetching(job, &ids, slots + ids.first_id, &job->work->workers[0]));
        else if (ids.id_count || (feature->pool != POOLING_NONE && plan->samples))
            forward_write(job, &ids, &rows, slots + ids.first_id);
    }
    return STATUS_OK;
}

status lookup_locally(const forward_job *job)
{
    const call_plan *plan = &job->batch->plan;
    if (plan->id_count <= MIN(SMALL_CALL_IDS, 16 * plan->feature_count))
        return look_up_small_call(job);
    return pool_run(job->split.any, (size_t)plan->feature_count * job->split.pieces, look_up_share,
                    (void *)job);
}
