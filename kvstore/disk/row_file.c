#include "kvstore/disk/row_file.h"

#include "kvstore/base/crc32c.h"

#include <stdlib.h>

/* Reading past a gap of this size costs about as much as a second read. */
enum { SCAN_BYTES = 120 * 1024, GAP_BYTES = 8 * 1024 };

static uint32_t row_crc(const stored_row *row, size_t size)
{
    return crc32c(0, (const char *)row + sizeof row->crc, size - sizeof row->crc);
}

void stored_row_seal(stored_row *row, size_t size)
{
    row->crc = row_crc(row, size);
}

row_file *row_file_retain(row_file *self)
{
    ASSERT(self->references);
    self->references++;
    return self;
}

void row_file_release(row_file *self)
{
    if (!self || --self->references) return;
    data_file_release(self->data);
    free(self->sections);
    free(self);
}

void row_file_add_section(row_file *self, uint32_t table, uint32_t row_bytes, uint32_t rows)
{
    row_section added = {table, row_bytes, self->rows, rows, row_file_bytes(self)};
    self->sections[self->section_count++] = added;
    self->rows += rows;
}

uint64_t row_file_bytes(const row_file *self)
{
    if (!self->section_count) return 0;
    const row_section *last = &self->sections[self->section_count - 1];
    return last->offset + (uint64_t)last->rows * last->row_bytes;
}

const row_section *row_file_section_at(const row_file *self, uint32_t place)
{
    const row_section *found = self->sections;
    for (size_t left = self->section_count; left > 1; left -= left / 2)
        found += found[left / 2].first <= place ? left / 2 : 0;
    return found;
}

/* ---- Reading ---- */

static status read_rows(const row_file *self, const row_section *section, uint32_t place,
                        uint32_t count, void *rows, read_ring *ring)
{
    uint64_t offset = section->offset + (uint64_t)(place - section->first) * section->row_bytes;
    return data_file_queue_read(self->data, offset, (size_t)count * section->row_bytes, rows, ring);
}

static status check_row(const row_file *self, const row_section *section, const row_shape *shapes,
                        const stored_row *row)
{
    if (row->crc == row_crc(row, section->row_bytes) && row->table == section->table &&
        record_is_valid(&shapes[row->table], stored_record(row), section->row_bytes - sizeof *row))
        return STATUS_OK;
    return data_file_damaged(self->data, "a row has a checksum mismatch");
}

static status wrong_key(const row_file *self)
{
    return data_file_damaged(self->data, "the index leads to another key's row");
}

status row_file_read(const row_file *self, uint64_t address, uint32_t table, stored_row *row,
                     read_ring *ring)
{
    uint32_t place = (uint32_t)(address - self->first_address);
    const row_section *section = row_file_section_at(self, place);
    return section->table == table ? read_rows(self, section, place, 1, row, ring)
                                   : wrong_key(self);
}

status row_file_check(const row_file *self, const row_shape *shapes, uint64_t address,
                      uint64_t hash, const stored_row *row)
{
    uint32_t place = (uint32_t)(address - self->first_address);
    TRY(check_row(self, row_file_section_at(self, place), shapes, row));
    return row->hash == hash ? STATUS_OK : wrong_key(self);
}

/* The end of the span that is worth one read, from the chosen row at `first` on. */
static uint32_t span_end(const row_section *section, const uint64_t *chosen, uint32_t first)
{
    uint32_t size = section->row_bytes, last = first;
    uint32_t bound = first + MIN(section->first + section->rows - first, SCAN_BYTES / size);
    for (uint32_t place = first; place < bound && (place - last) * size <= GAP_BYTES + size;
         place++)
        if (bit_at(chosen, place)) last = place;
    return last + 1;
}

status row_file_scan(const row_file *self, const row_section *only, const uint64_t *chosen,
                     const row_shape *shapes, scan_visitor visit, void *context)
{
    buffer span = {0};
    const row_section *section = NULL;
    status result = buffer_reserve(&span, SCAN_BYTES), span_result = STATUS_OK;
    uint32_t first = 0, end = 0, stop = only ? only->first + only->rows : self->rows;
    for (uint32_t place = only ? only->first : 0; place < stop && result == STATUS_OK; place++) {
        if (!bit_at(chosen, place)) continue;
        if (!section || place >= end) {
            section = row_file_section_at(self, first = place);
            end = span_end(section, chosen, first);
            span_result = read_rows(self, section, first, end - first, span.data, NULL);
        }
        stored_row *row = (stored_row *)((char *)span.data + (place - first) * section->row_bytes);
        /* Part of a span that is damaged or cut short may still be read. */
        result = span_result == STATUS_CORRUPT ? read_rows(self, section, place, 1, row, NULL)
                                               : span_result;
        if (result == STATUS_OK) result = check_row(self, section, shapes, row);
        if (result == STATUS_OK || result == STATUS_CORRUPT)
            result = visit(context, section, place, result == STATUS_OK ? row : NULL);
    }
    buffer_free(&span);
    return result;
}

/* ---- Writing ---- */

status row_file_append(row_file_writer *self, const stored_row *row, uint32_t size)
{
    row_file *made = &self->made;
    if (!self->out) TRY(data_writer_begin(self->files, false, &self->out));
    const row_section *last = made->section_count ? &made->sections[made->section_count - 1] : NULL;
    if (!last || last->table != row->table || last->row_bytes != size) {
        ASSERT(!last || section_key(last->table, last->row_bytes) < section_key(row->table, size));
        TRY(buffer_extend(&self->sections, (made->section_count + 1) * sizeof *last));
        made->sections = self->sections.data;
        row_file_add_section(made, row->table, size, 0);
    }
    made->sections[made->section_count - 1].rows++;
    made->rows++;
    return data_writer_append(self->out, row, size);
}

status row_file_end(row_file_writer *self, status so_far, uint64_t first_address, uint64_t age,
                    row_file **written)
{
    const row_file *made = &self->made;
    data_file *data = NULL;
    *written = NULL;
    status result = data_writer_end(self->out, so_far, &data);
    if (data) result = ALLOC(*written, 1);
    if (*written) {
        **written = (row_file){
            1, data, first_address, age, made->rows, made->section_count, made->sections};
        return STATUS_OK;
    }
    data_file_release(data);
    buffer_free(&self->sections);
    return result;
}
