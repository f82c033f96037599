#include "kvstore/base/threads.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/clock.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* The loops of one call follow each other within microseconds, and waking a thread takes tens. */
static const double SPIN_SECONDS = 200e-6;

void background_init(background *self)
{
    *self = (background){0};
    pthread_mutex_init(&self->lock, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&self->changed, &attributes);
    pthread_condattr_destroy(&attributes);
}

status background_start(background *self, unsigned count, void *(*run)(void *), void *argument)
{
    for (; self->started < count; self->started++) {
        TRY(buffer_extend(&self->threads, count * sizeof(pthread_t)));
        sigset_t all, previous;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &previous);
        int error =
            pthread_create((pthread_t *)self->threads.data + self->started, NULL, run, argument);
        pthread_sigmask(SIG_SETMASK, &previous, NULL);
        if (error) return FAIL(STATUS_NO_MEMORY, "cannot start a thread: %s", strerror(error));
    }
    return STATUS_OK;
}

void background_destroy(background *self)
{
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    background_notify(self);
    pthread_mutex_unlock(&self->lock);
    for (unsigned i = 0; i < self->started; i++)
        pthread_join(((pthread_t *)self->threads.data)[i], NULL);
    buffer_free(&self->threads);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
}

void background_notify(background *self)
{
    pthread_cond_broadcast(&self->changed);
}

void background_wait(background *self)
{
    pthread_cond_wait(&self->changed, &self->lock);
}

bool background_wait_for(background *self, double seconds)
{
    struct timespec deadline = timespec_of(monotonic_seconds() + seconds);
    return pthread_cond_timedwait(&self->changed, &self->lock, &deadline) == 0;
}

void brief_lock_init(pthread_mutex_t *lock)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
#ifdef __GLIBC__
    pthread_mutexattr_settype(&attributes, PTHREAD_MUTEX_ADAPTIVE_NP);
#endif
    pthread_mutex_init(lock, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

void shared_lock_init(pthread_rwlock_t *lock)
{
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
#ifdef __GLIBC__
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
#endif
    pthread_rwlock_init(lock, &attributes);
    pthread_rwlockattr_destroy(&attributes);
}

struct thread_pool {
    background sync; /* the helpers: every worker but the caller */
    atomic_uint next_worker;
    atomic_bool busy;

    /* The loop under way. Written under sync.lock while no helper is inside. */
    pool_task task;
    void *context;
    size_t count;
    bool open;          /* helpers may still join */
    atomic_uint serial; /* of the loop */
    atomic_uint inside; /* helpers that joined and have not left */
    atomic_size_t next_index;
    size_t failed_index;
    failure failed;
};

static void run_tasks(thread_pool *pool, unsigned worker)
{
    for (size_t index; (index = atomic_fetch_add(&pool->next_index, 1)) < pool->count;) {
        status result = pool->task(pool->context, index, worker);
        if (result == STATUS_OK) continue;
        pthread_mutex_lock(&pool->sync.lock);
        if (index < pool->failed_index) {
            pool->failed_index = index;
            failure_capture(&pool->failed, result);
        }
        pthread_mutex_unlock(&pool->sync.lock);
    }
}

static void *help(void *argument)
{
    thread_pool *pool = argument;
    unsigned worker = atomic_fetch_add(&pool->next_worker, 1) + 1;
    for (unsigned seen = 0;;) {
        double give_up = monotonic_seconds() + SPIN_SECONDS;
        while (pool->serial == seen && monotonic_seconds() < give_up) sched_yield();

        pthread_mutex_lock(&pool->sync.lock);
        while (pool->serial == seen && !pool->sync.stopping) background_wait(&pool->sync);
        seen = pool->serial;
        bool stopping = pool->sync.stopping;
        bool joined = pool->open;
        if (joined) pool->inside++;
        pthread_mutex_unlock(&pool->sync.lock);

        if (stopping) return NULL;
        if (!joined) continue;
        run_tasks(pool, worker);
        pool->inside--;
    }
}

status pool_create(unsigned threads, thread_pool **created)
{
    thread_pool *pool;
    TRY(ALLOC(pool, 1));
    background_init(&pool->sync);
    status result = background_start(&pool->sync, MAX(threads, 1) - 1, help, pool);
    if (result == STATUS_OK)
        *created = pool;
    else
        pool_destroy(pool);
    return result;
}

void pool_destroy(thread_pool *pool)
{
    if (!pool) return;
    background_destroy(&pool->sync);
    free(pool);
}

unsigned pool_threads(const thread_pool *pool)
{
    return pool ? pool->sync.started + 1 : 1;
}

status pool_run(thread_pool *pool, size_t count, pool_task task, void *context)
{
    if (count < 2 || pool_threads(pool) < 2 || atomic_exchange(&pool->busy, true)) {
        for (size_t index = 0; index < count; index++) TRY(task(context, index, 0));
        return STATUS_OK;
    }
    pthread_mutex_lock(&pool->sync.lock);
    pool->task = task;
    pool->context = context;
    pool->count = pool->failed_index = count;
    pool->failed.code = STATUS_OK;
    pool->next_index = 0;
    pool->open = true;
    pool->serial++;
    background_notify(&pool->sync);
    pthread_mutex_unlock(&pool->sync.lock);

    run_tasks(pool, 0);

    pthread_mutex_lock(&pool->sync.lock);
    pool->open = false;
    pthread_mutex_unlock(&pool->sync.lock);
    while (pool->inside) sched_yield();
    status result = failure_raise(&pool->failed);
    pool->busy = false;
    return result;
}
