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

static bool has_rule(const input *from, const row_section *section)
{
    return rules_apply(from->files->rules, section->table, from->file->first_address);
}

/* Reads the live rows that a rule holds for: all of them, or a sample. Says whether that was all.
 */
static status scan_for_expired(input *from, bool sampling, bool *was_all)
{
    const row_file *file = from->file;
    const row_section *end = file->sections + file->section_count;
    TRY(state_copy_live(from->state, file, &from->chosen));
    uint32_t live = 0;
    for (const row_section *each = file->sections; each < end; each++)
        live += has_rule(from, each) ? section_count_bits(each, from->chosen) : 0;
    uint32_t stride = sampling ? live / SAMPLE_ROWS : 1;
    *was_all = stride <= 1;
    for (uint32_t place = 0, seen = 0; !*was_all && place < file->rows; place++)
        if (bit_at(from->chosen, place) && seen++ % stride != stride / 2)
            bit_flip(from->chosen, place);
    section_scan scan = {from->files->tables->shapes, count_expired, .context = from};
    status result = STATUS_OK;
    for (const row_section *each = file->sections; each < end && result == STATUS_OK; each++)
        if (has_rule(from, each)) result = row_file_scan(file, each, from->chosen, &scan);
    buffer_free(&scan.scratch);
    free(from->chosen);
    return result;
}

status collect_expired(disk_state *state, const row_file *file, bool thoroughly)
{
    version *files = state_version(state);
    input from = {state, files, .file = file};
    bool was_all = true;
    status result = files->rules ? scan_for_expired(&from, !thoroughly, &was_all) : STATUS_OK;
    if (result == STATUS_OK && !was_all && from.found >= ENOUGH_EXPIRED)
        result = scan_for_expired(&from, false, &was_all);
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
} collection;

static const row_section *enter_section(collection *job, size_t index)
{
    job->current = &job->inputs[job->order[index].value >> 32];
    return &job->current->file->sections[(uint32_t)job->order[index].value];
}

/* Gives the number of rows to copy, or more. */
static status plan(collection *job, row_file *const *files, size_t count, uint64_t *rows)
{
    for (size_t i = 0; i < count; i++) job->section_count += files[i]->section_count;
    TRY(ALLOC(job->order, 2 * job->section_count));
    sort_item *item = job->order;
    for (size_t i = 0; i < count; i++) {
        job->inputs[i] = (input){job->state, .file = files[i]};
        TRY(state_copy_live(job->state, files[i], &job->inputs[i].chosen));
        *rows += bits_between(job->inputs[i].chosen, 0, files[i]->rows);
        for (uint32_t s = 0; s < files[i]->section_count; s++) {
            const row_section *section = &files[i]->sections[s];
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

static status copy_rows(collection *job, const version *files)
{
    section_scan scan = {files->tables->shapes, copy_row, .context = job};
    status result = STATUS_OK;
    for (size_t i = 0; i < job->section_count && result == STATUS_OK; i++) {
        const row_section *section = enter_section(job, i);
        job->current->files = files;
        result = row_file_scan(job->current->file, section, job->current->chosen, &scan);
    }
    buffer_free(&scan.scratch);
    return result;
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
    status result = copy_rows(job, files);
    version_release(files);
    version_edit edit = {.has_resident = state_measure(job->state).rows.resident != 0};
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

status collect_files(disk_state *state, row_file *const *inputs, size_t count)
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

static status holds_erased(disk_state *state, const version *files, const row_file *file,
                           const erasures *erased, bool *holds)
{
    uint64_t *dead;
    TRY(state_copy_live(state, file, &dead));
    for (size_t i = 0; i < bitmap_words(file->rows); i++) dead[i] = ~dead[i];
    section_scan scan = {files->tables->shapes, stop_at_erased, .context = (void *)erased};
    status result = STATUS_OK;
    for (uint32_t s = 0; s < file->section_count && result == STATUS_OK; s++)
        if (was_erased(erased, file->sections[s].table, WHOLE_TABLE))
            result = row_file_scan(file, &file->sections[s], dead, &scan);
    buffer_free(&scan.scratch);
    free(dead);
    *holds = result == STATUS_CORRUPT;
    return *holds ? STATUS_OK : result;
}

/* A damaged row cannot be trusted to name itself, so the index is searched for its address. */
static status list_damaged(disk_state *state, const version *files, const row_file *file, text *ids)
{
    index_cursor cursor;
    size_t named = 0;
    for (uint32_t f = 0; f < files->index_count; f++) {
        TRY(cursor_seek(&cursor, files->index[f], 0, 0));
        while (cursor.entry && named < NAMED_ROWS) {
            uint64_t address = cursor.entry->address;
            if (address - file->first_address >= file->rows) address = NO_ADDRESS;
            if (address) state_keep_live(state, 0, NULL, &address, 1);
            if (address)
                text_append(ids, "%sid %" PRIu64 " of \"%.40s\"", named++ ? ", " : "",
                            id_of_hash(cursor.entry->hash),
                            files->tables->names[cursor.entry->table]);
            TRY(cursor_next(&cursor));
        }
    }
    return STATUS_OK;
}

static status name_damaged(disk_state *state, const version *files, const row_file *file)
{
    text ids = {0};
    status result = list_damaged(state, files, file, &ids);
    text_append(&ids,
                ". The next checkpoint writes such a row anew if it is in memory. Otherwise it "
                "is lost: erase it, and the others can be saved");
    if (result == STATUS_OK) result = ids.result;
    if (result == STATUS_OK) {
        status_set_message("a checksum mismatch in %.*s", (int)ids.length, (char *)ids.bytes.data);
        result = data_file_damaged(file->data, status_message());
    }
    buffer_free(&ids.bytes);
    return result;
}

static bool has_any(const erasures *self)
{
    return self->of_all || self->keys.lines;
}

/* Gives the first file in [*address, end) that is not being filled, and moves past it. */
static status next_file(disk_state *state, uint64_t *address, uint64_t end, version **files,
                        row_file **file)
{
    row_marks *marks;
    TRY(state_survey(state, files, &marks));
    ASSERT(*files);
    *file = NULL;
    for (uint32_t i = 0; i < (*files)->file_count && !*file; i++) {
        const listed_file *each = &(*files)->files[i];
        if (each->first_address >= *address && each->first_address < end && !marks[i].filling)
            *file = each->file;
    }
    *address = *file ? (*file)->first_address + 1 : end;
    free(marks);
    return STATUS_OK;
}

static status purge_file(disk_state *state, const version *files, row_file *file,
                         const erasures *erased, size_t budget)
{
    bool goes = file->data->damaged;
    if (!goes && has_any(erased)) TRY(holds_erased(state, files, file, erased, &goes));
    if (!goes) return STATUS_OK;
    TRY(collect_files(state, &file, 1));
    TRY(index_flush_if_due(state, budget, true));
    return files_sweep(files->store);
}

/* A damaged file that is left has a damaged row that is live. */
static status check_none_damaged(disk_state *state)
{
    version *files = state_version(state);
    status result = STATUS_OK;
    for (uint32_t i = 0; i < files->file_count && result == STATUS_OK; i++)
        if (files->files[i].file->data->damaged)
            result = name_damaged(state, files, files->files[i].file);
    version_release(files);
    return result;
}

/* It holds one version at a time, so that the files that it has rewritten go at once. */
status collect_purge(disk_state *state, const erasures *erased, size_t budget)
{
    TRY(index_repair(state, budget));
    for (uint64_t address = 0, end = state_reserve(state, 0); address < end;) {
        version *files;
        row_file *file;
        TRY(next_file(state, &address, end, &files, &file));
        status result = file ? purge_file(state, files, file, erased, budget) : STATUS_OK;
        version_release(files);
        TRY(result);
    }
    bool merged;
    TRY(index_flush(state));
    if (has_any(erased)) TRY(index_merge(state, budget, true, &merged));
    return check_none_damaged(state);
}
