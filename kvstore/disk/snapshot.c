#include "kvstore/disk/snapshot.h"

#include "kvstore/base/sort.h"

#include <stdlib.h>

static row_file *file_at(const snapshot *self, size_t index)
{
    return self->version->files[index].file;
}

static size_t bitmap_bytes(const row_file *file)
{
    return bitmap_words(file->rows) * sizeof(uint64_t);
}

static size_t memory_of(const row_file *file, const row_marks *marks)
{
    return sizeof *file + sizeof *file->data + file->section_count * sizeof *file->sections +
           sizeof *marks + (marks->resident ? 2 : 1) * bitmap_bytes(file);
}

static void count_rows(snapshot *self, row_marks *marks, const row_section *section, int64_t live,
                       int64_t resident)
{
    self->tables[section->table].live += (uint64_t)live;
    self->tables[section->table].resident += (uint64_t)resident;
    self->rows.live += (uint64_t)live;
    self->rows.resident += (uint64_t)resident;
    self->bytes.live += (uint64_t)live * section->row_bytes;
    self->bytes.resident += (uint64_t)resident * section->row_bytes;
    marks->live_bytes += (uint64_t)live * section->row_bytes;
    marks->resident_bytes += (uint64_t)resident * section->row_bytes;
}

/* ---- Creating ---- */

static void marks_free(row_marks *marks)
{
    free(marks->live);
    free(marks->resident);
}

void snapshot_free(snapshot *self)
{
    if (!self) return;
    for (uint32_t i = 0; self->marks && i < self->version->file_count; i++)
        marks_free(&self->marks[i]);
    free(self->marks);
    free(self->tables);
    version_release(self->version);
    free(self);
}

static status copy_bitmap(const row_file *file, const uint64_t *from, uint64_t **to)
{
    if (!from) return STATUS_OK;
    TRY(ALLOC(*to, bitmap_words(file->rows)));
    memcpy(*to, from, bitmap_bytes(file));
    return STATUS_OK;
}

static status copy_marks(snapshot *self, const row_marks *from)
{
    TRY(ALLOC(self->tables, self->version->tables->count));
    TRY(ALLOC(self->marks, self->version->file_count));
    for (uint32_t i = 0; i < self->version->file_count; i++) {
        const row_file *file = file_at(self, i);
        row_marks *marks = &self->marks[i];
        TRY(copy_bitmap(file, from[i].live, &marks->live));
        TRY(copy_bitmap(file, from[i].resident, &marks->resident));
        self->marks_bytes += memory_of(file, marks);
        for (const row_section *each = file->sections; each < file->sections + file->section_count;
             each++)
            count_rows(self, marks, each, bits_between(marks->live, each->first, each->rows),
                       bits_between(marks->resident, each->first, each->rows));
    }
    return STATUS_OK;
}

status snapshot_create(version *files, const row_marks *marks, uint64_t next_address,
                       snapshot **created)
{
    snapshot *self;
    status result = ALLOC(self, 1);
    if (result != STATUS_OK) version_release(files);
    TRY(result);
    *self = (snapshot){files, .next_address = next_address};
    result = copy_marks(self, marks);
    if (result != STATUS_OK) snapshot_free(self);
    *created = result == STATUS_OK ? self : NULL;
    return result;
}

status snapshot_copy(const snapshot *self, rule_set *rules, snapshot **copy)
{
    const version *old = self->version;
    version *files;
    TRY(version_create(old->store, old->tables, rules, old->file_count, 0, &files));
    for (uint32_t i = 0; i < old->file_count; i++) version_add_file(files, file_at(self, i));
    return snapshot_create(files, self->marks, self->next_address, copy);
}

/* ---- Editing ---- */

static void edit_index(const version *old, const version_edit *edit, version *next)
{
    uint32_t first = edit->old_count ? 0 : old->index_count;
    while (first < old->index_count && old->index[first]->data != edit->old_index[0]->data) first++;
    bool applies = !edit->old_count || first < old->index_count;
    for (uint32_t i = 0; i < first; i++) version_add_index(next, old->index[i]);
    for (uint32_t i = 0; applies && i < edit->new_count; i++)
        version_add_index(next, edit->new_index[i]);
    for (uint32_t i = first; i < old->index_count; i++) {
        if (i - first >= edit->old_count)
            version_add_index(next, old->index[i]);
        else
            ASSERT(old->index[i]->data == edit->old_index[i - first]->data);
    }
}

static void keep_file(snapshot *next, row_file *file, row_marks marks)
{
    next->marks[next->version->file_count] = marks;
    next->marks_bytes += memory_of(file, &marks);
    version_add_file(next->version, file);
}

/* It cannot fail, as it moves the bitmaps. */
static void edit_files(snapshot *old, const version_edit *edit, row_marks fresh, snapshot *next)
{
    row_file *added = edit->added_file;
    for (uint32_t i = 0; i < old->version->file_count; i++) {
        row_marks *marks = &old->marks[i];
        if (added && added->first_address < file_at(old, i)->first_address) {
            keep_file(next, added, fresh);
            added = NULL;
        }
        if (edit->drops_empty_files && !marks->live_bytes && !marks->filling)
            marks_free(marks);
        else
            keep_file(next, file_at(old, i), *marks);
    }
    if (added) keep_file(next, added, fresh);
}

status snapshot_edit(snapshot *self, const version_edit *edit)
{
    version *old = self->version;
    snapshot next = *self;
    row_marks fresh = {.filling = true};
    size_t words = edit->added_file ? bitmap_words(edit->added_file->rows) : 0;
    TRY(ALLOC(next.marks, old->file_count + 1));
    status result = words ? ALLOC(fresh.live, words) : STATUS_OK;
    if (result == STATUS_OK && edit->has_resident) result = ALLOC(fresh.resident, words);
    if (result == STATUS_OK)
        result =
            version_create(old->store, old->tables, edit->rules ? edit->rules : old->rules,
                           old->file_count + 1, old->index_count + edit->new_count, &next.version);
    if (result != STATUS_OK) {
        marks_free(&fresh);
        free(next.marks);
        return result;
    }
    next.marks_bytes = 0;
    edit_files(self, edit, fresh, &next);
    edit_index(old, edit, next.version);
    free(self->marks);
    *self = next;
    version_release(old);
    return STATUS_OK;
}

/* ---- Rows ---- */

typedef struct row_place {
    row_marks *marks; /* NULL if no file has the address */
    const row_file *file;
    uint32_t place;
} row_place;

static row_place place_of(const snapshot *self, uint64_t address)
{
    ptrdiff_t at = version_locate(self->version, address);
    if (at == NO_FILE) return (row_place){0};
    const row_file *file = file_at(self, (size_t)at);
    return (row_place){&self->marks[at], file, (uint32_t)(address - file->first_address)};
}

static bool is_live(row_place at)
{
    return at.marks && bit_at(at.marks->live, at.place);
}

static bool is_resident(row_place at)
{
    return at.marks && bit_at(at.marks->resident, at.place);
}

static void flip(snapshot *self, row_place at, int64_t live, int64_t resident)
{
    if (live) bit_flip(at.marks->live, at.place);
    if (resident) bit_flip(at.marks->resident, at.place);
    count_rows(self, at.marks, row_file_section_at(at.file, at.place), live, resident);
    ASSERT(is_live(at) || !is_resident(at));
    ASSERT(at.marks->resident_bytes <= at.marks->live_bytes &&
           self->rows.resident <= self->rows.live);
}

bool snapshot_is_live(const snapshot *self, uint64_t address)
{
    return is_live(place_of(self, address));
}

bool snapshot_is_resident(const snapshot *self, uint64_t address)
{
    return is_resident(place_of(self, address));
}

void snapshot_keep_live(const snapshot *self, uint64_t *addresses, size_t count)
{
    for (size_t first = 0; first < count; first += PIECE_ROWS) {
        row_place places[PIECE_ROWS];
        size_t length = MIN(count - first, PIECE_ROWS);
        for (size_t i = 0; i < length; i++) {
            places[i] =
                addresses[first + i] ? place_of(self, addresses[first + i]) : (row_place){0};
            if (places[i].marks) prefetch_line(&places[i].marks->live[places[i].place / 64]);
        }
        for (size_t i = 0; i < length; i++)
            if (!is_live(places[i])) addresses[first + i] = NO_ADDRESS;
    }
}

void snapshot_bear(snapshot *self, uint64_t address, bool resident)
{
    row_place at = place_of(self, address);
    ASSERT(at.marks && at.marks->filling && !is_live(at) && (at.marks->resident || !resident));
    if (at.marks) flip(self, at, 1, resident);
}

void snapshot_end_filling(snapshot *self, const row_file *file)
{
    row_place at = place_of(self, file->first_address);
    ASSERT(at.file == file && at.marks->filling);
    if (at.marks) at.marks->filling = false;
}

void snapshot_leave(snapshot *self, uint64_t address)
{
    row_place at = place_of(self, address);
    if (is_resident(at)) flip(self, at, 0, -1);
}

bool snapshot_kill(snapshot *self, uint64_t address)
{
    row_place at = place_of(self, address);
    bool was_live = is_live(at);
    if (was_live) flip(self, at, -1, -is_resident(at));
    return was_live;
}

/* ---- Streaming ---- */

const uint64_t *snapshot_live_in(const snapshot *self, const row_file *file)
{
    row_place at = self ? place_of(self, file->first_address) : (row_place){0};
    return at.marks && !at.place && data_files_match(at.file->data, file->data) ? at.marks->live
                                                                                : NULL;
}

typedef struct streaming {
    snapshot *rows;
    const row_stream *stream;
    const rule_set *base_rules;
    uint64_t *next; /* the file's turn, and below that a place in it */
    size_t file;
    const uint64_t *live_in_base;
    buffer chosen;
} streaming;

static status stream_row(void *context, const row_section *section, uint32_t place,
                         const stored_row *row)
{
    const streaming *job = context;
    const row_stream *stream = job->stream;
    if (!row && !stream->damaged) return STATUS_CORRUPT;
    if (!row) {
        stream->damaged[section->table]++;
        return STATUS_OK;
    }
    const version *files = job->rows->version;
    row_place at = {&job->rows->marks[job->file], file_at(job->rows, job->file), place};
    streamed_row found = {row->table, row->hash, at.file->first_address + place,
                          stored_record(row)};
    const row_shape *shape = &files->tables->shapes[row->table];
    bool wanted = row->hash >= stream->range.first && row->hash <= stream->range.last &&
                  !rules_expire(files->rules, row->table, shape, found.address, found.record) &&
                  (!bit_at(job->live_in_base, place) ||
                   rules_expire(job->base_rules, row->table, shape, found.address, found.record));
    *job->next = *job->next >> 32 << 32 | place;
    bool resident = wanted && is_resident(at);
    if (wanted) TRY(stream->visit(stream->context, &found, &resident));
    if (!resident && is_resident(at)) flip(job->rows, at, 0, -1);
    return STATUS_OK;
}

/* A row that is live in the base too is read only if the base's rules may have hidden it. */
static status stream_section(streaming *job, const uint64_t *marked, row_section rest)
{
    const version *files = job->rows->version;
    const row_file *file = file_at(job->rows, job->file);
    uint32_t end = rest.first + rest.rows;
    rest.first = CLAMP((uint32_t)*job->next, rest.first, end);
    rest.rows = end - rest.first;
    if (job->live_in_base && rules_cover(files->rules, job->base_rules, rest.table,
                                         file->first_address, file->first_address + file->rows)) {
        TRY(buffer_reserve(&job->chosen, bitmap_bytes(file)));
        for (size_t word = rest.first / 64; word < bitmap_words(end); word++)
            ((uint64_t *)job->chosen.data)[word] = marked[word] & ~job->live_in_base[word];
        marked = job->chosen.data;
    }
    return row_file_scan(file, &rest, marked, files->tables->shapes, stream_row, job);
}

status snapshot_stream(snapshot *self, const row_stream *stream, const snapshot *base)
{
    size_t count = self->version->file_count;
    sort_item *order;
    TRY(ALLOC(order, 2 * count));
    for (size_t i = 0; i < count; i++) order[i] = (sort_item){file_at(self, i)->age, i};
    sort_items(order, count);
    uint64_t start = 0;
    streaming job = {self, stream, base ? base->version->rules : NULL,
                     .next = stream->position ? &stream->position->next : &start};
    status result = STATUS_OK;
    for (uint64_t turn = *job.next >> 32; turn < count && result == STATUS_OK;) {
        const row_file *file = file_at(self, job.file = order[turn].value);
        const uint64_t *marked =
            stream->only_resident ? self->marks[job.file].resident : self->marks[job.file].live;
        job.live_in_base = snapshot_live_in(base, file);
        for (uint32_t s = 0; marked && s < file->section_count && result == STATUS_OK; s++)
            if (!stream->only_table || *stream->only_table == file->sections[s].table)
                result = stream_section(&job, marked, file->sections[s]);
        if (result == STATUS_OK) *job.next = ++turn << 32;
    }
    buffer_free(&job.chosen);
    free(order);
    return result;
}
