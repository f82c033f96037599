#include "kvstore/checkpoint/database.h"

#include "kvstore/memory/capture.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

status database_create(live_database *database, const char *parent, int64_t host, row_shard *shard,
                       const uint32_t *numbers, const disk_settings *settings)
{
    TRY(scratch_create(parent, host, &database->scratch));
    TRY(path_format(&database->folder, "%s/rows", database->scratch.path.chars));
    TRY(path_format(&database->staged, "%s/staged", database->scratch.path.chars));
    row_shape *shapes;
    TRY(ALLOC(shapes, shard->table_count));
    for (uint32_t t = 0; t < shard->table_count; t++) {
        shard->tables[t].number = numbers[t];
        shapes[numbers[t]] = *table_shape(&shard->tables[t]);
    }
    tier_options options = {shapes, shard->table_count, *settings};
    status result = tier_create(database->folder.chars, &options, &shard->cold);
    free(shapes);
    return result;
}

void database_remove(live_database *database)
{
    scratch_remove(&database->scratch);
    shard_manifest_free(&database->ancestor.shard);
}

size_t database_memory_to_save(const row_shard *shard)
{
    uint64_t rows = 0, bytes = 0;
    for (uint32_t t = 0; t < shard->table_count; t++) {
        table_usage usage = shard_table_usage(shard, t);
        rows += usage.rows;
        bytes += usage.row_bytes;
    }
    return tier_memory_to_save(shard->cold, rows, bytes);
}

status database_cut(row_shard *shard, shard_manifest *written)
{
    written->table_count = shard->table_count;
    TRY(ALLOC(written->resident, shard->table_count));
    for (const row_table *table = shard->tables; table < shard->tables + shard->table_count;
         table++)
        written->resident[table->number] =
            (resident_counts){table->sets[SET_ADMITTED].count, table->sets[SET_UNADMITTED].count};
    return capture_begin(shard);
}

status database_capture(row_shard *shard, double seconds, bool *done)
{
    status result = capture_advance(shard, seconds);
    *done = !shard->capture;
    return result;
}

void database_give_up(row_shard *shard)
{
    capture_give_up(shard);
}

status database_write(const live_database *database, row_shard *shard, const shard_target *target,
                      shard_manifest *written, file_digest *digest)
{
    const char *staged = database->staged.chars;
    status result = tier_link_cut(shard->cold, staged);
    if (result == STATUS_OK)
        result = checkpoint_write_shard(target->path, target->id, target->rank, staged,
                                        target->ancestor, written, digest);
    failure outcome;
    failure_capture(&outcome, result);
    (void)folder_remove(staged);
    return failure_raise(&outcome);
}

void database_note_checkpoints(live_database *database, row_shard *shard, const char *path,
                               uint32_t rank, bool linked)
{
    struct stat scratch, kept;
    if (linked && fstat(database->scratch.file, &scratch) == 0 && stat(path, &kept) == 0 &&
        scratch.st_dev == kept.st_dev)
        tier_mark_shared(shard->cold);
    (void)checkpoint_measure(path, rank, shard->ranks, &database->checkpoint_bytes);
}

uint64_t database_free_bytes(const live_database *database)
{
    struct statvfs system;
    if (fstatvfs(database->scratch.file, &system) != 0) return 0;
    return (uint64_t)system.f_bavail * system.f_frsize;
}
