/* A baseline's threads, which share out its tables. */
#pragma once

#include "bench/baselines/table_ops.h"
#include "kvstore/base/threads.h"

typedef status table_task(void *baseline, table_work *work, size_t table, const step_data *data);

/* Zero it first, and free it even if workers_init fails. */
typedef struct workers {
    thread_pool *pool;
    table_work *work; /* of each thread */
    unsigned threads;
} workers;

status workers_init(workers *team, const workload *load, unsigned threads);
void workers_free(workers *team);

/* Runs `task` for each table, and waits. */
status workers_run(const workers *team, table_task *task, void *baseline, const step_data *data);
