#include "tbe/store/disk_watch.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"
#include "kvstore/base/text.h"
#include "tbe/config/review.h"

#include <inttypes.h>

static const double LOOK_SECONDS = 2, GROWTH_MEMORY_SECONDS = 600, TRAFFIC_MEMORY_SECONDS = 60;
static const double LEAST_SECONDS_TO_FORECAST = 60, FULL_SOON_SECONDS = 3600;

/* A read from flash, with others beside it, takes well under this. */
static const double SLOW_READ_SECONDS = 500e-6;

static id_traffic count_ids(const row_shard *shard)
{
    id_traffic all = {0};
    for (uint32_t t = 0; t < shard_table_count(shard); t++) {
        const table_counters *counts = shard_counters(shard, t);
        all.ids += counts->device_hits + counts->memory_hits + counts->disk_reads +
                   counts->inserts + counts->unknown;
        all.from_disk += counts->disk_reads;
        all.spilled += counts->spilled;
    }
    return all;
}

static void note_look(disk_watch *self, const disk_usage *disk, double now)
{
    self->time = now;
    self->waited = disk->wait_seconds;
    self->live_bytes = disk->live_bytes;
    self->traffic = count_ids(self->log->monitor->shard);
}

void disk_watch_start(disk_watch *self)
{
    disk_usage disk = shard_disk_usage(self->log->monitor->shard);
    self->forgotten_when_warned = 0;
    note_look(self, &disk, monotonic_seconds());
}

void disk_watch_scratch(disk_watch *self)
{
    if (self->has_seen_scratch) return;
    self->has_seen_scratch = true;
    review_scratch(self->database->scratch.path.chars, review_log, &self->log->rank);
}

#define WARN(self, format, ...)                                                                    \
    log_line(LOG_WARNING, "rank %u, step %u: " format, (self)->log->rank,                          \
             (self)->log->monitor->now->step - 1, __VA_ARGS__)

static void explain_waiting(const disk_watch *self, id_traffic now, double waited, double elapsed)
{
    const memory_monitor *monitor = self->log->monitor;
    uint64_t reads = now.from_disk - self->traffic.from_disk;
    double each = waited / (double)MAX(reads, 1);
    char cause[256];
    if (reads && each > SLOW_READ_SECONDS)
        (void)snprintf(cause, sizeof cause,
                       "The disk is slow: prefetch the next batch, or move `scratch`");
    else if (reads && 4 * self->recent_spills >= self->recent_reads)
        (void)snprintf(cause, sizeof cause,
                       "Memory is too small for the rows in use: the store holds %s, and %.0f rows "
                       "leave it for each 100 that come back. Give it more",
                       size_label((int64_t)monitor_store_bytes(monitor)).chars,
                       100 * self->recent_spills / self->recent_reads);
    else if (reads)
        (void)snprintf(cause, sizeof cause,
                       "Few rows have left memory of late, so it is still filling, or these are "
                       "lookups, which leave rows on disk");
    else
        (void)snprintf(cause, sizeof cause, "The time went to looking for new ids on disk");
    WARN(self,
         "disk reads dominate the step time, with %.1f s of waiting in the last %.1f s: %" PRIu64
         " ids, or %.1f%% of all, came from disk, at %.0f us each. %s",
         waited, elapsed, reads, 100 * (double)reads / (double)MAX(now.ids - self->traffic.ids, 1),
         reads ? each * 1e6 : 0, cause);
}

static void watch_waiting(disk_watch *self, const disk_usage *disk, double elapsed)
{
    id_traffic now = count_ids(self->log->monitor->shard);
    double kept = exp(-elapsed / TRAFFIC_MEMORY_SECONDS),
           waited = disk->wait_seconds - self->waited;
    self->recent_reads =
        self->recent_reads * kept + (double)(now.from_disk - self->traffic.from_disk);
    self->recent_spills =
        self->recent_spills * kept + (double)(now.spilled - self->traffic.spilled);
    if (waited > elapsed / 2 && log_is_due(&self->slow_spells))
        explain_waiting(self, now, waited, elapsed);
}

double disk_watch_growth(const disk_watch *self, const disk_usage *disk)
{
    if (self->grown_seconds <= 0) return 0;
    double overhead = disk->live_bytes ? (double)disk->file_bytes / (double)disk->live_bytes : 1;
    return self->grown_bytes / self->grown_seconds * CLAMP(overhead, 1, 2);
}

double seconds_until_full(double growth, uint64_t file_bytes, uint64_t room, uint64_t limit)
{
    if (growth <= 0 || (limit && limit <= file_bytes + room)) return -1;
    return (double)room / growth;
}

static void watch_filling(disk_watch *self, const disk_usage *disk, double elapsed)
{
    double kept = exp(-elapsed / GROWTH_MEMORY_SECONDS);
    self->grown_bytes =
        self->grown_bytes * kept + (double)disk->live_bytes - (double)self->live_bytes;
    self->grown_seconds = self->grown_seconds * kept + elapsed;
    if (self->grown_seconds < LEAST_SECONDS_TO_FORECAST || self->grown_bytes <= 0) return;
    uint64_t room = database_free_bytes(self->database);
    double growth = disk_watch_growth(self, disk);
    double left = seconds_until_full(growth, disk->file_bytes, room, (uint64_t)self->limit->value);
    if (left < 0 || left > 2 * FULL_SOON_SECONDS) self->seconds_left_when_warned = 0;
    /* Again each time that it has halved. */
    double due =
        self->seconds_left_when_warned > 0 ? self->seconds_left_when_warned / 2 : FULL_SOON_SECONDS;
    if (left < 0 || left >= due || due < LEAST_SECONDS_TO_FORECAST / 2) return;
    self->seconds_left_when_warned = fmax(left, 1);
    WARN(self,
         "the disk will be full in about %.0f min: the files take %s and grow by %s a second, "
         "and %s is free. Set `expire` or `disk.limit`",
         left / 60, size_label((int64_t)disk->file_bytes).chars, size_label((int64_t)growth).chars,
         size_label((int64_t)room).chars);
}

/* At each doubling, so that a store that lives at its limit does not flood. */
static void watch_forgetting(disk_watch *self, const disk_usage *disk)
{
    if (disk->forgotten_rows <= 2 * self->forgotten_when_warned) return;
    self->forgotten_when_warned = disk->forgotten_rows;
    WARN(self,
         "the files are at `disk.limit`, with %s, so the rows that were spilled longest ago are "
         "being forgotten: %" PRIu64 " so far",
         size_label((int64_t)disk->file_bytes).chars, disk->forgotten_rows);
}

void disk_watch_step(disk_watch *self)
{
    row_shard *shard = self->log->monitor->shard;
    disk_usage disk = shard_disk_usage(shard);
    watch_forgetting(self, &disk);
    if (!self->has_seen_scratch && shard_uses_disk(shard) && count_ids(shard).spilled)
        disk_watch_scratch(self);
    double now = monotonic_seconds(), elapsed = now - self->time;
    if (elapsed < LOOK_SECONDS) return;

    watch_waiting(self, &disk, elapsed);
    if (shard_take_failure(shard) != STATUS_OK && log_is_due(&self->collector_failures))
        WARN(self, "dead rows keep their disk space for now: %s", status_message());
    watch_filling(self, &disk, elapsed);
    explain_expiry_on_disk(self->log);
    note_look(self, &disk, now);
}
