/* The dense limit: rows in plain arrays on huge pages, found by their index. It has no hashing, no
 * metadata and no checks of its input. */
#include "bench/baselines/workers.h"

typedef struct dense_table {
    void *memory;
    row_view rows;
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

static status lookup(engine *self, const step_data *data)
{
    return workers_run(&((dense_baseline *)self)->team, pool_table, self, data);
}

/* All tables are pooled before any is updated, as a model in between would require. */
static status train(engine *self, const step_data *data)
{
    dense_baseline *baseline = (dense_baseline *)self;
    baseline->step++;
    TRY(workers_run(&baseline->team, pool_table, baseline, data));
    return workers_run(&baseline->team, update_table, baseline, data);
}

static void close_baseline(engine *self)
{
    dense_baseline *baseline = (dense_baseline *)self;
    for (size_t table = 0; baseline->tables && table < baseline->load->tables; table++)
        cpu_device.release(baseline->tables[table].memory, baseline->table_bytes);
    workers_free(&baseline->team);
    free(baseline->tables);
    free(baseline);
}

status dense_baseline_open(const workload *load, unsigned threads, engine **opened)
{
    dense_baseline *baseline;
    TRY(ALLOC(baseline, 1));
    *opened = &baseline->base;
    baseline->base = (engine){train, lookup, close_baseline};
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
