#include "kvstore/disk/spill.h"

#include <stdlib.h>

status run_plan(run_set *set, const sort_item *parts, size_t count, bool has_resident, run **made)
{
    size_t sections = 0;
    for (size_t i = 0; i < count; i++) sections += !i || parts[i].key != parts[i - 1].key;
    TRY(ALLOC(*made, 1));
    run *rows = *made;
    TRY(ALLOC(rows->sections, sections));
    for (size_t i = 0, sum = 0; i < count; i++) {
        sum += parts[i].value;
        if (i + 1 < count && parts[i + 1].key == parts[i].key) continue;
        if (sum && (uint32_t)parts[i].key)
            run_add_section(rows, parts[i].key >> 32, (uint32_t)parts[i].key, (uint32_t)sum);
        sum = 0;
    }
    TRY(ALLOC(rows->live, bitmap_words(rows->rows)));
    if (has_resident) TRY(ALLOC(rows->resident, bitmap_words(rows->rows)));
    pthread_mutex_lock(&set->lock);
    rows->first_address = rows->age = set->next_address;
    set->next_address += rows->rows;
    pthread_mutex_unlock(&set->lock);
    return STATUS_OK;
}

status run_commit(run_set *set, run *made, blob_writer *writer, status so_far)
{
    blob *file = NULL;
    status result = blob_end(writer, so_far, &file);
    if (result == STATUS_OK) {
        made->file = file;
        made->number = blob_number(file);
        pthread_mutex_lock(&set->lock);
        result = run_set_add(set, made);
        pthread_mutex_unlock(&set->lock);
    }
    if (result != STATUS_OK && file) blob_discard(file);
    if (result != STATUS_OK) run_free(made);
    return result;
}

void run_seal(run_set *set, run *made)
{
    pthread_mutex_lock(&set->lock);
    made->sealed = true;
    pthread_mutex_unlock(&set->lock);
}

typedef struct spill {
    run_set *set;
    const record_map *map;
    uint32_t epoch;
    size_t count;     /* of that epoch's entries */
    sort_item *order; /* the entries' indexes, by section_key. Those with no row have size 0 */
    run *made;        /* NULL if there are no rows */
    uint32_t place;   /* of the next row to apply */
} spill;

static const map_entry *entry_at(const spill *job, size_t index)
{
    return record_map_entry(job->map, job->order[index].value);
}

static bool is_resident(const spill *job, const map_entry *entry)
{
    return entry->size && record_map_record(job->map, entry)->flags & RECORD_RESIDENT;
}

static status plan(spill *job)
{
    size_t count = 0;
    bool has_resident = false;
    TRY(ALLOC(job->order, 2 * job->map->count));
    for (size_t i = 0; i < job->map->count; i++) {
        const map_entry *entry = record_map_entry(job->map, i);
        uint32_t table = table_of_entry(entry);
        if (entry->table != buffered_table(table, job->epoch)) continue;
        uint32_t size = entry->size ? entry->size + (uint32_t)sizeof(stored_row) : 0;
        job->order[count++] =
            (sort_item){section_key(&(run_section){.table = table, .row_bytes = size}), i};
        has_resident = has_resident || is_resident(job, entry);
    }
    job->count = count;
    sort_items(job->order, count);
    sort_item *parts = job->order + count;
    for (size_t i = 0; i < count; i++) parts[i] = (sort_item){job->order[i].key, 1};
    TRY(run_plan(job->set, parts, count, has_resident, &job->made));
    job->made->epoch = job->epoch;
    return STATUS_OK;
}

static status write_rows(const spill *job, blob_writer **writer)
{
    _Alignas(stored_row) char bytes[sizeof(stored_row) + MAX_RECORD_BYTES];
    stored_row *row = (stored_row *)bytes;
    TRY(blob_begin(job->set->blobs, false, writer));
    for (size_t i = 0; i < job->count; i++) {
        const map_entry *entry = entry_at(job, i);
        if (!entry->size) continue;
        *row = (stored_row){0, table_of_entry(entry), entry->hash};
        memcpy(stored_record(row), record_map_record(job->map, entry), entry->size);
        stored_record(row)->flags &= ~(uint32_t)RECORD_RESIDENT;
        stored_row_seal(row, sizeof *row + entry->size);
        TRY(blob_append(*writer, row, sizeof *row + entry->size));
    }
    return STATUS_OK;
}

static status apply_entry(spill *job, const map_entry *entry, uint64_t old)
{
    run_set *set = job->set;
    run *holder = run_of(set, old);
    uint32_t old_place = holder ? (uint32_t)(old - holder->first_address) : 0;
    if (entry->left_memory) {
        if (holder) row_leave_memory(set, holder, old_place, job->epoch);
        return STATUS_OK;
    }
    if (!entry->size && (old == NO_ADDRESS || old == TOMBSTONE)) return STATUS_OK;
    uint64_t address = entry->size ? job->made->first_address + job->place : TOMBSTONE;
    TRY(locator_put(locator_of(set, job->epoch), table_of_entry(entry), entry->hash, address));
    if (holder) row_kill(set, holder, old_place, job->epoch);
    if (entry->size) row_make_live(set, job->made, job->place++, is_resident(job, entry));
    return STATUS_OK;
}

static status apply_piece(spill *job, size_t first, size_t count)
{
    run_set *set = job->set;
    uint32_t table = table_of_entry(entry_at(job, first));
    uint64_t hashes[PIECE_ROWS] = {0}, old[PIECE_ROWS] = {NO_ADDRESS};
    for (size_t i = 0; i < count; i++) hashes[i] = entry_at(job, first + i)->hash;
    status result = STATUS_OK;
    pthread_mutex_lock(&set->changing);
    pthread_mutex_lock(&set->lock);
    if (is_before_cut(set, job->epoch) && entry_at(job, first)->size) {
        /* The copies that only the index knows of die later: see supersede.h. */
        locators_find(set, table, hashes, count, old);
        set->earlier.hides_live_copies = true;
    } else {
        pthread_mutex_unlock(&set->lock);
        result = run_set_find(set, table, hashes, count, old);
        pthread_mutex_lock(&set->lock);
    }
    for (size_t i = 0; i < count && result == STATUS_OK; i++)
        result = apply_entry(job, entry_at(job, first + i), old[i]);
    pthread_mutex_unlock(&set->lock);
    pthread_mutex_unlock(&set->changing);
    return result;
}

static status apply_all(spill *job)
{
    for (size_t first = 0, end = 0; first < job->count; first = end) {
        while (end < MIN(job->count, first + PIECE_ROWS) &&
               job->order[end].key == job->order[first].key)
            end++;
        TRY(apply_piece(job, first, end - first));
    }
    return STATUS_OK;
}

status spill_map(run_set *set, const record_map *map, uint32_t epoch)
{
    spill job = {.set = set, .map = map, .epoch = epoch};
    status result = plan(&job);
    bool has_rows = result == STATUS_OK && job.made->rows;
    if (has_rows) {
        blob_writer *writer = NULL;
        result = write_rows(&job, &writer);
        result = run_commit(set, job.made, writer, result);
    } else {
        run_free(job.made);
    }
    if (result == STATUS_OK) {
        result = apply_all(&job);
        if (has_rows) run_seal(set, job.made);
    }
    free(job.order);
    return result;
}
