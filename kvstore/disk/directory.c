#include "kvstore/disk/directory.h"

#include "kvstore/disk/cut.h"
#include "kvstore/disk/sorted_index.h"

#include <stdlib.h>

enum { MAX_RUN_ROWS = INT32_MAX };

typedef struct directory_codec {
    codec io;
    const row_shape *shapes;
    uint32_t table_count; /* that the directory lists */
} directory_codec;

static bool is_decoding(const directory_codec *self)
{
    return !self->io.out;
}

static void code_rules(directory_codec *self, expiry_rules *rules)
{
    codec *io = &self->io;
    for (uint32_t t = 0; t < self->table_count; t++) code_rule(io, &rules->current[t]);
    uint32_t count = rules->retired_count;
    CODE(io, count);
    if (!CODE_ARRAY(io, rules->retired, count)) return;
    if (is_decoding(self)) rules->retired_count = count;
    for (retired_rule *retired = rules->retired; count--; retired++) {
        CODE(io, retired->table);
        code_expect(io, retired->table < self->table_count);
        CODE(io, retired->end_address);
        code_rule(io, &retired->rule);
    }
}

static void code_section(directory_codec *self, run *rows, uint32_t index)
{
    codec *io = &self->io;
    run_section section = is_decoding(self) ? (run_section){0} : rows->sections[index];
    CODE(io, section.table);
    CODE(io, section.row_bytes);
    CODE(io, section.rows);
    code_expect(io, section.table < self->table_count);
    if (!is_decoding(self) || io->result != STATUS_OK) return;
    const row_shape *shape = &self->shapes[section.table];
    code_expect(io, section.row_bytes == stored_size(shape, true) ||
                        section.row_bytes == stored_size(shape, false));
    code_expect(io, section.rows && section.rows <= MAX_RUN_ROWS - rows->rows);
    code_expect(io, !index || section_key(&rows->sections[index - 1]) < section_key(&section));
    run_add_section(rows, section.table, section.row_bytes, section.rows);
}

/* It may have no bit that `within` lacks, nor any past the rows. */
static void code_bitmap(codec *io, uint64_t **bitmap, uint32_t rows, const uint64_t *within)
{
    size_t words = bitmap_words(rows);
    if (!CODE_ARRAY(io, *bitmap, words)) return;
    code_bytes(io, *bitmap, words * sizeof **bitmap);
    code_expect(io, rows % 64 == 0 || !((*bitmap)[words - 1] >> rows % 64));
    for (size_t i = 0; within && i < words; i++) code_expect(io, !((*bitmap)[i] & ~within[i]));
}

static void code_run(directory_codec *self, run *rows)
{
    codec *io = &self->io;
    uint32_t sections = rows->section_count;
    CODE(io, rows->number);
    CODE(io, rows->first_address);
    CODE(io, rows->age);
    CODE(io, sections);
    code_expect(io, sections > 0);
    if (!CODE_ARRAY(io, rows->sections, sections)) return;
    for (uint32_t i = 0; i < sections; i++) code_section(self, rows, i);
    bool has_resident = code_choice(io, rows->resident != NULL, 1);
    code_bitmap(io, &rows->live, rows->rows, NULL);
    if (has_resident) code_bitmap(io, &rows->resident, rows->rows, rows->live);
}

static void code_directory(directory_codec *self, directory *listed)
{
    codec *io = &self->io;
    CODE(io, listed->next_address);
    code_expect(io, listed->next_address != NO_ADDRESS && listed->next_address < TOMBSTONE);
    self->table_count = code_choice(io, listed->rules.table_count, listed->rules.table_count);
    code_rules(self, &listed->rules);

    CODE(io, listed->run_count);
    if (!CODE_ARRAY(io, listed->runs, listed->run_count)) return;
    uint64_t end = NO_ADDRESS + 1;
    for (uint32_t i = 0; i < listed->run_count; i++) {
        if (!CODE_ARRAY(io, listed->runs[i].rows, 1)) return;
        run *rows = listed->runs[i].rows;
        code_run(self, rows);
        code_expect(io, rows->first_address >= end && rows->first_address < listed->next_address);
        end = rows->first_address + rows->rows;
    }
    code_expect(io, end <= listed->next_address);
    CODE(io, listed->segment_count);
    if (!CODE_ARRAY(io, listed->segments, listed->segment_count)) return;
    for (uint32_t i = 0; i < listed->segment_count; i++) CODE(io, listed->segments[i]);
}

status directory_decode(const void *bytes, size_t size, const row_shape *shapes,
                        uint32_t table_count, directory *decoded)
{
    *decoded = (directory){0};
    TRY(rules_init(&decoded->rules, table_count));
    directory_codec self = {.io = {.in = bytes, .left = size}, .shapes = shapes};
    code_directory(&self, decoded);
    code_expect(&self.io, self.io.left == 0);
    return self.io.result;
}

void directory_free(directory *self)
{
    for (uint32_t i = 0; self->runs && i < self->run_count; i++) run_free(self->runs[i].rows);
    free(self->runs);
    free(self->segments);
    rules_free(&self->rules);
}

/* ---- Loading. No other thread has the set yet ---- */

static status read_root(run_set *set, directory *listed, buffer *bytes)
{
    blob *root;
    TRY(blob_attach(set->blobs, ROOT_BLOB, &root));
    blob_discard(root);
    TRY(buffer_reserve(bytes, blob_bytes(root)));
    TRY(blob_read(root, 0, blob_bytes(root), bytes->data));
    status result =
        directory_decode(bytes->data, blob_bytes(root), set->shapes, set->table_count, listed);
    return result == STATUS_CORRUPT ? blob_damaged(root, "its directory is malformed") : result;
}

static const segment *known_segment(const run_set *previous, const blob *file)
{
    for (uint32_t i = 0; previous && blob_is_inherited(file) && i < previous->index->count; i++)
        if (blob_number(previous->index->items[i]->file) == blob_number(file))
            return previous->index->items[i];
    return NULL;
}

static status load_segment(run_set *set, uint32_t number, const run_set *previous)
{
    blob *file;
    segment *opened = NULL;
    TRY(blob_attach(set->blobs, number, &file));
    const segment *known = known_segment(previous, file);
    status result =
        known ? segment_copy(file, known, &opened) : segment_open(file, set->table_count, &opened);
    if (result != STATUS_OK) segment_free(opened);
    TRY(result);
    return index_replace(set, set->index->count, 0, opened);
}

static status take_over(run_set *set, directory *listed, bool with_index, const run_set *previous)
{
    for (uint32_t i = 0; i < listed->run_count; i++) {
        run *rows = listed->runs[i].rows;
        TRY(blob_attach(set->blobs, rows->number, &rows->file));
        if (blob_bytes(rows->file) != run_bytes(rows))
            return blob_damaged(rows->file, "it is not as long as its rows");
        rows->sealed = true;
        TRY(run_set_add(set, rows));
        listed->runs[i].rows = NULL;
    }
    for (uint32_t i = 0; with_index && i < listed->segment_count; i++)
        TRY(load_segment(set, listed->segments[i], previous));
    rules_free(&set->rules);
    set->rules = listed->rules;
    listed->rules = (expiry_rules){0};
    set->next_address = listed->next_address;
    locator_free(&set->recent);
    return locator_init(&set->recent, set->table_count, set->next_address);
}

status directory_load(run_set *set, bool with_index, const run_set *previous)
{
    directory listed = {0};
    buffer bytes = {0};
    status result = read_root(set, &listed, &bytes);
    buffer_free(&bytes);
    if (result == STATUS_OK) result = take_over(set, &listed, with_index, previous);
    directory_free(&listed);
    TRY(result);
    blobs_discard_unattached(set->blobs);
    return index_fit_filters(set);
}

/* ---- Saving ---- */

/* `blobs` has room for those of the runs and the segments, and gets the ones that are named. */
static status encode(const run_set *set, const cut_files *files, blob **blobs, size_t *count,
                     text *out)
{
    directory listed = {.next_address = files->next_address,
                        .rules = set->cut_rules,
                        .run_count = files->run_count,
                        .runs = files->runs};
    for (uint32_t i = 0; i < files->run_count; i++) blobs[(*count)++] = files->runs[i].rows->file;
    TRY(ALLOC(listed.segments, files->index->count));
    for (uint32_t i = 0; i < files->index->count; i++) {
        const segment *part = files->index->items[i];
        if (!is_before_cut(set, part->epoch)) continue;
        listed.segments[listed.segment_count++] = blob_number(part->file);
        blobs[(*count)++] = part->file;
    }
    code_directory(&(directory_codec){.io = {.out = out}, .shapes = set->shapes}, &listed);
    free(listed.segments);
    return out->result;
}

static status link_files(run_set *set, const cut_files *files, blob **blobs, const char *folder)
{
    text out = {0};
    size_t count = 0;
    status result = encode(set, files, blobs, &count, &out);
    blob_writer *writer = NULL;
    if (result == STATUS_OK) result = blob_begin(set->blobs, true, &writer);
    if (result == STATUS_OK) result = blob_append(writer, out.bytes.data, out.length);
    buffer_free(&out.bytes);
    TRY(blob_end(writer, result, &blobs[count]));
    result = blobs_link(set->blobs, blobs, count + 1, folder);
    blob_discard(blobs[count]);
    return result;
}

status directory_link_cut(run_set *set, const char *folder)
{
    cut_files files = {0};
    blob **blobs = NULL;
    pthread_mutex_lock(&set->flushing);
    status result = cut_list_files(set, &files);
    if (result == STATUS_OK)
        result = alloc_zeroed(&blobs, files.run_count + files.index->count + 1, sizeof(blob *));
    if (result == STATUS_OK) result = link_files(set, &files, blobs, folder);
    free(blobs);
    cut_files_free(set, &files);
    cut_close(set);
    pthread_mutex_unlock(&set->flushing);
    return result;
}
