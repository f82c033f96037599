#include "kvstore/checkpoint/database.h"

#include "kvstore/memory/table.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

enum { AHEAD = 16 };

status database_create(live_database *database, const char *parent, int64_t host, row_shard *shard,
                       const uint32_t *numbers, const disk_settings *settings)
{
    TRY(scratch_create(parent, host, &database->scratch));
    TRY(path_format(&database->folder, "%s/rows", database->scratch.path.chars));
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

static status save_dirty_piece(const row_table *table, const row_set *set, cold_tier *cold,
                               uint64_t first, uint64_t last, buffer *found)
{
    const row_meta *meta = row_set_meta(set);
    size_t count;
    TRY(index_scan(&set->index, meta, first, last, found, &count));
    sort_item *items = found->data;
    size_t dirty = 0;
    for (size_t i = 0; i < count; i++) {
        if (i + 2 * AHEAD < count) prefetch_line(&meta[items[i + 2 * AHEAD].value]);
        items[dirty] = items[i];
        dirty += meta[items[i].value].dirty;
    }
    if (!dirty) return STATUS_OK;
    TRY(tier_write_begin(cold, dirty, dirty * record_size(&set->shape, true)));
    for (size_t i = 0; i < dirty; i++) {
        if (i + AHEAD < dirty) row_set_prefetch(set, (uint32_t)items[i + AHEAD].value);
        table_put_row(table, set, (uint32_t)items[i].value, true, cold);
    }
    tier_write_end(cold);
    return tier_bound_memory(cold);
}

/* Copies a table's dirty rows to the disk tier, marked as resident. */
static status save_dirty(row_shard *shard, uint32_t t)
{
    row_table *table = &shard->tables[t];
    table->saves++;
    uint64_t span = shard_scan_span(shard, t);
    buffer found = {0};
    status result = STATUS_OK;
    for (uint64_t first = 0, last = 0; last != UINT64_MAX && result == STATUS_OK;
         first = last + 1) {
        last = first + MIN(span, UINT64_MAX - first);
        for (int set = 0; set < SETS && result == STATUS_OK; set++)
            result = save_dirty_piece(table, &table->sets[set], shard->cold, first, last, &found);
    }
    buffer_free(&found);
    return result;
}

status database_save(live_database *database, row_shard *shard, const shard_target *target,
                     shard_manifest *written, file_digest *digest)
{
    TRY(shard_flush(shard, NULL, false));
    written->table_count = shard->table_count;
    TRY(ALLOC(written->resident, shard->table_count));
    for (uint32_t t = 0; t < shard->table_count; t++) {
        const row_table *table = &shard->tables[t];
        TRY(save_dirty(shard, t));
        written->resident[table->number] =
            (resident_counts){table->sets[SET_ADMITTED].count, table->sets[SET_UNADMITTED].count};
    }
    file_path staged;
    TRY(path_format(&staged, "%s/staged", database->scratch.path.chars));
    status result = tier_link_snapshot(shard->cold, staged.chars);
    if (result == STATUS_OK)
        result =
            checkpoint_write_shard(target->path, target->id, target->rank, staged.chars,
                                   target->is_copy ? NULL : &database->ancestor, written, digest);
    failure outcome;
    failure_capture(&outcome, result);
    (void)folder_remove(staged.chars);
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
