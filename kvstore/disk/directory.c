#include "kvstore/disk/directory.h"

#include <stdlib.h>

enum { MAX_FILE_ROWS = INT32_MAX };

typedef struct directory_codec {
    codec io;
    const disk_tables *tables;
    uint32_t table_count; /* that the directory lists. A trainer may have added some */

    /* Format 2 keeps each table's latest rule apart, as one that holds for every address. */
    expiry_rule *latest;
    stored_rule *rules;
    uint32_t rule_count;
} directory_codec;

static bool is_decoding(const directory_codec *self)
{
    return !self->io.out;
}

static void code_rules(directory_codec *self)
{
    codec *io = &self->io;
    for (uint32_t t = 0; t < self->table_count; t++) code_rule(io, &self->latest[t]);
    CODE(io, self->rule_count);
    if (!CODE_ARRAY(io, self->rules, self->rule_count)) return;
    for (stored_rule *each = self->rules; each < self->rules + self->rule_count; each++) {
        CODE(io, each->table);
        code_expect(io, each->table < self->table_count);
        CODE(io, each->end_address);
        code_rule(io, &each->rule);
    }
}

static void code_section(directory_codec *self, row_file *file, uint32_t index)
{
    codec *io = &self->io;
    row_section section = is_decoding(self) ? (row_section){0} : file->sections[index];
    CODE(io, section.table);
    CODE(io, section.row_bytes);
    CODE(io, section.rows);
    code_expect(io, section.table < self->table_count);
    if (!is_decoding(self) || io->result != STATUS_OK) return;
    const row_shape *shape = &self->tables->shapes[section.table];
    const row_section *last = index ? &file->sections[index - 1] : NULL;
    code_expect(io, section.row_bytes == stored_size(shape, true) ||
                        section.row_bytes == stored_size(shape, false));
    code_expect(io, section.rows && section.rows <= MAX_FILE_ROWS - file->rows);
    code_expect(io, !last || section_key(last->table, last->row_bytes) <
                                 section_key(section.table, section.row_bytes));
    row_file_add_section(file, section.table, section.row_bytes, section.rows);
}

/* The bitmap may have no bit that `within` lacks, nor any past the rows. */
static void code_bitmap(codec *io, uint64_t **bitmap, uint32_t rows, const uint64_t *within)
{
    size_t words = bitmap_words(rows);
    if (!CODE_ARRAY(io, *bitmap, words)) return;
    code_bytes(io, *bitmap, words * sizeof **bitmap);
    code_expect(io, rows % 64 == 0 || !((*bitmap)[words - 1] >> rows % 64));
    for (size_t i = 0; within && i < words; i++) code_expect(io, !((*bitmap)[i] & ~within[i]));
}

static void code_file(directory_codec *self, row_file *file, row_marks *marks)
{
    codec *io = &self->io;
    uint32_t sections = file->section_count;
    CODE(io, file->first_address);
    CODE(io, file->age);
    CODE(io, sections);
    code_expect(io, sections > 0);
    if (!CODE_ARRAY(io, file->sections, sections)) return;
    for (uint32_t i = 0; i < sections; i++) code_section(self, file, i);
    bool has_resident = code_choice(io, marks->resident_bytes != 0, 1);
    code_bitmap(io, &marks->live, file->rows, NULL);
    if (has_resident) code_bitmap(io, &marks->resident, file->rows, marks->live);
}

static void code_directory(directory_codec *self, directory *listed)
{
    codec *io = &self->io;
    CODE(io, listed->next_address);
    code_expect(io, listed->next_address != NO_ADDRESS && listed->next_address < UNWRITTEN);
    self->table_count = code_choice(io, self->tables->count, self->tables->count);
    code_rules(self);

    CODE(io, listed->file_count);
    if (!CODE_ARRAY(io, listed->marks, listed->file_count) ||
        !CODE_ARRAY(io, listed->numbers, listed->file_count) ||
        !CODE_ARRAY(io, listed->files, listed->file_count))
        return;
    uint64_t end = NO_ADDRESS + 1;
    for (uint32_t i = 0; i < listed->file_count; i++) {
        if (!CODE_ARRAY(io, listed->files[i].file, 1)) return;
        row_file *file = listed->files[i].file;
        if (is_decoding(self)) file->references = 1;
        CODE(io, listed->numbers[i]);
        code_file(self, file, &listed->marks[i]);
        code_expect(io, file->first_address >= end && file->first_address < listed->next_address);
        end = file->first_address + file->rows;
    }
    code_expect(io, end <= listed->next_address);
    CODE(io, listed->index_count);
    if (!CODE_ARRAY(io, listed->index, listed->index_count)) return;
    for (uint32_t i = 0; i < listed->index_count; i++) CODE(io, listed->index[i]);
}

status directory_decode(const void *bytes, size_t size, const disk_tables *tables,
                        directory *decoded)
{
    *decoded = (directory){0};
    directory_codec self = {.io = {.in = bytes, .left = size}, .tables = tables};
    TRY(ALLOC(self.latest, tables->count));
    code_directory(&self, decoded);
    code_expect(&self.io, self.io.left == 0);
    status result = self.io.result;
    if (result == STATUS_OK)
        result = rules_create(tables->count, self.rules, self.rule_count, self.latest,
                              decoded->next_address, &decoded->rules);
    free(self.latest);
    free(self.rules);
    return result;
}

void directory_free(directory *self)
{
    for (uint32_t i = 0; self->files && i < self->file_count; i++) {
        row_file_release(self->files[i].file);
        free(self->marks[i].live);
        free(self->marks[i].resident);
    }
    free(self->files);
    free(self->marks);
    free(self->numbers);
    free(self->index);
    rules_release(self->rules);
}

/* ---- Loading ---- */

/* A directory has no checksums of its own, and one wrong bit would lose a row or bring one back. */
static status read_directory(data_file *data, const disk_tables *tables, directory *listed)
{
    buffer bytes = {0};
    TRY(data_file_verify(data));
    TRY(buffer_reserve(&bytes, data->bytes));
    status result = data_file_read(data, 0, data->bytes, bytes.data);
    if (result == STATUS_OK) {
        result = directory_decode(bytes.data, data->bytes, tables, listed);
        if (result == STATUS_CORRUPT) data_file_damaged(data, "its directory is malformed");
    }
    buffer_free(&bytes);
    return result;
}

static status load_index_file(version *files, uint32_t number, const version *known)
{
    data_file *data;
    const index_file *same = NULL;
    index_file *opened;
    TRY(files_find(files->store, number, &data));
    for (uint32_t i = 0; known && i < known->index_count; i++)
        if (data_files_match(known->index[i]->data, data)) same = known->index[i];
    status result = same ? index_file_copy(data, same, &opened)
                         : index_file_open(data, files->tables->count, &opened);
    if (result == STATUS_OK) version_add_index(files, opened);
    index_file_release(opened);
    data_file_release(data);
    return result;
}

static status load_files(const directory *listed, const version *known, version *files)
{
    for (uint32_t i = 0; i < listed->file_count; i++) {
        row_file *file = listed->files[i].file;
        TRY(files_find(files->store, listed->numbers[i], &file->data));
        if (file->data->bytes != row_file_bytes(file))
            return data_file_damaged(file->data, "it is not as long as its rows");
        version_add_file(files, file);
    }
    for (uint32_t i = 0; i < listed->index_count; i++)
        TRY(load_index_file(files, listed->index[i], known));
    return STATUS_OK;
}

status directory_load(file_store *store, const stored_shard *stored, const disk_tables *tables,
                      bool with_index, const version *known, snapshot **loaded)
{
    directory listed = {0};
    data_file *data = NULL;
    version *files = NULL;
    status result = files_adopt(store, stored);
    if (result == STATUS_OK) result = files_find(store, DIRECTORY_NUMBER, &data);
    if (result == STATUS_OK) result = read_directory(data, tables, &listed);
    if (!with_index) listed.index_count = 0;
    if (result == STATUS_OK)
        result = version_create(store, tables, listed.rules, listed.file_count, listed.index_count,
                                &files);
    if (result == STATUS_OK) result = load_files(&listed, known, files);
    if (result == STATUS_OK)
        result = snapshot_create(version_retain(files), listed.marks, listed.next_address, loaded);
    version_release(files);
    data_file_release(data);
    directory_free(&listed);
    files_end_adoption(store);
    return result;
}

/* ---- Writing ---- */

/* It leaves out the rules that hold for no file any more. */
static status encode(const version *files, directory_codec *self, directory *listed)
{
    uint32_t rule_count = files->rules ? files->rules->count : 0;
    TRY(ALLOC(self->latest, files->tables->count));
    TRY(ALLOC(self->rules, rule_count));
    TRY(ALLOC(listed->numbers, files->file_count));
    TRY(ALLOC(listed->index, files->index_count));
    for (uint32_t i = 0; files->file_count && i < rule_count; i++)
        if (files->rules->rules[i].end_address > files->files[0].first_address)
            self->rules[self->rule_count++] = files->rules->rules[i];
    for (uint32_t i = 0; i < files->file_count; i++)
        listed->numbers[i] = files->files[i].file->data->number;
    for (uint32_t i = 0; i < files->index_count; i++)
        listed->index[i] = files->index[i]->data->number;
    /* Growing the text would take more than twice the memory of the bitmaps. */
    size_t bytes = 0;
    for (uint32_t i = 0; i < files->file_count; i++)
        bytes += bitmap_words(files->files[i].file->rows) * sizeof(uint64_t) *
                     (listed->marks[i].resident_bytes ? 2 : 1) +
                 (1 + files->files[i].file->section_count) * sizeof(row_section);
    TRY(buffer_reserve(&self->io.out->bytes, bytes));
    code_directory(self, listed);
    return self->io.out->result;
}

status directory_write(const snapshot *rows, data_file **written)
{
    const version *files = rows->version;
    text out = {0};
    directory_codec self = {.io = {.out = &out}, .tables = files->tables};
    directory listed = {rows->next_address, .file_count = files->file_count,
                        .index_count = files->index_count, files->files, rows->marks};
    data_writer *writer = NULL;
    status result = encode(files, &self, &listed);
    if (result == STATUS_OK) result = data_writer_begin(files->store, true, &writer);
    if (result == STATUS_OK) result = data_writer_append(writer, out.bytes.data, out.length);
    buffer_free(&out.bytes);
    free(self.latest);
    free(self.rules);
    free(listed.numbers);
    free(listed.index);
    return data_writer_end(writer, result, written);
}
