#include "kvstore/disk/collect.h"

#include "kvstore/disk/sorted_index.h"

#include <inttypes.h>
#include <stdlib.h>

enum { SAMPLE_ROWS = 32, ENOUGH_EXPIRED = 3, NAMED_ROWS = 12 };

/* A file that is being read. */
typedef struct input {
    disk_state *state;
    const version *files;
    const row_file *file;
    uint64_t *chosen; /* the rows to read */
    size_t found;
} input;

static status scan(input *from, const row_section *only, scan_visitor visit, void *context)
{
    return row_file_scan(from->file, only, from->chosen, from->files->tables->shapes, visit,
                         context);
}

/* Kills the row if a rule expires it. */
static bool expires(const input *from, uint32_t place, const stored_row *row)
{
    uint64_t address = from->file->first_address + place;
    bool expired =
        rules_expire(from->files->rules, row->table, &from->files->tables->shapes[row->table],
                     address, stored_record(row));
    if (expired) state_expire(from->state, row->table, address);
    return expired;
}

/* ---- Expiring ---- */

static status count_expired(void *context, const row_section *section, uint32_t place,
                            const stored_row *row)
{
    (void)section;
    input *from = context;
    from->found += row && expires(from, place, row);
    return STATUS_OK;
}

/* Reads the live rows that a rule holds for: with a stride of 1, all of them. */
static status scan_for_expired(input *from, uint32_t stride)
{
    const row_file *file = from->file;
    TRY(state_copy_live(from->state, file, &from->chosen));
    for (uint32_t place = 0, seen = 0; stride > 1 && place < file->rows; place++)
        if (bit_at(from->chosen, place) && seen++ % stride != stride / 2)
            bit_flip(from->chosen, place);
    status result = STATUS_OK;
    for (uint32_t s = 0; s < file->section_count && result == STATUS_OK; s++)
        if (rules_apply(from->files->rules, file->sections[s].table, file->first_address))
            result = scan(from, &file->sections[s], count_expired, from);
    free(from->chosen);
    return result;
}

status collect_expired(disk_state *state, const surveyed_file *surveyed, bool thoroughly)
{
    const row_file *file = surveyed->file;
    version *files = state_version(state);
    input from = {state, files, .file = file};
    uint64_t ruled = 0;
    for (uint32_t s = 0; s < file->section_count; s++)
        if (rules_apply(files->rules, file->sections[s].table, file->first_address))
            ruled += file->sections[s].rows;
    uint32_t stride =
        thoroughly ? 1
                   : (uint32_t)(ruled * surveyed->live_bytes / row_file_bytes(file) / SAMPLE_ROWS);
    status result = ruled ? scan_for_expired(&from, stride) : STATUS_OK;
    if (result == STATUS_OK && stride > 1 && from.found >= ENOUGH_EXPIRED)
        result = scan_for_expired(&from, 1);
    version_release(files);
    return result;
}

/* ---- Copying ---- */

typedef struct collection {
    disk_state *state;
    input *inputs, *current;
    sort_item *order; /* the inputs' sections, by section_key, as an input's index above its own */
    size_t section_count;
    row_file_writer writer;
    buffer hashes; /* by place in the new file */
    bool has_resident;
} collection;

static const row_section *enter_section(collection *job, size_t index)
{
    job->current = &job->inputs[job->order[index].value >> 32];
    return &job->current->file->sections[(uint32_t)job->order[index].value];
}

/* Gives the number of rows to copy, or more. */
static status plan(collection *job, const surveyed_file *files, size_t count, uint64_t *rows)
{
    for (size_t i = 0; i < count; i++) job->section_count += files[i].file->section_count;
    TRY(ALLOC(job->order, 2 * job->section_count));
    sort_item *item = job->order;
    for (size_t i = 0; i < count; i++) {
        job->inputs[i] = (input){job->state, .file = files[i].file};
        TRY(state_copy_live(job->state, files[i].file, &job->inputs[i].chosen));
        job->has_resident |= files[i].resident_bytes != 0;
        *rows += bits_between(job->inputs[i].chosen, 0, files[i].file->rows);
        for (uint32_t s = 0; s < files[i].file->section_count; s++) {
            const row_section *section = &files[i].file->sections[s];
            *item++ = (sort_item){section_key(section->table, section->row_bytes), i << 32 | s};
        }
    }
    sort_items(job->order, job->section_count);
    return buffer_reserve(&job->hashes, *rows * sizeof(uint64_t));
}

/* Leaves `chosen` set for the rows that were copied. */
static status copy_row(void *context, const row_section *section, uint32_t place,
                       const stored_row *row)
{
    collection *job = context;
    TRY(state_check_open(job->state));
    if (!row || expires(job->current, place, row)) {
        bit_flip(job->current->chosen, place);
        return STATUS_OK;
    }
    ((uint64_t *)job->hashes.data)[job->writer.made.rows] = row->hash;
    return row_file_append(&job->writer, row, section->row_bytes);
}

static status move_rows(collection *job, const row_file *made)
{
    uint32_t moved = 0;
    for (size_t i = 0; i < job->section_count; i++) {
        const row_section *section = enter_section(job, i);
        for (uint32_t place = section->first, end = place + section->rows; place < end;) {
            uint64_t from[PIECE_ROWS];
            uint32_t count = 0;
            for (; place < end && count < PIECE_ROWS; place++)
                if (bit_at(job->current->chosen, place))
                    from[count++] = job->current->file->first_address + place;
            TRY(state_move(job->state, section->table, (uint64_t *)job->hashes.data + moved, from,
                           count, made->first_address + moved));
            moved += count;
        }
    }
    ASSERT(moved == made->rows);
    return STATUS_OK;
}

static status replace(collection *job, uint64_t rows)
{
    /* The addresses come first. A rule that is added after them holds for the copies too, and one
     * that was added before is applied here. */
    uint64_t first_address = state_reserve(job->state, rows);
    version *files = state_version(job->state);
    job->writer.files = files->store;
    status result = STATUS_OK;
    for (size_t i = 0; i < job->section_count && result == STATUS_OK; i++) {
        const row_section *section = enter_section(job, i);
        job->current->files = files;
        result = scan(job->current, section, copy_row, job);
    }
    version_release(files);
    version_edit edit = {.has_resident = job->has_resident};
    TRY(row_file_end(&job->writer, result, first_address, job->inputs[0].file->age,
                     &edit.added_file));
    if (!edit.added_file) return STATUS_OK;
    result = state_edit(job->state, &edit, false);
    if (result == STATUS_OK) {
        result = move_rows(job, edit.added_file);
        state_end_filling(job->state, edit.added_file, false);
    }
    row_file_release(edit.added_file);
    return result;
}

status collect_files(disk_state *state, const surveyed_file *inputs, size_t count)
{
    collection job = {.state = state};
    uint64_t rows = 0;
    TRY(ALLOC(job.inputs, count));
    status result = plan(&job, inputs, count, &rows);
    if (result == STATUS_OK && rows) result = replace(&job, rows);
    for (size_t i = 0; i < count; i++) free(job.inputs[i].chosen);
    free(job.inputs);
    free(job.order);
    buffer_free(&job.hashes);
    TRY(result);
    return state_edit(state, &(version_edit){.drops_empty_files = true}, false);
}

/* ---- Purging ---- */

/* Any one hash can stand for its whole table, so that other tables' rows need not be read. */
#define WHOLE_TABLE UINT64_MAX

void erasures_add(erasures *self, uint32_t table, uint64_t hash)
{
    filter_add(&self->keys, filter_key(table, hash));
    filter_add(&self->keys, filter_key(table, WHOLE_TABLE));
}

static bool was_erased(const erasures *self, uint32_t table, uint64_t hash)
{
    return self->of_all ||
           (self->keys.lines && filter_may_hold(&self->keys, filter_key(table, hash)));
}

static status stop_at_erased(void *erased, const row_section *section, uint32_t place,
                             const stored_row *row)
{
    (void)place;
    return !row || was_erased(erased, section->table, row->hash) ? STATUS_CORRUPT : STATUS_OK;
}

/* Gives STATUS_CORRUPT if the file has a dead row that was erased, or is damaged. */
static status check_dead_rows(input *from, const erasures *erased)
{
    const row_file *file = from->file;
    TRY(state_copy_live(from->state, file, &from->chosen));
    for (size_t i = 0; i < bitmap_words(file->rows); i++) from->chosen[i] = ~from->chosen[i];
    status result = file->data->damaged ? STATUS_CORRUPT : STATUS_OK;
    for (uint32_t s = 0; s < file->section_count && result == STATUS_OK; s++)
        if (was_erased(erased, file->sections[s].table, WHOLE_TABLE))
            result = scan(from, &file->sections[s], stop_at_erased, (void *)erased);
    free(from->chosen);
    return result;
}

/* A damaged row cannot be trusted to name itself, so the index is searched for its address. */
static status list_live_ids(disk_state *state, const version *files, const row_file *file,
                            text *ids)
{
    index_cursor cursor;
    for (uint32_t f = 0, named = 0; f < files->index_count; f++) {
        TRY(cursor_seek(&cursor, files->index[f], 0, 0));
        while (cursor.entry && named < NAMED_ROWS) {
            index_entry entry = *cursor.entry;
            uint64_t address =
                entry.address - file->first_address < file->rows ? entry.address : NO_ADDRESS;
            if (address) state_keep_live(state, 0, NULL, &address, 1);
            if (address)
                text_append(ids, "%sid %" PRIu64 " of \"%.40s\"",
                            named++ ? ", " : "a checksum mismatch in ", id_of_hash(entry.hash),
                            files->tables->names[entry.table]);
            TRY(cursor_next(&cursor));
        }
    }
    return ids->result;
}

/* Fails if a file that has been collected still has rows, which can only be damaged ones. */
static status check_emptied(disk_state *state, const row_file *file)
{
    text ids = {0};
    TRY(index_flush(state));
    version *files = state_version(state);
    status result = list_live_ids(state, files, file, &ids);
    version_release(files);
    if (result == STATUS_OK && ids.length) {
        status_set_message("%.*s. The next checkpoint writes such a row anew if it is in memory. "
                           "Otherwise it is lost: erase it, and the others can be saved",
                           (int)ids.length, (char *)ids.bytes.data);
        result = data_file_damaged(file->data, status_message());
    }
    buffer_free(&ids.bytes);
    return result;
}

static status purge_file(disk_state *state, const surveyed_file *surveyed, const erasures *erased,
                         size_t budget)
{
    version *files = state_version(state);
    file_store *store = files->store;
    status result = check_dead_rows(&(input){state, files, .file = surveyed->file}, erased);
    version_release(files);
    if (result != STATUS_CORRUPT) return result;
    TRY(files_sweep(store));
    TRY(collect_files(state, surveyed, 1));
    TRY(index_flush_if_due(state, budget, true));
    return surveyed->file->data->damaged ? check_emptied(state, surveyed->file) : STATUS_OK;
}

status collect_purge(disk_state *state, const erasures *erased, size_t budget)
{
    file_survey all;
    failure damage = {0};
    TRY(index_repair(state, budget));
    /* A checkpoint that was given up may have left hidden copies, which must count as dead. */
    TRY(index_flush(state));
    status result = state_survey(state, &all);
    /* Each file is let go at once, so that a purge needs little room. */
    for (; all.count && result == STATUS_OK; row_file_release(all.files[all.count].file)) {
        result = purge_file(state, &all.files[--all.count], erased, budget);
        if (result == STATUS_CORRUPT) failure_capture(&damage, result), result = STATUS_OK;
    }
    survey_free(&all);
    TRY(result);
    TRY(index_flush(state));
    if (erased->of_all || erased->keys.lines) TRY(index_merge(state, budget, true, &(bool){0}));
    return failure_raise(&damage);
}
