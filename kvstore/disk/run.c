#include "kvstore/disk/run.h"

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

bool stored_row_is_valid(const stored_row *row, size_t size, uint32_t table, const row_shape *shape)
{
    return size >= sizeof *row && row->crc == row_crc(row, size) && row->table == table &&
           record_is_valid(shape, stored_record(row), size - sizeof *row);
}

uint32_t section_count_bits(const run_section *section, const uint64_t *bitmap)
{
    uint32_t count = 0, end = section->first + section->rows;
    for (uint32_t place = section->first; bitmap && place < end; place = place / 64 * 64 + 64) {
        uint64_t word = bitmap[place / 64] >> place % 64;
        if (end - place < 64) word &= (UINT64_C(1) << (end - place)) - 1;
        count += (uint32_t)__builtin_popcountll(word);
    }
    return count;
}

void run_add_section(run *self, uint32_t table, uint32_t row_bytes, uint32_t rows)
{
    run_section added = {table, row_bytes, self->rows, rows, run_bytes(self)};
    self->sections[self->section_count++] = added;
    self->rows += rows;
}

void run_free(run *self)
{
    if (!self) return;
    free(self->sections);
    free(self->live);
    free(self->resident);
    run_unwatch(self);
    free(self);
}

status run_watch(run *self)
{
    TRY(ALLOC(self->was_live, bitmap_words(self->rows)));
    return self->resident ? ALLOC(self->was_resident, bitmap_words(self->rows)) : STATUS_OK;
}

void run_unwatch(run *self)
{
    free(self->was_live);
    free(self->was_resident);
    self->was_live = self->was_resident = NULL;
}

uint64_t run_bytes(const run *self)
{
    if (!self->section_count) return 0;
    const run_section *last = &self->sections[self->section_count - 1];
    return last->offset + (uint64_t)last->rows * last->row_bytes;
}

size_t run_memory_bytes(const run *self)
{
    return sizeof *self + self->section_count * sizeof *self->sections +
           (!!self->live + !!self->resident) * bitmap_words(self->rows) * sizeof(uint64_t);
}

const run_section *run_section_at(const run *self, uint32_t place)
{
    const run_section *found = self->sections;
    for (size_t left = self->section_count; left > 1; left -= left / 2)
        found += found[left / 2].first <= place ? left / 2 : 0;
    return found;
}

static status read_rows(const blob *file, const run_section *section, uint32_t place,
                        uint32_t count, void *rows)
{
    uint64_t offset = section->offset + (uint64_t)(place - section->first) * section->row_bytes;
    return blob_read(file, offset, (size_t)count * section->row_bytes, rows);
}

static status check_row(const blob *file, const run_section *section, const row_shape *shapes,
                        const stored_row *row)
{
    if (stored_row_is_valid(row, section->row_bytes, section->table, &shapes[section->table]))
        return STATUS_OK;
    return blob_damaged(file, "a row has a checksum mismatch");
}

status section_read(const blob *file, const run_section *section, const row_shape *shapes,
                    uint32_t place, stored_row *row)
{
    TRY(read_rows(file, section, place, 1, row));
    return check_row(file, section, shapes, row);
}

status run_scan(const run *self, const run_section *section, const uint64_t *chosen,
                const row_shape *shapes, buffer *scratch, run_visitor visit, void *context)
{
    uint32_t end = section->first + section->rows, size = section->row_bytes;
    TRY(buffer_reserve(scratch, SCAN_BYTES));
    for (uint32_t first = section->first; first < end; first++) {
        if (!bit_at(chosen, first)) continue;
        uint32_t last = first, bound = first + MIN(end - first, SCAN_BYTES / size);
        for (uint32_t place = first; place < bound && (place - last) * size <= GAP_BYTES + size;
             place++)
            if (bit_at(chosen, place)) last = place;
        TRY(read_rows(self->file, section, first, last - first + 1, scratch->data));
        for (uint32_t place = first; place <= last; place++) {
            if (!bit_at(chosen, place)) continue;
            const stored_row *row = (stored_row *)((char *)scratch->data + (place - first) * size);
            TRY(check_row(self->file, section, shapes, row));
            TRY(visit(context, place, row));
        }
        first = last;
    }
    return STATUS_OK;
}
