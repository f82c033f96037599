/* Background threads, and a pool for parallel loops. */
#ifndef KVSTORE_BASE_THREADS_H
#define KVSTORE_BASE_THREADS_H

#include "kvstore/base/status.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

enum { WORKER_MAX_THREADS = 8 };

/* A thread, or a few alike, that start on first need, with the lock and the condition that they
 * share with their owner. They take no signals. */
typedef struct worker {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t threads[WORKER_MAX_THREADS];
    unsigned started;
    bool stopping; /* guarded by lock */
} worker;

void worker_init(worker *self);

/* Starts threads until there are `count`. */
status worker_start(worker *self, unsigned count, void *(*run)(void *), void *argument);
void worker_destroy(worker *self);

/* With the lock held. worker_wait_for returns false if the time ran out. */
void worker_notify(worker *self);
void worker_wait(worker *self);
bool worker_wait_for(worker *self, double seconds);

/* A lock whose writers are not starved by a stream of readers. */
void shared_lock_init(pthread_rwlock_t *lock);

typedef struct thread_pool thread_pool;

/* `threads` counts the caller. */
status pool_create(unsigned threads, thread_pool **created);
void pool_destroy(thread_pool *pool);
unsigned pool_threads(const thread_pool *pool);

/* `lane` is below pool_threads, and no two tasks of one loop run on a lane at once. */
typedef status (*pool_task)(void *context, size_t index, unsigned lane);

/* Runs the tasks, and returns the failure of the lowest index, if any. While the pool is busy, as
 * in a nested loop, the caller runs them alone. */
status pool_run(thread_pool *pool, size_t count, pool_task task, void *context);

#endif
