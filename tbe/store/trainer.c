#include "tbe/store/trainer.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"
#include "kvstore/base/text.h"

#include <inttypes.h>
#include <stdlib.h>

static const double DISK_WATCH_SECONDS = 2;

status trainer_lock_path(store_trainer *trainer, const char *path)
{
    TRY(writer_lock_take(path, &trainer->lock));
    /* With the lock held, whatever a killed writer left on any host is dead. */
    file_path scratch;
    TRY(path_format(&scratch, "%s/scratch", path));
    return scratch_clear(scratch.chars);
}

static void watch_disk(store_trainer *trainer)
{
    const memory_monitor *monitor = trainer->eviction.monitor;
    double now = monotonic_seconds();
    double elapsed = now - trainer->disk_watch_time;
    if (elapsed < DISK_WATCH_SECONDS) return;
    double waited = shard_disk_usage(monitor->shard).wait_seconds - trainer->disk_watch_waited;
    if (waited > elapsed / 2 && log_is_due(&trainer->disk_bound_spells))
        log_line(
            LOG_WARNING,
            "rank %u, step %u: disk reads dominate the step time, with %.1f s of waiting in the "
            "last %.1f s. Give the store more memory, or prefetch the next batch",
            trainer->eviction.comm->rank, monitor->now->step - 1, waited, elapsed);
    if (shard_take_failure(monitor->shard) != STATUS_OK && log_is_due(&trainer->collector_failures))
        log_line(LOG_WARNING, "rank %u, step %u: dead rows keep their disk space for now: %s",
                 trainer->eviction.comm->rank, monitor->now->step - 1, status_message());
    trainer->disk_watch_time = now;
    trainer->disk_watch_waited += waited;
}

static void watch_forgetting(store_trainer *trainer)
{
    const memory_monitor *monitor = trainer->eviction.monitor;
    disk_usage disk = shard_disk_usage(monitor->shard);
    /* At each doubling, so that a store that lives at its limit does not flood. */
    if (disk.forgotten_rows <= 2 * trainer->forgotten_when_warned) return;
    trainer->forgotten_when_warned = disk.forgotten_rows;
    log_line(LOG_WARNING,
             "rank %u, step %u: the files are at `disk.limit`, with %s, so the rows that were "
             "spilled longest ago are being forgotten: %" PRIu64 " so far",
             trainer->eviction.comm->rank, monitor->now->step - 1,
             size_label((int64_t)disk.file_bytes).chars, disk.forgotten_rows);
}

status trainer_step(store_trainer *trainer, bool *round_started)
{
    trainer->changed = true;
    watch_disk(trainer);
    watch_forgetting(trainer);
    return evictor_step(&trainer->eviction, round_started);
}

void trainer_destroy(store_trainer *trainer)
{
    if (!trainer) return;
    evictor_free(&trainer->eviction);
    database_remove(&trainer->database);
    writer_lock_release(trainer->lock);
    free(trainer);
}
