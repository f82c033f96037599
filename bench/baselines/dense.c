/* Rows in plain arrays on huge pages, found by their index, with no hashing, no metadata and no
 * checks of the input. The dense baseline does a step's work on them. The traffic limit only makes
 * the accesses to memory that a step cannot avoid. */
#include "bench/baselines/workers.h"

typedef struct dense_table {
    void *memory;
    row_view rows;

    /* Only for the traffic limit: the batch's distinct rows, in order, spread evenly over the bags.
     */
    row_groups distinct;
    int64_t *offsets;
} dense_table;

typedef struct dense_baseline {
    engine base;
    const workload *load;
    workers team;
    dense_table *tables;
    size_t table_bytes;
    uint64_t step;
} dense_baseline;

static status pool_table(void *context, table_work *work, size_t table, const step_data *data)
{
    const dense_baseline *baseline = context;
    const uint32_t *slots = data->rows + table * workload_table_ids(baseline->load);
    table_ops_pool(work, &baseline->tables[table].rows, slots, table, data);
    return STATUS_OK;
}

static status update_table(void *context, table_work *work, size_t table, const step_data *data)
{
    const dense_baseline *baseline = context;
    const uint32_t *slots = data->rows + table * workload_table_ids(baseline->load);
    table_ops_group(work, slots, work->gradient_rows, &work->groups);
    table_ops_update(work, &baseline->tables[table].rows, work->groups.rows, &work->groups, table,
                     data, baseline->step);
    return STATUS_OK;
}

/* ---- The traffic limit ---- */

static size_t output_rows(const workload *load)
{
    return load->pooling == POOLING_NONE ? workload_table_ids(load) : load->batch;
}

static size_t output_stride(const workload *load)
{
    return load->pooling == POOLING_NONE ? load->dim : load->tables * load->dim;
}

static size_t output_start(const workload *load, size_t table)
{
    return table * load->dim * (load->pooling == POOLING_NONE ? workload_table_ids(load) : 1);
}

static status list_rows(void *context, table_work *work, size_t table, const step_data *data)
{
    const dense_baseline *baseline = context;
    dense_table *part = &baseline->tables[table];
    row_groups *distinct = &part->distinct;
    table_ops_group(work, data->rows + table * workload_table_ids(baseline->load),
                    work->gradient_rows, distinct);
    size_t bags = output_rows(baseline->load);
    for (size_t bag = 0; bag <= bags; bag++)
        part->offsets[bag] = (int64_t)(bag * distinct->count / bags);
    for (size_t bag = 0; bag < bags; bag++)
        for (int64_t i = part->offsets[bag]; i < part->offsets[bag + 1]; i++)
            distinct->terms[i] = (uint32_t)bag;
    for (uint32_t i = 0; i <= distinct->count; i++) distinct->starts[i] = i;
    return STATUS_OK;
}

static status read_rows(void *context, table_work *work, size_t table, const step_data *data)
{
    const dense_baseline *baseline = context;
    const workload *load = baseline->load;
    const dense_table *part = &baseline->tables[table];
    bag_list bags = {
        .slots = part->distinct.rows, .offsets = part->offsets, .count = output_rows(load)};
    work->kernels->pool(&part->rows, &bags, data->output + output_start(load, table),
                        output_stride(load));
    return STATUS_OK;
}

static status write_rows(void *context, table_work *work, size_t table, const step_data *data)
{
    const dense_baseline *baseline = context;
    const workload *load = baseline->load;
    const row_groups *distinct = &baseline->tables[table].distinct;
    gradient_groups gradients = {.gradients = data->gradient + output_start(load, table),
                                 .terms = distinct->terms,
                                 .starts = distinct->starts,
                                 .count = distinct->count,
                                 .grain = output_stride(load)};
    optimizer_settings optimizer = workload_optimizer(load);
    update_rule rule = update_rule_at(&optimizer, baseline->step, table);
    work->kernels->update(&baseline->tables[table].rows, distinct->rows, work->hashes, &gradients,
                          &rule);
    return STATUS_OK;
}

static status list_all_rows(engine *self, const step_data *data)
{
    return workers_run(&((dense_baseline *)self)->team, list_rows, self, data);
}

/* ---- Shared by the dense baseline and the traffic limit ---- */

static status lookup(engine *self, const step_data *data)
{
    return workers_run(&((dense_baseline *)self)->team, self->prepare ? read_rows : pool_table,
                       self, data);
}

/* All tables are pooled before any is updated, as a model in between would require. */
static status train(engine *self, const step_data *data)
{
    dense_baseline *baseline = (dense_baseline *)self;
    baseline->step++;
    TRY(lookup(self, data));
    return workers_run(&baseline->team, self->prepare ? write_rows : update_table, baseline, data);
}

static void close_baseline(engine *self)
{
    dense_baseline *baseline = (dense_baseline *)self;
    for (size_t table = 0; baseline->tables && table < baseline->load->tables; table++) {
        cpu_device.release(baseline->tables[table].memory, baseline->table_bytes);
        row_groups_free(&baseline->tables[table].distinct);
        free(baseline->tables[table].offsets);
    }
    workers_free(&baseline->team);
    free(baseline->tables);
    free(baseline);
}

status dense_baseline_open(const workload *load, unsigned threads, engine **opened)
{
    dense_baseline *baseline;
    TRY(ALLOC(baseline, 1));
    *opened = &baseline->base;
    baseline->base = (engine){train, lookup, close_baseline, NULL};
    baseline->load = load;
    baseline->step = workload_fill_steps(load);
    baseline->table_bytes = table_ops_rows_bytes(load, load->rows);
    TRY(workers_init(&baseline->team, load, threads));
    TRY(ALLOC(baseline->tables, load->tables));
    for (size_t index = 0; index < load->tables; index++) {
        dense_table *table = &baseline->tables[index];
        TRY(cpu_device.allocate(baseline->table_bytes, &table->memory));
        table->rows = table_ops_rows_at(load, load->rows, table->memory);
        size_t stride = shape_weight_bytes(&table->rows.shape);
        for (size_t row = 0; row < load->rows; row++)
            store_weights(table->rows.weights + (row + 1) * stride, &table->rows.shape,
                          workload_first_row(workload_id(index, row)));
    }
    return STATUS_OK;
}

status traffic_limit_open(const workload *load, unsigned threads, engine **opened)
{
    TRY(dense_baseline_open(load, threads, opened));
    (*opened)->prepare = list_all_rows;
    dense_table *tables = ((dense_baseline *)*opened)->tables;
    for (size_t table = 0; table < load->tables; table++) {
        TRY(row_groups_init(&tables[table].distinct, load));
        TRY(ALLOC(tables[table].offsets, output_rows(load) + 1));
    }
    return STATUS_OK;
}
