#include "tbe/store/trainer.h"

#include <stdlib.h>

status trainer_lock_path(store_trainer *trainer, const char *path)
{
    TRY(checkpoint_lock_path(path, &trainer->lock));
    file_path scratch;
    TRY(path_format(&scratch, "%s/scratch", path));
    return scratch_clear(scratch.chars, path);
}

status trainer_init(store_trainer *trainer, const table_catalog *catalog,
                    training_progress *progress, headroom *room, communicator *comm)
{
    TRY(evictor_init(&trainer->eviction, room, comm));
    trainer->disk = (disk_watch){&trainer->eviction.log, &trainer->database,
                                 .limit = &catalog->config.disk_limit};
    return clock_init(&trainer->clock, catalog, progress, comm->rank);
}

void trainer_start(store_trainer *trainer)
{
    clock_start(&trainer->clock);
    evictor_start(&trainer->eviction);
    disk_watch_start(&trainer->disk);
    /* A default folder matters only to a store that comes to spill. */
    if (trainer->clock.catalog->config.scratch) disk_watch_scratch(&trainer->disk);
}

status trainer_step(store_trainer *trainer, bool *round_started)
{
    trainer->changed = true;
    disk_watch_step(&trainer->disk);
    return evictor_step(&trainer->eviction, round_started);
}

void trainer_destroy(store_trainer *trainer)
{
    if (!trainer) return;
    evictor_free(&trainer->eviction);
    clock_free(&trainer->clock);
    database_remove(&trainer->database);
    writer_lock_release(trainer->lock);
    free(trainer);
}
