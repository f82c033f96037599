#include "kvstore/disk/view.h"

#include "kvstore/disk/directory.h"
#include "kvstore/disk/sorted_index.h"
#include "kvstore/disk/tier_parts.h"

#include <stdlib.h>

/* What writing a table file takes, here and in RocksDB. */
enum { TABLE_WRITER_BYTES = 2 * 1024 * 1024 };

struct checkpoint_view {
    disk_tier *tier;
    size_t budget;
    snapshot *rows; /* once it has been taken from the tier's state */
    data_file *directory;
    data_file **files;
    uint64_t *table_rows;
};

static size_t locator_memory(uint64_t rows, size_t budget)
{
    return MIN(16 * rows, 2 * locator_least_share(budget));
}

size_t view_memory_to_save(disk_tier *tier, uint64_t rows, uint64_t bytes)
{
    disk_usage buffers = {0};
    writeback_measure(tier->outgoing, &buffers);
    state_usage state = state_measure(tier->state);
    size_t needed =
        MIN(bytes, 2 * buffers.write_buffer_bytes) + locator_memory(rows, tier->settings.budget);
    size_t held = buffers.memory_bytes + state.locator_bytes;
    /* The index is written beside the rows. Finishing compares two copies of the marks, and the
     * directory is a third. */
    return needed - MIN(held, needed) + 2 * TABLE_WRITER_BYTES + 3 * state.marks_bytes;
}

size_t view_memory_to_load(const disk_tier *tier, uint64_t file_bytes)
{
    size_t budget = tier->settings.budget;
    uint64_t most_rows = file_bytes / stored_size(&(row_shape){0}, false);
    if (!file_bytes) return 0;
    return 2 * write_buffer_share(&tier->settings) + TABLE_WRITER_BYTES +
           MIN(2 * most_rows, index_share(budget)) + locator_memory(most_rows, budget);
}

static bool has_damage(disk_state *state)
{
    version *files = state_version(state);
    bool damaged = version_has_damage(files);
    version_release(files);
    return damaged;
}

static status purge_tier(disk_tier *tier)
{
    if (!tier->unpurged.keys.lines && !has_damage(tier->state)) return STATUS_OK;
    TRY(writeback_flush(tier->outgoing, false));
    TRY(collector_purge(tier->upkeep, &tier->unpurged));
    filter_free(&tier->unpurged.keys);
    return STATUS_OK;
}

status view_open(disk_tier *tier, bool will_wait, checkpoint_view **opened)
{
    TRY(filter_merge(&tier->unpurged.keys, &tier->erased.keys));
    filter_free(&tier->erased.keys);
    /* A damaged row may yet be captured from memory. If it is not, view_finish names it. */
    status purged = will_wait ? purge_tier(tier) : STATUS_OK;
    if (purged != STATUS_CORRUPT) TRY(purged);
    checkpoint_view *view;
    TRY(ALLOC(view, 1));
    *view = (checkpoint_view){.tier = tier, .budget = tier->settings.budget};
    status result = writeback_request_view(tier->outgoing);
    if (result == STATUS_OK)
        *opened = view;
    else
        free(view);
    return result;
}

bool view_has_damage(const checkpoint_view *view)
{
    return has_damage(view->tier->state);
}

bool view_has_room(const checkpoint_view *view, size_t record_bytes)
{
    return writeback_has_room(view->tier->outgoing, record_bytes);
}

/* Once the locator has been flushed, the tier's index has every row that is live in both. Its other
 * entries lead to rows that the view lacks, or has as dead. */
static status take_from_tier(checkpoint_view *view)
{
    disk_tier *tier = view->tier;
    snapshot *now;
    TRY(writeback_flush(tier->outgoing, false));
    TRY(index_flush(tier->state));
    TRY(index_fit_filters(tier->state, filter_share(view->budget)));
    view->rows = writeback_take_view(tier->outgoing);
    if (!view->rows)
        return FAIL(STATUS_NO_MEMORY, "out of memory for the list of a checkpoint's files");
    status result = state_snapshot(tier->state, true, &now);
    if (result == STATUS_OK) view->rows->next_address = now->next_address;
    if (result == STATUS_OK)
        result = snapshot_edit(view->rows, &(version_edit){.new_index = now->version->index,
                                                           .new_count = now->version->index_count});
    if (result == STATUS_OK) result = index_add_rows(view->rows, now, view->budget);
    snapshot_free(now);
    TRY(result);
    return snapshot_edit(view->rows, &(version_edit){.drops_empty_files = true});
}

/* The view is collected as a tier of its own. No row is looked up there, so it needs little. */
static status purge(checkpoint_view *view)
{
    const erasures *erased = &view->tier->unpurged;
    if (!erased->keys.lines && !version_has_damage(view->rows->version)) return STATUS_OK;
    disk_state *state;
    snapshot *rows = view->rows;
    view->rows = NULL;
    TRY(state_create(rows, &state));
    status result = collect_purge(state, erased, view->budget / 8);
    if (result == STATUS_OK) result = state_snapshot(state, true, &view->rows);
    state_destroy(state);
    return result;
}

static void forget_contents(checkpoint_view *view)
{
    data_file_release(view->directory);
    free(view->files);
    free(view->table_rows);
    view->directory = NULL;
    view->files = NULL;
    view->table_rows = NULL;
}

status view_finish(checkpoint_view *view, view_contents *contents)
{
    forget_contents(view);
    if (!view->rows) TRY(take_from_tier(view));
    TRY(purge(view));
    const version *files = view->rows->version;
    size_t count = 0;
    TRY(directory_write(view->rows, &view->directory));
    TRY(ALLOC(view->files, files->file_count + files->index_count + 1));
    TRY(ALLOC(view->table_rows, files->tables->count));
    view->files[count++] = view->directory;
    for (uint32_t i = 0; i < files->file_count; i++)
        view->files[count++] = files->files[i].file->data;
    for (uint32_t i = 0; i < files->index_count; i++) view->files[count++] = files->index[i]->data;
    for (uint32_t t = 0; t < files->tables->count; t++)
        view->table_rows[t] = view->rows->tables[t].live;
    *contents = (view_contents){view->files, count, view->table_rows};
    return STATUS_OK;
}

void view_close(checkpoint_view *view, bool saved)
{
    if (!view) return;
    disk_tier *tier = view->tier;
    snapshot_free(writeback_take_view(tier->outgoing));
    forget_contents(view);
    snapshot_free(view->rows);
    free(view);
    /* If this fails, the next checkpoint purges its view too. */
    if (saved) (void)purge_tier(tier);
    (void)files_sweep(tier->files);
    if (tier->used) collector_wake(tier->upkeep, false);
}
