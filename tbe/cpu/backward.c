#include "tbe/cpu/backward.h"

#include "tbe/cpu/grouping.h"

#include <stdlib.h>

enum { FINITE_PIECE = 64 * 1024, SAMPLED_ROWS = 4 };

/* ---- Preparing ---- */

typedef struct finite_job {
    const cpu_kernels *kernels;
    const float *values;
    size_t count;
} finite_job;

static status check_piece(void *context, size_t piece, unsigned worker)
{
    (void)worker;
    const finite_job *job = context;
    size_t first = piece * FINITE_PIECE;
    return job->kernels->all_finite(job->values + first, MIN(job->count - first, FINITE_PIECE))
               ? STATUS_OK
               : STATUS_NOT_FINITE;
}

static status check_gradient_values(const row_parts *parts, const char *what, const float *values,
                                    size_t count)
{
    finite_job job = {parts->kernels, values, count};
    if (pool_run(parts->pool, divide_up(count, FINITE_PIECE), check_piece, &job) == STATUS_OK)
        return STATUS_OK;
    return check_finite(parts->kernels, STATUS_NOT_FINITE, what, values, count);
}

static status check_source(const row_parts *parts, const backward_source *source)
{
    const call_plan *plan = &source->batch->plan;
    const ebb_gradient *gradient = source->gradient;
    TRY(check_gradient_values(parts, "gradient", gradient->pooled, gradient->pooled_len));
    for (uint32_t f = 0; f < plan->feature_count; f++) {
        const plan_feature *feature = &plan->features[f];
        if (feature->pool != POOLING_NONE || !feature->id_count) continue;
        size_t floats = feature->id_count * plan->tables[feature->table].dim;
        if (check_gradient_values(parts, "gradient", gradient->rows[f], floats) != STATUS_OK)
            return FAIL(STATUS_NOT_FINITE, "feature \"%s\": %s", feature->name, status_message());
    }
    return STATUS_OK;
}

static status list_tables(backward_job *job)
{
    uint32_t table_count = job->parts->catalog->config.table_count;
    TRY(ALLOC(job->tables, table_count));
    for (uint32_t table = 0; table < table_count; table++) {
        size_t s = 0;
        while (s < job->count && !part_of(&job->sources[s], table)) s++;
        if (s < job->count) job->tables[job->table_count++] = table;
    }
    return STATUS_OK;
}

/* What a worker needs for its largest table. */
typedef struct scratch_sizes {
    size_t terms, groups, row_bytes;
    size_t merged_groups; /* of a table that several batches have */
} scratch_sizes;

static status measure_table(const backward_job *job, uint32_t table, scratch_sizes *most,
                            size_t *all_ids)
{
    size_t terms = 0;
    size_t groups = 0;
    size_t rows = 0;
    size_t users = 0;
    for (const backward_source *source = job->sources; source < job->sources + job->count;
         source++) {
        const batch_table *part = part_of(source, table);
        if (!part) continue;
        users++;
        terms += MAX(part->asked.total, job->parts->group->routed ? part->served.total : 0);
        groups += MAX(part->asked.count, part->rows.count);
        FOR_FEATURES_OF (feature, &source->batch->plan, place_of(source, table))
            rows += gradient_rows(&source->batch->plan, feature);
    }
    *all_ids += terms;
    if (MAX(terms, rows) > MAX_IDS_PER_CALL)
        return FAIL(STATUS_INVALID_ARGUMENT, "one backward takes at most %d ids of a table",
                    MAX_IDS_PER_CALL);
    size_t row_bytes = rows * job->parts->catalog->config.tables[table].shape.dim * sizeof(float);
    *most = (scratch_sizes){MAX(most->terms, terms), MAX(most->groups, groups),
                            MAX(most->row_bytes, row_bytes),
                            MAX(most->merged_groups, users > 1 ? groups : 0)};
    return STATUS_OK;
}

static status reserve_scratch(const backward_job *job, scratch_sizes most)
{
    workspace *work = job->work;
    size_t each = most.row_bytes + (2 * most.terms + most.groups) * sizeof(uint32_t) +
                  most.merged_groups * CALL_BYTES_PER_ID;
    TRY(headroom_grow(job->parts->room, &work->most_for_backward,
                      each * MIN(work->worker_count, job->table_count)));
    TRY(RESERVE_WORKERS(work, rows, most.row_bytes));
    TRY(RESERVE_WORKERS(work, starts, (most.groups + 2) * sizeof(uint32_t)));
    TRY(RESERVE_WORKERS(work, terms, most.terms * sizeof(uint32_t)));
    TRY(RESERVE_WORKERS(work, weights, most.terms * sizeof(float)));
    if (job->count < 2) return STATUS_OK;
    TRY(RESERVE_WORKERS(work, hashes, most.merged_groups * sizeof(uint64_t)));
    TRY(RESERVE_WORKERS(work, slots, most.merged_groups * sizeof(uint32_t)));
    TRY(RESERVE_WORKERS(work, cells, id_set_cell_bytes(most.merged_groups)));
    for (unsigned i = 0; i < work->worker_count; i++)
        TRY(id_set_reserve(&work->workers[i].merged, most.merged_groups));
    return STATUS_OK;
}

status backward_prepare(backward_job *job)
{
    for (size_t s = 0; s < job->count; s++) TRY(check_source(job->parts, &job->sources[s]));
    TRY(list_tables(job));
    size_t ids = 0;
    scratch_sizes most = {0};
    for (uint32_t i = 0; i < job->table_count; i++)
        TRY(measure_table(job, job->tables[i], &most, &ids));
    job->split = split_work(job->parts->pool, job->table_count, ids);
    return reserve_scratch(job, most);
}

/* ---- Updating ---- */

typedef struct update_job {
    const cpu_kernels *kernels;
    row_view rows;
    const uint32_t *slots; /* by group */
    const uint64_t *hashes;
    gradient_groups groups;
    update_rule rule;
    unsigned pieces;
} update_job;

static status update_piece(void *context, size_t piece, unsigned worker)
{
    (void)worker;
    const update_job *job = context;
    size_t first = piece_start(job->groups.count, piece, job->pieces);
    gradient_groups groups = job->groups;
    groups.starts += first;
    groups.count = piece_start(job->groups.count, piece + 1, job->pieces) - first;
    if (groups.count)
        job->kernels->update(&job->rows, job->slots + first, job->hashes + first, &groups,
                             &job->rule);
    return STATUS_OK;
}

/* Runs the update, and measures how it changes a few rows, spread evenly over the groups. */
static void apply_update(update_job *job, thread_pool *pool, update_norm *norm)
{
    if (!job->slots) return;
    size_t groups = job->groups.count, dim = job->rows.shape.dim, count = 0;
    size_t wanted = MIN(groups, MIN(SAMPLED_ROWS, ROW_MAX_DIM / dim));
    uint32_t slots[SAMPLED_ROWS];
    for (size_t i = 0; i < wanted; i++) {
        size_t group = ((uint32_t)job->rule.rounding_key + piece_start(groups, i, wanted)) % groups;
        slots[count] = job->slots[group];
        count += slots[count] != NO_SLOT;
    }
    float before[ROW_MAX_DIM], after[ROW_MAX_DIM];
    if (count) job->kernels->gather(&job->rows, slots, NULL, count, before);
    (void)pool_run(pool, job->pieces, update_piece, job);
    if (count) job->kernels->gather(&job->rows, slots, NULL, count, after);
    for (size_t i = 0; i < count * dim; i++) after[i] -= before[i];
    for (const float *change = after; change < after + count * dim; change += dim)
        update_norm_add(norm, job->kernels->dot(change, change, dim));
}

static double sum_of_squares(const update_job *job)
{
    if (!job->slots) return 0;
    float sum[ROW_MAX_DIM];
    uint32_t dim = job->rows.shape.dim;
    gradient_groups one = job->groups;
    one.count = 1;
    row_view out = float_view(sum, dim, 0);
    double squares = 0;
    for (size_t g = 0; g < job->groups.count; g++, one.starts++) {
        if (job->slots[g] == NO_SLOT) continue;
        job->kernels->reduce(&one, &out, &(uint32_t){0});
        squares += job->kernels->dot(sum, sum, dim);
    }
    return squares;
}

/* Batches share a group where they share a slot. Going by hash would let the gradient of an erased
 * row reach the new row of the same id. */
static void merge_batches(const backward_job *job, uint32_t table, size_t pinned,
                          worker_scratch *worker)
{
    (void)id_set_begin(&worker->merged, pinned, &worker->cells); /* reserved, so it cannot fail */
    uint64_t *hashes = worker->hashes.data;
    for (size_t s = 0; s < job->count; s++) {
        const batch_table *part = part_of(&job->sources[s], table);
        for (size_t i = 0; part && i < part->rows.count; i++) {
            uint64_t key = hash_of_id(part->rows.slots[i]);
            id_set_add_hashes(&worker->merged, &key, 1);
            uint32_t group = worker->merged.places[worker->merged.total - 1];
            ((uint32_t *)worker->slots.data)[group] = part->rows.slots[i];
            hashes[group] = part->rows.hashes[i];
        }
    }
}

/* Finds the table's distinct rows over all batches. Returns whether several had to be merged. */
static bool gather_rows(const backward_job *job, uint32_t table, worker_scratch *worker,
                        update_job *update)
{
    size_t users = 0;
    size_t pinned = 0;
    for (size_t s = 0; s < job->count; s++) {
        batch_table *part = part_of(&job->sources[s], table);
        if (!part) continue;
        shard_mark_written(&part->rows);
        users++;
        pinned += part->rows.count;
        update->slots = part->rows.slots;
        update->hashes = part->rows.hashes;
    }
    update->groups.count = pinned;
    if (users < 2) return false;
    merge_batches(job, table, pinned, worker);
    update->slots = worker->slots.data;
    update->hashes = worker->hashes.data;
    update->groups.count = worker->merged.count;
    return true;
}

static void update_table(const backward_job *job, uint32_t table, worker_scratch *worker)
{
    const row_parts *parts = job->parts;
    update_job update = {.kernels = parts->kernels,
                         .rows = shard_view(parts->shard, table),
                         .rule = progress_update_rule(parts->progress, parts->catalog, table),
                         .pieces = job->split.pieces};
    const uint32_t *merged =
        gather_rows(job, table, worker, &update) ? worker->merged.places : NULL;
    update.groups = group_gradients(job, table, update.groups.count, merged, worker);
    if (job->squares) {
        job->squares[table] = sum_of_squares(&update);
        return;
    }
    apply_update(&update, job->split.by_piece, &job->update_norms[table]);
    shard_apply_uses(parts->shard, table);
}

/* The last table first, since the forward pass has left its rows in the CPU's cache. */
static status update_next_table(void *context, size_t index, unsigned worker)
{
    const backward_job *job = context;
    update_table(job, job->tables[job->table_count - 1 - index], &job->work->workers[worker]);
    return STATUS_OK;
}

void backward_update(backward_job *job)
{
    (void)pool_run(job->split.by_table, job->table_count, update_next_table, job);
}

void write_weight_grads(const cpu_kernels *kernels, const open_batch *batch,
                        const ebb_gradient *gradient, float scale)
{
    const call_plan *plan = &batch->plan;
    for (uint32_t f = 0; gradient->weight_grads && f < plan->feature_count; f++) {
        const plan_feature *feature = &plan->features[f];
        const batch_table *part = &batch->tables[feature->table];
        const int64_t *offsets = offsets_of(batch, feature);
        uint32_t dim = plan->tables[feature->table].dim;
        for (size_t i = 0, bag = 0; i < feature->id_count; i++) {
            while ((size_t)offsets[bag + 1] <= feature->first_id + i) bag++;
            const float *of_output =
                gradient_of(batch, gradient, feature) +
                (feature->pool == POOLING_NONE ? i * dim : bag * plan->pooled_width);
            const float *row = (const float *)part->seen.data +
                               (size_t)part->asked.places[feature->table_start + i] * dim;
            float length =
                feature->pool == POOLING_MEAN ? (float)(offsets[bag + 1] - offsets[bag]) : 1;
            gradient->weight_grads[feature->first_id + i] =
                kernels->dot(of_output, row, dim) * scale / length;
        }
    }
}
