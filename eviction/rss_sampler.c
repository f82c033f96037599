#include "eviction/rss_sampler.h"

#include "kvstore/base/arith.h"
#include "kvstore/base/clock.h"
#include "kvstore/base/threads.h"

#include <stdlib.h>

/* A peak that matters takes many milliseconds to fault in. A long step is sampled less often, and
 * an idle store hardly at all. */
static const double SHORTEST_PERIOD = 0.001, LONGEST_PERIOD = 0.25, PERIOD_PER_STEP_TIME = 0.005;

struct rss_sampler {
    const meminfo *source;
    background thread; /* its lock guards the rest */
    bool sampling;
    double taken_at;
    int64_t highest;
};

static void *sample(void *argument)
{
    rss_sampler *self = argument;
    (void)pthread_setname_np(pthread_self(), "ebbkv-sampler");
    pthread_mutex_lock(&self->thread.lock);
    while (!self->thread.stopping) {
        if (!self->sampling) {
            background_wait(&self->thread);
            continue;
        }
        int64_t resident = meminfo_process(self->source).resident;
        self->highest = MAX(self->highest, resident);
        double period = (monotonic_seconds() - self->taken_at) * PERIOD_PER_STEP_TIME;
        background_wait_for(&self->thread, CLAMP(period, SHORTEST_PERIOD, LONGEST_PERIOD));
    }
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

status sampler_create(const meminfo *source, rss_sampler **created)
{
    TRY(ALLOC(*created, 1));
    (*created)->source = source;
    background_init(&(*created)->thread);
    return STATUS_OK;
}

void sampler_destroy(rss_sampler *self)
{
    if (!self) return;
    background_destroy(&self->thread);
    free(self);
}

int64_t sampler_take(rss_sampler *self, bool go_on)
{
    double now = monotonic_seconds();
    pthread_mutex_lock(&self->thread.lock);
    int64_t highest = self->highest;
    bool is_dozing =
        !self->sampling || (now - self->taken_at) * PERIOD_PER_STEP_TIME > 2 * SHORTEST_PERIOD;
    self->highest = 0;
    self->taken_at = now;
    /* Without the thread there is still VmHWM, and the next call tries again. */
    self->sampling = go_on && background_start(&self->thread, 1, sample, self) == STATUS_OK;
    if (self->sampling && is_dozing) background_notify(&self->thread);
    pthread_mutex_unlock(&self->thread.lock);
    return highest;
}
