#include "tbe/store/trainer.h"

#include "kvstore/base/clock.h"
#include "kvstore/base/log.h"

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

static void watch_disk_time(store_trainer *trainer)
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
    trainer->disk_watch_time = now;
    trainer->disk_watch_waited += waited;
}

status trainer_step(store_trainer *trainer, bool *round_started)
{
    trainer->changed = true;
    watch_disk_time(trainer);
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
