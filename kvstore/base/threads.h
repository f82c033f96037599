/* Background threads, and a pool for parallel loops. */
#pragma once

#include "kvstore/base/alloc.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

/* A thread, or a few alike, that start on first need, with the lock and the condition that they
 * share with their owner. They take no signals. */
typedef struct background {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    buffer threads; /* of pthread_t */
    unsigned started;
    bool stopping; /* guarded by lock */
} background;

void background_init(background *self);

/* Starts threads until there are `count`. */
status background_start(background *self, unsigned count, void *(*run)(void *), void *argument);
void background_destroy(background *self);

/* Call these with `lock` held. background_wait_for returns false if the time ran out. */
void background_notify(background *self);
void background_wait(background *self);
bool background_wait_for(background *self, double seconds);

/* A lock that is held for microseconds, so that spinning costs less than sleeping. */
void brief_lock_init(pthread_mutex_t *lock);

/* A lock whose writers are not starved by a stream of readers. */
void shared_lock_init(pthread_rwlock_t *lock);

typedef struct thread_pool thread_pool;

/* `threads` counts the caller. */
status pool_create(unsigned threads, thread_pool **created);
void pool_destroy(thread_pool *pool);
unsigned pool_threads(const thread_pool *pool);

/* `worker` is below pool_threads, and no two tasks of one loop run on a worker at once. */
typedef status (*pool_task)(void *context, size_t index, unsigned worker);

/* Runs the tasks, and returns the failure of the lowest index, if any. While the pool is busy, as
 * in a nested loop, the caller runs them alone. */
status pool_run(thread_pool *pool, size_t count, pool_task task, void *context);
