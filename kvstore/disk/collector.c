#include "kvstore/disk/collector.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/threads.h"
#include "kvstore/disk/collect.h"
#include "kvstore/disk/sorted_index.h"

#include <stdlib.h>

/* With the runs that are under way, this keeps the files under twice the live bytes. Waiting that
 * long lets more rows die before their run is copied. */
static const double MOST_BYTES_PER_LIVE = 1.85;
static const double REST_SECONDS = 1, AUDIT_TIME_SHARE = 0.1;

/* Runs are joined JOIN_WIDTH at a time, and grow so that JOIN_WIDTH * FULL_RUNS hold all rows. */
enum { JOIN_WIDTH = 8, FULL_RUNS = 1024, TOLERATED_BYTES = 32 * 1024 };

struct collector {
    run_set *set;
    size_t run_bytes;
    uint64_t limit;

    pthread_mutex_t working; /* one job at a time. Guards these, and comes before the set's locks */
    buffer by_age, order;
    double next_audit;

    background thread; /* its lock guards the rest */
    bool woken, new_rule;
    failure failed;
};

/* ---- Choosing runs ---- */

/* Runs that are next to each other in age. Collecting only such runs keeps the rows' ages. */
typedef struct window {
    size_t first, count;
    bool forgets;
} window;

typedef struct survey {
    run **runs; /* the sealed ones, oldest first */
    size_t count;
    uint64_t target_bytes; /* of a new run */
    uint64_t dead_bytes;   /* in these runs. One that is not sealed only looks dead */
} survey;

static status take_survey(collector *self, survey *all)
{
    const run_set *set = self->set;
    TRY(buffer_reserve(&self->order, 2 * set->run_count * sizeof(sort_item)));
    TRY(buffer_reserve(&self->by_age, set->run_count * sizeof(run *)));
    sort_item *order = self->order.data;
    *all = (survey){.runs = self->by_age.data,
                    .count = 0,
                    .target_bytes = MAX(self->run_bytes, MIN(set->live_bytes / FULL_RUNS, GIB))};
    for (size_t i = 0; i < set->run_count; i++)
        if (run_at(set, i)->sealed) order[all->count++] = (sort_item){run_at(set, i)->age, i};
    sort_items(order, all->count);
    for (size_t i = 0; i < all->count; i++) {
        all->runs[i] = run_at(set, order[i].value);
        all->dead_bytes += run_bytes(all->runs[i]) - all->runs[i]->live_bytes;
    }
    return STATUS_OK;
}

static window first_empty(const survey *all)
{
    for (size_t i = 0; i < all->count; i++)
        if (!all->runs[i]->live_bytes) return (window){.first = i, .count = 1};
    return (window){0};
}

/* The one that frees the most for each byte that it copies. A new file counts as some bytes too. */
static window emptiest(const survey *all)
{
    window best = {0};
    double best_gain = 0;
    for (size_t first = 0; first < all->count; first++) {
        uint64_t live = 0, bytes = 0;
        for (size_t last = first; last < all->count; last++) {
            live += all->runs[last]->live_bytes;
            bytes += run_bytes(all->runs[last]);
            if (last > first && live > all->target_bytes) break;
            double gain = (double)(bytes - live) / ((double)live + (double)all->target_bytes / 4);
            if (gain <= best_gain) continue;
            best_gain = gain;
            best = (window){.first = first, .count = last - first + 1};
        }
    }
    return best;
}

static window oldest_to_forget(const survey *all)
{
    for (size_t i = 0; i < all->count; i++)
        if (all->runs[i]->live_bytes > all->runs[i]->resident_bytes) return (window){i, 1, true};
    return (window){0};
}

/* No run may be most of the window, or one large run would be copied for each few small ones. */
static window many_small(const survey *all)
{
    for (size_t first = 0; first < all->count; first++) {
        uint64_t live = 0, largest = 0;
        size_t end = first;
        for (; end < all->count && live + all->runs[end]->live_bytes <= all->target_bytes; end++) {
            live += all->runs[end]->live_bytes;
            largest = MAX(largest, all->runs[end]->live_bytes);
        }
        if (end - first >= JOIN_WIDTH && largest <= live / 2)
            return (window){.first = first, .count = end - first};
    }
    return (window){0};
}

static window choose(const collector *self, const survey *all, uint64_t file_bytes, bool compacting)
{
    const run_set *set = self->set;
    uint64_t dead = all->dead_bytes, live = set->run_bytes - dead;
    bool over_limit = self->limit && file_bytes > self->limit;
    bool wasteful = (double)file_bytes > MOST_BYTES_PER_LIVE * (double)live &&
                    dead > live / 8 + TOLERATED_BYTES;
    window chosen = first_empty(all);
    if (!chosen.count && (compacting || wasteful || (over_limit && dead > file_bytes / 8)))
        chosen = emptiest(all);
    if (!chosen.count && over_limit) chosen = oldest_to_forget(all);
    return chosen.count ? chosen : many_small(all);
}

/* ---- Jobs. All are called with `working` held ---- */

static status collect_one(collector *self, bool compacting, bool *worked)
{
    run_set *set = self->set;
    uint64_t file_bytes = blobs_measure(set->blobs).file_bytes;
    survey all;
    pthread_mutex_lock(&set->lock);
    status result = take_survey(self, &all);
    window chosen = result == STATUS_OK && !set->cut_is_open
                        ? choose(self, &all, file_bytes, compacting)
                        : (window){0};
    pthread_mutex_unlock(&set->lock);
    *worked = chosen.count != 0;
    if (!*worked) return result;
    return runs_collect(set, all.runs + chosen.first, chosen.count, chosen.forgets);
}

static status audit(collector *self, bool thoroughly)
{
    run_set *set = self->set;
    survey all;
    pthread_mutex_lock(&set->lock);
    status result = take_survey(self, &all);
    pthread_mutex_unlock(&set->lock);
    TRY(result);
    for (size_t i = 0; i < all.count && !set->closing; i++) {
        TRY(run_expire(set, all.runs[i], thoroughly));
        TRY(index_flush_if_due(set, false));
    }
    return STATUS_OK;
}

static status audit_if_due(collector *self, bool now)
{
    double started = monotonic_seconds();
    pthread_mutex_lock(&self->thread.lock);
    bool due = self->new_rule && (now || started >= self->next_audit);
    self->new_rule &= !due;
    pthread_mutex_unlock(&self->thread.lock);
    if (!due) return STATUS_OK;
    status result = audit(self, false);
    self->next_audit = started + (monotonic_seconds() - started) / AUDIT_TIME_SHARE;
    return result;
}

/* The index and the runs each get a turn, so that neither can starve the other. */
static status work_once(collector *self, bool compacting, bool *worked)
{
    bool collected = false, merged = false;
    *worked = false;
    TRY(blobs_sweep(self->set->blobs));
    TRY(index_flush_if_due(self->set, false));
    TRY(index_merge(self->set, false, &merged));
    if (merged) TRY(blobs_sweep(self->set->blobs));
    TRY(collect_one(self, compacting, &collected));
    *worked = collected || merged;
    return STATUS_OK;
}

static void *work_behind(void *argument)
{
    collector *self = argument;
    (void)pthread_setname_np(pthread_self(), "ebbkv-collector");
    pthread_mutex_lock(&self->thread.lock);
    while (!self->thread.stopping) {
        self->woken = false;
        pthread_mutex_unlock(&self->thread.lock);
        bool worked = false;
        pthread_mutex_lock(&self->working);
        status result = audit_if_due(self, false);
        if (result == STATUS_OK) result = work_once(self, false, &worked);
        pthread_mutex_unlock(&self->working);

        pthread_mutex_lock(&self->thread.lock);
        if (result != STATUS_OK) failure_capture(&self->failed, result);
        /* Rows also die without a write, when they go back into memory. */
        if (!self->thread.stopping && (result != STATUS_OK || !(worked || self->woken)))
            background_wait_for(&self->thread, REST_SECONDS);
    }
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

/* ---- Calls ---- */

status collector_create(run_set *set, size_t run_bytes, uint64_t limit, collector **created)
{
    TRY(ALLOC(*created, 1));
    **created = (collector){.set = set, .run_bytes = run_bytes, .limit = limit};
    pthread_mutex_init(&(*created)->working, NULL);
    background_init(&(*created)->thread);
    return STATUS_OK;
}

void collector_destroy(collector *self)
{
    if (!self) return;
    self->set->closing = true;
    background_destroy(&self->thread);
    pthread_mutex_destroy(&self->working);
    buffer_free(&self->by_age);
    buffer_free(&self->order);
    free(self);
}

void collector_resize(collector *self, size_t run_bytes, uint64_t limit)
{
    pthread_mutex_lock(&self->working);
    self->run_bytes = run_bytes;
    self->limit = limit;
    pthread_mutex_unlock(&self->working);
}

status collector_retire_rules(collector *self)
{
    pthread_mutex_lock(&self->working);
    pthread_mutex_lock(&self->set->lock);
    status result = rules_retire(&self->set->rules, self->set->next_address);
    pthread_mutex_unlock(&self->set->lock);
    pthread_mutex_unlock(&self->working);
    return result;
}

void collector_wake(collector *self, bool new_rule)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = background_start(&self->thread, 1, work_behind, self);
    if (result != STATUS_OK) failure_capture(&self->failed, result);
    self->woken = true;
    self->new_rule |= new_rule;
    background_notify(&self->thread);
    pthread_mutex_unlock(&self->thread.lock);
}

void collector_settle(collector *self, double seconds)
{
    double deadline = monotonic_seconds() + seconds;
    pthread_mutex_lock(&self->working);
    status result = audit_if_due(self, true);
    for (bool worked = true; worked && result == STATUS_OK && monotonic_seconds() < deadline;)
        result = work_once(self, false, &worked);
    pthread_mutex_unlock(&self->working);
}

static status compact(collector *self)
{
    run_set *set = self->set;
    /* A checkpoint that was given up may have left outdated copies live. */
    TRY(index_flush_now(set, true));
    TRY(audit(self, true));
    for (bool worked = true; worked;) TRY(work_once(self, true, &worked));
    TRY(index_flush_now(set, false));
    bool merged;
    TRY(index_merge(set, true, &merged));
    return blobs_sweep(set->blobs);
}

status collector_compact(collector *self)
{
    pthread_mutex_lock(&self->working);
    status result = compact(self);
    pthread_mutex_unlock(&self->working);
    return result;
}

status collector_take_failure(collector *self)
{
    pthread_mutex_lock(&self->thread.lock);
    status result = failure_raise(&self->failed);
    self->failed.code = STATUS_OK;
    pthread_mutex_unlock(&self->thread.lock);
    return result;
}
