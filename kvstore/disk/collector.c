#include "kvstore/disk/collector.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/threads.h"
#include "kvstore/disk/sorted_index.h"

#include <stdlib.h>

/* With the files that are under way, this keeps them all under twice the live bytes. Waiting that
 * long lets more rows die before their file is copied. */
static const double MOST_BYTES_PER_LIVE = 1.85;
static const double REST_SECONDS = 1, AUDIT_TIME_SHARE = 0.1;

/* Files are joined JOIN_WIDTH at a time, and grow so that JOIN_WIDTH * FULL_FILES hold all rows. */
enum { JOIN_WIDTH = 8, FULL_FILES = 1024, TOLERATED_BYTES = 32 * 1024 };

struct collector {
    disk_state *state;
    file_store *files;
    _Atomic size_t budget, spill_bytes;
    _Atomic uint64_t limit;

    pthread_mutex_t working; /* one job at a time. Guards next_audit */
    double next_audit;

    background thread; /* its lock guards the rest */
    bool woken, new_rule;
    failure failed;
};

/* ---- Choosing files ---- */

/* The row files that may be collected, oldest first. */
typedef struct survey {
    file_survey listed;
    const surveyed_file *files;
    size_t count;
    uint64_t live_bytes, resident_bytes, dead_bytes;
    uint64_t target_bytes; /* of a new file */
} survey;

/* Free `listed` even after a failure. */
static status take_survey(const collector *self, survey *all)
{
    *all = (survey){0};
    TRY(state_survey(self->state, &all->listed));
    surveyed_file *files = all->listed.files;
    for (size_t i = 0; i < all->listed.count; i++) {
        surveyed_file each = files[i];
        /* Copying may never empty a damaged file, so it waits for a purge, at the end of the list.
         */
        if (each.file->data->damaged && each.live_bytes) continue;
        files[i] = files[all->count];
        files[all->count++] = each;
        all->live_bytes += each.live_bytes;
        all->resident_bytes += each.resident_bytes;
        all->dead_bytes += row_file_bytes(each.file) - each.live_bytes;
    }
    all->files = files;
    all->target_bytes = MAX(self->spill_bytes, MIN(all->live_bytes / FULL_FILES, GIB));
    return STATUS_OK;
}

/* Files that are next to each other in age. Collecting only such files keeps the rows' ages. */
typedef struct window {
    size_t first, count;
} window;

static window first_empty(const survey *all)
{
    for (size_t i = 0; i < all->count; i++)
        if (!all->files[i].live_bytes) return (window){i, 1};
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
            live += all->files[last].live_bytes;
            bytes += row_file_bytes(all->files[last].file);
            if (last > first && live > all->target_bytes) break;
            double gain = (double)(bytes - live) / ((double)live + (double)all->target_bytes / 4);
            if (gain <= best_gain) continue;
            best_gain = gain;
            best = (window){first, last - first + 1};
        }
    }
    return best;
}

/* No file may be most of the window, or one large file would be copied for each few small ones. */
static window many_small(const survey *all)
{
    for (size_t first = 0; first < all->count; first++) {
        uint64_t live = 0, largest = 0;
        size_t end = first;
        for (; end < all->count && live + all->files[end].live_bytes <= all->target_bytes; end++) {
            live += all->files[end].live_bytes;
            largest = MAX(largest, all->files[end].live_bytes);
        }
        if (end - first >= JOIN_WIDTH && largest <= live / 2) return (window){first, end - first};
    }
    return (window){0};
}

static window choose(const survey *all, const state_usage *usage, uint64_t limit)
{
    uint64_t file_bytes = all->live_bytes + all->dead_bytes + usage->index_file_bytes;
    bool wasteful = (double)file_bytes > MOST_BYTES_PER_LIVE * (double)all->live_bytes &&
                    all->dead_bytes > all->live_bytes / 8 + TOLERATED_BYTES;
    /* Copies of rows in memory may pass the limit by themselves, and then a little waste is no
     * cause. */
    bool over_limit = limit && usage->file_bytes > limit &&
                      all->dead_bytes > MAX(limit / 16, all->resident_bytes / 2);
    window chosen = first_empty(all);
    if (!chosen.count && (wasteful || over_limit)) chosen = emptiest(all);
    return chosen.count ? chosen : many_small(all);
}

/* The file to forget, or NULL. The rows that are only on disk may take seven eighths of the limit,
 * and the rest is room for dead ones. A checkpoint adds no such row, so it forgets nothing. */
static const row_file *oldest_past_limit(const survey *all, const state_usage *usage,
                                         uint64_t limit)
{
    uint64_t only_on_disk = usage->bytes.live - usage->bytes.resident +
                            (usage->rows.live - usage->rows.resident) * sizeof(index_entry);
    for (size_t i = 0; limit && only_on_disk > limit - limit / 8 && i < all->count; i++)
        if (all->files[i].live_bytes > all->files[i].resident_bytes) return all->files[i].file;
    return NULL;
}

/* ---- Jobs. All are called with `working` held ---- */

static status collect_one(collector *self, bool *worked)
{
    /* It would copy rows that are about to die. The writer wakes it afterwards. */
    if (state_is_deleting(self->state)) return STATUS_OK;
    survey all;
    status result = take_survey(self, &all);
    state_usage usage = state_measure(self->state);
    const row_file *forgotten = oldest_past_limit(&all, &usage, self->limit);
    window chosen = forgotten ? (window){0} : choose(&all, &usage, self->limit);
    if (forgotten) state_forget(self->state, forgotten);
    if (chosen.count) result = collect_files(self->state, all.files + chosen.first, chosen.count);
    *worked = forgotten || chosen.count;
    survey_free(&all.listed);
    return result;
}

static status audit(collector *self, bool thoroughly)
{
    survey all;
    status result = take_survey(self, &all);
    for (size_t i = 0; i < all.count && result == STATUS_OK; i++) {
        result = collect_expired(self->state, &all.files[i], thoroughly);
        if (result == STATUS_OK) result = state_check_open(self->state);
        if (result == STATUS_OK) result = index_flush_if_due(self->state, self->budget, false);
    }
    survey_free(&all.listed);
    return result;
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

static status tend_index(collector *self, bool *merged)
{
    TRY(index_repair(self->state, self->budget));
    TRY(index_flush_if_due(self->state, self->budget, false));
    TRY(index_merge(self->state, self->budget, false, merged));
    return index_fit_filters(self->state, filter_share(self->budget));
}

/* The index and the rows each get a turn, so that neither can starve the other, even by failing. */
static status work_once(collector *self, bool *worked)
{
    bool merged = false, collected = false;
    failure index;
    failure_capture(&index, tend_index(self, &merged));
    status result = collect_one(self, &collected);
    *worked = collected || merged;
    status swept = files_sweep(self->files);
    return result != STATUS_OK ? result : swept != STATUS_OK ? swept : failure_raise(&index);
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
        if (result == STATUS_OK) result = work_once(self, &worked);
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

status collector_create(disk_state *state, file_store *files, const disk_settings *settings,
                        collector **created)
{
    TRY(ALLOC(*created, 1));
    **created = (collector){.state = state, .files = files};
    collector_resize(*created, settings);
    pthread_mutex_init(&(*created)->working, NULL);
    background_init(&(*created)->thread);
    return STATUS_OK;
}

void collector_destroy(collector *self)
{
    if (!self) return;
    background_destroy(&self->thread);
    pthread_mutex_destroy(&self->working);
    free(self);
}

void collector_resize(collector *self, const disk_settings *settings)
{
    self->budget = settings->budget;
    self->spill_bytes = write_buffer_share(settings);
    self->limit = settings->limit;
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
        result = work_once(self, &worked);
    pthread_mutex_unlock(&self->working);
}

status collector_purge(collector *self, const erasures *erased)
{
    pthread_mutex_lock(&self->working);
    status result = erased->of_all ? audit(self, true) : STATUS_OK;
    if (result == STATUS_OK) result = collect_purge(self->state, erased, self->budget);
    if (result == STATUS_OK) result = files_sweep(self->files);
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
