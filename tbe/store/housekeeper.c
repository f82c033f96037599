#include "tbe/store/housekeeper.h"

#include "kvstore/base/clock.h"

/* A trainer that is back sooner has no dense part to hide the work behind. */
static const double PAUSE_SECONDS = 500e-6;

/* A step may have this many forward passes before its dense part. */
enum { MOST_SHORT_ABSENCES = 64 };

typedef struct early_rows {
    buffer hashes;
    row_batch batch;
} early_rows;

/* Unlike a call, it never spills to make room. */
static status bring_in(headroom *room, uint32_t table, size_t count, early_rows *rows)
{
    row_shard *shard = room->monitor->shard;
    row_batch *batch = &rows->batch;
    if (!headroom_has(room, count * CALL_BYTES_PER_ID + shard_fetch_bytes(shard, table, count)))
        return STATUS_OK;
    TRY(shard_find(shard, table, rows->hashes.data, count, batch));
    TRY(shard_fetch_early(batch));
    if (!headroom_has(room, shard_growth(batch, true))) return STATUS_OK;
    TRY(shard_reserve(batch, true));
    shard_commit_early(batch, *room->monitor->now);
    return STATUS_OK;
}

/* Returns false if the table's rows are still being read. */
static bool tend_table(housekeeper *self, uint32_t table, early_rows *rows)
{
    const memory_monitor *monitor = self->eviction->monitor;
    const table_policy *policy = &monitor->tables[table];
    /* A round expires a row in memory as it sweeps past, but one on disk only as it ends. */
    if (policy->action != ACTION_SPILL || expiry_is_set(&policy->expire)) return true;
    size_t count = 0;
    if (!shard_list_prefetched(monitor->shard, table, *monitor->now, &rows->hashes, &count))
        return false;
    if (count) (void)bring_in(self->eviction->room, table, count, rows);
    return true;
}

/* Task 0 is the round's slice, and each other is a table. Returns the task to do next. */
static uint32_t do_task(housekeeper *self, uint32_t task, early_rows *rows)
{
    bool is_done = true;
    pthread_rwlock_wrlock(self->store_lock);
    if (!self->may_work)
        is_done = false;
    else if (task)
        is_done = tend_table(self, task - 1, rows);
    else
        evictor_work_ahead(self->eviction);
    pthread_rwlock_unlock(self->store_lock);
    return task + is_done;
}

/* It drops the thread's lock meanwhile, and returns once a later call has come. */
static void answer_call(housekeeper *self, uint64_t call, early_rows *rows)
{
    uint32_t tasks = 1 + shard_table_count(self->eviction->monitor->shard);
    bool pauses = true;
    for (uint32_t task = 0; task < tasks;) {
        if (pauses) background_wait_for(&self->thread, PAUSE_SECONDS);
        if (!self->may_work || self->calls != call || self->thread.stopping) return;
        pthread_mutex_unlock(&self->thread.lock);
        uint32_t next = do_task(self, task, rows);
        pthread_mutex_lock(&self->thread.lock);
        pauses = next == task;
        task = next;
    }
}

static void *keep_house(void *argument)
{
    housekeeper *self = argument;
    (void)pthread_setname_np(pthread_self(), "ebbkv-keeper");
    pthread_mutex_lock(&self->thread.lock);
    for (uint64_t answered = 0; !self->thread.stopping;) {
        if (answered == self->calls) {
            background_wait(&self->thread);
            continue;
        }
        early_rows rows = {0};
        answer_call(self, answered = self->calls, &rows);
        row_batch_free(&rows.batch);
        buffer_free(&rows.hashes);
    }
    pthread_mutex_unlock(&self->thread.lock);
    return NULL;
}

void housekeeper_init(housekeeper *self, evictor *eviction, pthread_rwlock_t *store_lock)
{
    *self = (housekeeper){.eviction = eviction, .store_lock = store_lock};
    background_init(&self->thread);
}

void housekeeper_destroy(housekeeper *self)
{
    housekeeper_interrupt(self);
    background_destroy(&self->thread);
}

void housekeeper_call(housekeeper *self)
{
    if (!evictor_may_work_ahead(self->eviction)) return;
    self->called_at = monotonic_seconds();
    if (self->short_absences >= MOST_SHORT_ABSENCES) return;
    pthread_mutex_lock(&self->thread.lock);
    self->may_work = background_start(&self->thread, 1, keep_house, self) == STATUS_OK;
    self->calls++;
    background_notify(&self->thread);
    pthread_mutex_unlock(&self->thread.lock);
}

void housekeeper_note_return(housekeeper *self)
{
    /* Again, as another thread's call may have ended while this one waited. */
    housekeeper_interrupt(self);
    if (self->called_at == 0) return;
    bool was_short = monotonic_seconds() - self->called_at < 2 * PAUSE_SECONDS;
    self->short_absences = was_short ? MIN(self->short_absences + 1, MOST_SHORT_ABSENCES) : 0;
    self->called_at = 0;
}
