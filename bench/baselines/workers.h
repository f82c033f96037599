/* A peer's threads, which share out its tables. */
#ifndef BENCH_PEERS_CREW_H
#define BENCH_PEERS_CREW_H

#include "bench/peers/bags.h"
#include "kvstore/base/threads.h"

typedef status table_task(void *peer, bags *work, size_t table, const step_data *data);

/* Zero it first, and free it even if crew_init fails. */
typedef struct crew {
    thread_pool *pool;
    bags *work; /* of each thread */
    unsigned threads;
} crew;

status crew_init(crew *team, const workload *load, unsigned threads);
void crew_free(crew *team);

/* Runs `task` for each table, and waits. */
status crew_run(const crew *team, table_task *task, void *peer, const step_data *data);

#endif
