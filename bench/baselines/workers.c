#include "bench/peers/crew.h"

status crew_init(crew *team, const workload *load, unsigned threads)
{
    TRY(ALLOC(team->work, threads));
    team->threads = threads;
    for (unsigned i = 0; i < threads; i++) TRY(bags_init(&team->work[i], load));
    return pool_create(threads, &team->pool);
}

void crew_free(crew *team)
{
    if (team->pool) pool_destroy(team->pool);
    for (unsigned i = 0; i < team->threads; i++) bags_free(&team->work[i]);
    free(team->work);
}

typedef struct table_loop {
    bags *work;
    table_task *task;
    void *peer;
    const step_data *data;
} table_loop;

static status run_table(void *context, size_t table, unsigned lane)
{
    const table_loop *loop = context;
    return loop->task(loop->peer, &loop->work[lane], table, loop->data);
}

status crew_run(const crew *team, table_task *task, void *peer, const step_data *data)
{
    table_loop loop = {team->work, task, peer, data};
    return pool_run(team->pool, team->work->load->tables, run_table, &loop);
}
