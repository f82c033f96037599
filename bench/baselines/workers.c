#include "bench/baselines/workers.h"

status workers_init(workers *team, const workload *load, unsigned threads)
{
    TRY(ALLOC(team->work, threads));
    team->threads = threads;
    for (unsigned i = 0; i < threads; i++) TRY(table_work_init(&team->work[i], load));
    return pool_create(threads, &team->pool);
}

void workers_free(workers *team)
{
    if (team->pool) pool_destroy(team->pool);
    for (unsigned i = 0; i < team->threads; i++) table_work_free(&team->work[i]);
    free(team->work);
}

typedef struct table_loop {
    table_work *work;
    table_task *task;
    void *baseline;
    const step_data *data;
} table_loop;

static status run_table(void *context, size_t table, unsigned worker)
{
    const table_loop *loop = context;
    return loop->task(loop->baseline, &loop->work[worker], table, loop->data);
}

status workers_run(const workers *team, table_task *task, void *baseline, const step_data *data)
{
    table_loop loop = {team->work, task, baseline, data};
    return pool_run(team->pool, team->work->load->tables, run_table, &loop);
}
