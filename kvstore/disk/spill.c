#include "kvstore/disk/spill.h"

#include <stdlib.h>

typedef struct spill {
    disk_state *state;
    file_store *files;
    const record_map *map;
    sort_item *order; /* the entries' indexes, by the section_key of their buffered table */
    spill_progress *progress;
} spill;

static const map_entry *entry_at(const spill *job, size_t index)
{
    return record_map_entry(job->map, job->order[index].value);
}

static status write_file(const spill *job, size_t end, bool captured)
{
    _Alignas(stored_row) char bytes[sizeof(stored_row) + MAX_RECORD_BYTES];
    stored_row *row = (stored_row *)bytes;
    row_file_writer writer = {.files = job->files};
    version_edit edit = {0};
    status result = STATUS_OK;
    for (size_t i = job->progress->applied; i < end && result == STATUS_OK; i++) {
        const map_entry *entry = entry_at(job, i);
        if (!entry->size) continue;
        edit.has_resident |= entry->kind != CHANGE_SPILL;
        *row = (stored_row){0, table_of_entry(entry), entry->hash};
        memcpy(stored_record(row), record_map_value(job->map, entry), entry->size);
        stored_row_seal(row, sizeof *row + entry->size);
        result = row_file_append(&writer, row, (uint32_t)sizeof *row + entry->size);
    }
    uint64_t first = job->progress->address;
    TRY(row_file_end(&writer, result, first, first, &edit.added_file));
    result = edit.added_file ? state_edit(job->state, &edit, captured) : STATUS_OK;
    if (result == STATUS_OK)
        job->progress->file = edit.added_file;
    else
        row_file_release(edit.added_file);
    return result;
}

static status apply_piece(const spill *job, size_t end)
{
    spill_progress *progress = job->progress;
    row_change changes[PIECE_ROWS];
    size_t first = progress->applied, count = 0, applied;
    do {
        const map_entry *entry = entry_at(job, first + count);
        changes[count++] = (row_change){entry->hash, entry->size, entry->kind};
    } while (count < MIN(end - first, PIECE_ROWS) &&
             job->order[first + count].key == job->order[first].key);
    status result = state_apply(job->state, table_of_entry(entry_at(job, first)), changes, count,
                                progress->address, &applied);
    progress->applied += applied;
    progress->address += changes[0].size ? applied : 0;
    return result;
}

static status spill_part(const spill *job, size_t end, bool captured)
{
    spill_progress *progress = job->progress;
    if (progress->applied >= end) return STATUS_OK;
    if (!progress->file) TRY(write_file(job, end, captured));
    while (progress->applied < end) TRY(apply_piece(job, end));
    if (progress->file) state_end_filling(job->state, progress->file, captured);
    row_file_release(progress->file);
    progress->file = NULL;
    return STATUS_OK;
}

status spill_buffer(disk_state *state, file_store *files, const record_map *map,
                    spill_progress *progress)
{
    spill job = {state, files, map, .progress = progress};
    size_t captured = 0, deleted = 0;
    TRY(ALLOC(job.order, 2 * map->count));
    for (size_t i = 0; i < map->count; i++) {
        const map_entry *entry = record_map_entry(map, i);
        job.order[i] = (sort_item){section_key(entry->table, entry->size), i};
        captured += entry->kind == CHANGE_CAPTURE;
        deleted += entry->kind == CHANGE_DELETE || entry->kind == CHANGE_ERASE;
    }
    sort_items(job.order, map->count);
    state_set_deleting(state, 2 * deleted > map->count);
    status result = spill_part(&job, captured, true);
    if (result == STATUS_OK) result = spill_part(&job, map->count, false);
    state_set_deleting(state, false);
    free(job.order);
    return result;
}
