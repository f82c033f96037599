/* The dense limit: rows in plain arrays on huge pages, found by their index. It has no hashing, no
 * metadata and no checks of its input. */
#include "bench/peers/crew.h"

typedef struct dense_table {
    void *memory;
    row_view rows;
} dense_table;

typedef struct dense_peer {
    engine base;
    const workload *load;
    crew team;
    dense_table *tables;
    size_t table_bytes;
    uint64_t step;
} dense_peer;

static status pool_table(void *context, bags *work, size_t table, const step_data *data)
{
    const dense_peer *peer = context;
    const uint32_t *slots = data->rows + table * workload_table_ids(peer->load);
    bags_pool(work, &peer->tables[table].rows, slots, table, data);
    return STATUS_OK;
}

static status update_table(void *context, bags *work, size_t table, const step_data *data)
{
    const dense_peer *peer = context;
    const uint32_t *slots = data->rows + table * workload_table_ids(peer->load);
    bags_group(work, slots, work->gradient_rows, &work->groups);
    bags_update(work, &peer->tables[table].rows, work->groups.rows, &work->groups, table, data,
                peer->step);
    return STATUS_OK;
}

static status lookup(engine *self, const step_data *data)
{
    return crew_run(&((dense_peer *)self)->team, pool_table, self, data);
}

/* All tables are pooled before any is updated, as a model in between would require. */
static status train(engine *self, const step_data *data)
{
    dense_peer *peer = (dense_peer *)self;
    peer->step++;
    TRY(crew_run(&peer->team, pool_table, peer, data));
    return crew_run(&peer->team, update_table, peer, data);
}

static void close_peer(engine *self)
{
    dense_peer *peer = (dense_peer *)self;
    for (size_t table = 0; peer->tables && table < peer->load->tables; table++)
        cpu_device.release(peer->tables[table].memory, peer->table_bytes);
    crew_free(&peer->team);
    free(peer->tables);
    free(peer);
}

status dense_peer_open(const workload *load, unsigned threads, engine **opened)
{
    dense_peer *peer;
    TRY(ALLOC(peer, 1));
    *opened = &peer->base;
    peer->base = (engine){train, lookup, close_peer};
    peer->load = load;
    peer->step = workload_fill_steps(load);
    peer->table_bytes = bags_rows_bytes(load, load->rows);
    TRY(crew_init(&peer->team, load, threads));
    TRY(ALLOC(peer->tables, load->tables));
    for (size_t index = 0; index < load->tables; index++) {
        dense_table *table = &peer->tables[index];
        TRY(cpu_device.allocate(peer->table_bytes, &table->memory));
        table->rows = bags_rows_at(load, load->rows, table->memory);
        size_t stride = shape_weight_bytes(&table->rows.shape);
        for (size_t row = 0; row < load->rows; row++)
            store_weights(table->rows.weights + (row + 1) * stride, &table->rows.shape,
                          workload_first_row(workload_id(index, row)));
    }
    return STATUS_OK;
}
