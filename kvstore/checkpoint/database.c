#include "kvstore/checkpoint/database.h"

#include "kvstore/memory/capture.h"

#include <stdlib.h>
#include <sys/statvfs.h>

status database_create(live_database *database, const char *parent, int64_t host, const char *path,
                       row_shard *shard, const uint32_t *numbers, const char *const *names,
                       const disk_settings *settings)
{
    disk_tables *tables = &database->tables;
    TRY(scratch_create(parent, host, path, &database->scratch));
    TRY(path_format(&database->folder, "%s/rows", database->scratch.path.chars));
    TRY(ALLOC(tables->shapes, shard->table_count));
    TRY(ALLOC(tables->names, shard->table_count));
    tables->count = shard->table_count;
    for (uint32_t t = 0; t < shard->table_count; t++) {
        shard->tables[t].number = numbers[t];
        ((row_shape *)tables->shapes)[numbers[t]] = *table_shape(&shard->tables[t]);
        TRY(alloc_string((char **)&tables->names[numbers[t]], names[t]));
    }
    database->settings = *settings;
    shard->buffer_bytes = write_buffer_share(settings);
    return tier_create(database->folder.chars, tables, settings, NULL, &shard->tier);
}

status database_adopt(live_database *database, row_shard *shard, const chosen_checkpoint *chosen,
                      uint32_t rank)
{
    const char *folder = database->folder.chars;
    shard_manifest *own = &database->ancestor.shard;
    database->ancestor.id = chosen->id;
    TRY(checkpoint_read_shard(chosen->path, chosen->id, &chosen->stored, rank, own));
    TRY(checkpoint_verify_shard(chosen->path, chosen->id, rank, own, NULL));
    TRY(checkpoint_clone_shard(chosen->path, chosen->id, rank, own, folder));
    stored_shard stored = checkpoint_stored_shard(&chosen->stored, rank, own, folder);
    disk_tier *empty = shard->tier;
    TRY(tier_create(folder, &database->tables, &database->settings, &stored, &shard->tier));
    tier_destroy(empty);
    return STATUS_OK;
}

void database_remove(live_database *database)
{
    scratch_remove(&database->scratch);
    shard_manifest_free(&database->ancestor.shard);
    for (uint32_t t = 0; t < database->tables.count; t++) free((char *)database->tables.names[t]);
    free((char **)database->tables.names);
    free((row_shape *)database->tables.shapes);
}

size_t database_memory_to_save(const row_shard *shard)
{
    uint64_t rows = 0, bytes = 0;
    for (uint32_t t = 0; t < shard->table_count; t++) {
        table_usage usage = shard_table_usage(shard, t);
        rows += usage.rows;
        bytes += usage.row_bytes;
    }
    return view_memory_to_save(shard->tier, rows, bytes);
}

status database_open_view(row_shard *shard, bool will_wait, shard_manifest *written,
                          checkpoint_view **view)
{
    written->table_count = shard->table_count;
    TRY(ALLOC(written->rows, shard->table_count));
    TRY(ALLOC(written->resident, shard->table_count));
    for (const row_table *table = shard->tables; table < shard->tables + shard->table_count;
         table++)
        written->resident[table->number] =
            (resident_counts){table->sets[SET_ADMITTED].count, table->sets[SET_UNADMITTED].count};
    return capture_begin(shard, will_wait, view);
}

status database_capture(row_shard *shard, double seconds, bool *done)
{
    status result = capture_advance(shard, seconds);
    *done = !shard->capture;
    return result;
}

static status write_view(checkpoint_view *view, const shard_target *target, shard_manifest *written,
                         file_digest *digest)
{
    view_contents contents;
    TRY(view_finish(view, &contents));
    memcpy(written->rows, contents.rows, written->table_count * sizeof *written->rows);
    status result = checkpoint_write_shard(target, &contents, written, digest);
    if (result != STATUS_CORRUPT) return result;

    /* The damaged files have been marked, and the view can be finished again without them. */
    file_path folder;
    shard_manifest_free_files(written);
    TRY(checkpoint_shard_folder(target->path, target->id, target->rank, &folder));
    TRY(folder_remove(folder.chars));
    TRY(view_finish(view, &contents));
    return checkpoint_write_shard(target, &contents, written, digest);
}

status database_write(checkpoint_view *view, const shard_target *target, shard_manifest *written,
                      file_digest *digest)
{
    failure outcome;
    failure_capture(&outcome, write_view(view, target, written, digest));
    view_close(view, outcome.code == STATUS_OK);
    return failure_raise(&outcome);
}

void database_give_up(row_shard *shard, checkpoint_view *view)
{
    capture_end(shard);
    view_close(view, false);
}

void database_measure_checkpoints(live_database *database, const char *path, uint32_t rank,
                                  uint32_t ranks)
{
    uint64_t bytes;
    if (checkpoint_measure(path, rank, ranks, &bytes) == STATUS_OK)
        database->checkpoint_bytes = bytes;
}

uint64_t database_free_bytes(const live_database *database)
{
    struct statvfs system;
    if (fstatvfs(database->scratch.file, &system) != 0) return 0;
    return (uint64_t)system.f_bavail * system.f_frsize;
}
