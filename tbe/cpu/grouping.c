#include "tbe/cpu/grouping.h"

typedef struct grouping {
    uint32_t *starts; /* while terms are added, entry g + 1 is group g's next free place */
    uint32_t *terms;
    float *weights; /* or NULL */
    size_t count;
    const uint32_t *merged; /* the group of each of the current source's hashes, or NULL */
} grouping;

static grouping grouping_begin(worker_scratch *worker, size_t count, bool weighted)
{
    memset(worker->starts.data, 0, (count + 2) * sizeof(uint32_t));
    return (grouping){worker->starts.data, worker->terms.data,
                      weighted ? worker->weights.data : NULL, count, NULL};
}

static void grouping_count(grouping *groups, const id_set *ids)
{
    for (size_t i = 0; i < ids->count; i++)
        groups->starts[(groups->merged ? groups->merged[i] : i) + 2] += ids->counts[i];
}

static void grouping_seal_counts(grouping *groups)
{
    for (size_t g = 2; g < groups->count + 2; g++) groups->starts[g] += groups->starts[g - 1];
}

static inline void grouping_add(const grouping *groups, uint32_t place, uint32_t row, float weight)
{
    uint32_t at = groups->starts[(groups->merged ? groups->merged[place] : place) + 1]++;
    groups->terms[at] = row;
    if (groups->weights) groups->weights[at] = weight;
}

static gradient_groups grouping_result(const grouping *groups, const float *gradients, size_t grain)
{
    return (gradient_groups){gradients,      groups->terms, groups->weights,
                             groups->starts, groups->count, grain};
}

static void group_feature(grouping groups, const open_batch *batch, const plan_feature *feature,
                          uint32_t first_row)
{
    const uint32_t *places = batch->tables[feature->table].asked.places + feature->table_start;
    const float *weights =
        batch->weighted ? (const float *)batch->weights.data + feature->first_id : NULL;
    if (feature->pool == POOLING_NONE) {
        for (uint32_t i = 0; i < feature->id_count; i++)
            grouping_add(&groups, places[i], first_row + i, weights ? weights[i] : 1);
        return;
    }
    const int64_t *offsets = offsets_of(batch, feature);
    size_t i = 0;
    for (uint32_t bag = 0; bag < batch->plan.samples; bag++) {
        size_t end = (size_t)offsets[bag + 1] - feature->first_id;
        float share = feature->pool == POOLING_MEAN && end > i ? 1.0F / (float)(end - i) : 1;
        for (; i < end; i++)
            grouping_add(&groups, places[i], first_row + bag, weights ? weights[i] * share : share);
    }
}

/* Also copies the table's gradients end to end, scaled: in the caller's array they lie a whole
 * output row apart, and would crowd into a few sets of the cache. Returns the next free row. */
static uint32_t group_output(const backward_job *job, const backward_source *source, uint32_t table,
                             const grouping *groups, float *packed, uint32_t row)
{
    const open_batch *batch = source->batch;
    uint32_t dim = job->parts->catalog->config.tables[table].shape.dim;
    FOR_FEATURES_OF (feature, &batch->plan, place_of(source, table)) {
        size_t rows = gradient_rows(&batch->plan, feature);
        if (!rows) continue;
        job->parts->kernels->pack(gradient_of(batch, source->gradient, feature),
                                  feature->pool == POOLING_NONE ? dim : batch->plan.pooled_width,
                                  rows, dim, job->scale, packed + (size_t)row * dim);
        group_feature(*groups, batch, feature, row);
        row += (uint32_t)rows;
    }
    return row;
}

static bool needs_weights(const backward_source *source, uint32_t table)
{
    FOR_FEATURES_OF (feature, &source->batch->plan, place_of(source, table))
        if (feature->pool == POOLING_MEAN) return true;
    return source->batch->weighted;
}

/* ---- Under routing. A row's gradient is the sum, in rank order, of each rank's own sum ---- */

static const traffic_cell *cell_of(const backward_source *source, uint32_t rank, uint32_t table)
{
    return traffic_at(&source->batch->traffic, rank, place_of(source, table));
}

void reduce_gradients(const backward_job *job, const backward_source *source, uint32_t table,
                      worker_scratch *worker)
{
    const batch_table *part = part_of(source, table);
    if (!part || !part->asked.count) return;
    grouping groups = grouping_begin(worker, part->asked.count, needs_weights(source, table));
    grouping_count(&groups, &part->asked);
    grouping_seal_counts(&groups);
    group_output(job, source, table, &groups, worker->rows.data, 0);

    uint32_t *in_order = part->asked_rows.data;
    for (uint32_t i = 0; i < part->asked.count; i++) in_order[i] = i;
    uint32_t dim = job->parts->catalog->config.tables[table].shape.dim;
    gradient_groups sums = grouping_result(&groups, worker->rows.data, 0);
    for (uint32_t r = 0; r < job->parts->group->comm->ranks; r++, sums.starts += sums.count) {
        const traffic_cell *cell = cell_of(source, r, table);
        row_view out = float_view(job->routed_rows + cell->asked_row * job->grain, dim, 0);
        sums.count = cell->asked;
        job->parts->kernels->reduce(&sums, &out, in_order);
    }
}

static void group_sums(const backward_job *job, const backward_source *source, uint32_t table,
                       grouping groups)
{
    uint32_t step = (uint32_t)(job->parts->catalog->config.tables[table].shape.dim / job->grain);
    const uint32_t *place = part_of(source, table)->served.places;
    for (uint32_t r = 0; r < job->parts->group->comm->ranks; r++) {
        traffic_cell cell = *cell_of(source, r, table);
        for (uint32_t i = 0; i < cell.served; i++)
            grouping_add(&groups, *place++, cell.served_row + i * step, 1);
    }
}

/* ---- For the update ---- */

gradient_groups group_gradients(const backward_job *job, uint32_t table, size_t count,
                                const uint32_t *merged, worker_scratch *worker)
{
    const float *received = job->routed_rows;
    const backward_source *end = job->sources + job->count;
    bool weighted = false;
    for (const backward_source *source = job->sources; !received && source < end; source++)
        weighted |= part_of(source, table) && needs_weights(source, table);

    grouping groups = grouping_begin(worker, count, weighted);
    groups.merged = merged;
    for (const backward_source *source = job->sources; source < end; source++) {
        const batch_table *part = part_of(source, table);
        if (!part) continue;
        grouping_count(&groups, received ? &part->served : &part->asked);
        if (merged) groups.merged += part->rows.count;
    }
    grouping_seal_counts(&groups);

    groups.merged = merged;
    uint32_t row = 0;
    for (const backward_source *source = job->sources; source < end; source++) {
        const batch_table *part = part_of(source, table);
        if (!part) continue;
        if (received)
            group_sums(job, source, table, groups);
        else
            row = group_output(job, source, table, &groups, worker->rows.data, row);
        if (merged) groups.merged += part->rows.count;
    }
    return received ? grouping_result(&groups, received, job->grain)
                    : grouping_result(&groups, worker->rows.data, 0);
}
