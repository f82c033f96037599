#include "kvstore/disk/version.h"

#include "kvstore/base/sort.h"

#include <stdlib.h>

status version_create(file_store *store, const disk_tables *tables, rule_set *rules,
                      size_t most_files, size_t most_index_files, version **created)
{
    TRY(alloc_zeroed(created, 1,
                     sizeof(version) + most_files * sizeof(listed_file) +
                         most_index_files * sizeof(index_file *)));
    version *self = *created;
    *self = (version){1, store, tables, .files = (listed_file *)(self + 1),
                      .rules = rules_retain(rules)};
    self->index = (index_file **)(self->files + most_files);
    return STATUS_OK;
}

void version_add_file(version *self, row_file *file)
{
    const row_file *last = self->file_count ? self->files[self->file_count - 1].file : NULL;
    ASSERT(self->references == 1 && file->rows);
    ASSERT(!last || last->first_address + last->rows <= file->first_address);
    self->files[self->file_count++] = (listed_file){file->first_address, row_file_retain(file)};
    self->file_bytes += file->data->digest.size;
}

void version_add_index(version *self, index_file *file)
{
    ASSERT(self->references == 1 && file->entry_count);
    self->index[self->index_count++] = index_file_retain(file);
    self->file_bytes += file->data->digest.size;
    self->index_entries += file->entry_count;
    self->index_memory_bytes += index_file_memory_bytes(file);
}

version *version_retain(version *self)
{
    ASSERT(self->references);
    self->references++;
    return self;
}

void version_release(version *self)
{
    if (!self) return;
    ASSERT(self->references);
    if (--self->references) return;
    for (uint32_t i = 0; i < self->file_count; i++) row_file_release(self->files[i].file);
    for (uint32_t i = 0; i < self->index_count; i++) index_file_release(self->index[i]);
    rules_release(self->rules);
    free(self);
}

bool version_has_damage(const version *self)
{
    bool damaged = false;
    for (uint32_t i = 0; i < self->file_count; i++) damaged |= self->files[i].file->data->damaged;
    for (uint32_t i = 0; i < self->index_count; i++) damaged |= self->index[i]->data->damaged;
    return damaged;
}

uint64_t version_select(const version *self, uint32_t table, const uint64_t *hashes, size_t count)
{
    ASSERT(count <= PIECE_ROWS);
    uint64_t keys[PIECE_ROWS], selected = 0;
    for (size_t i = 0; self->index_count && i < count; i++) keys[i] = filter_key(table, hashes[i]);
    for (uint32_t f = 0; f < self->index_count; f++) {
        const key_filter *filter = &self->index[f]->filter;
        for (size_t i = 0; i < count; i++) filter_prefetch(filter, keys[i]);
        for (size_t i = 0; i < count; i++)
            selected |= (uint64_t)filter_may_hold(filter, keys[i]) << i;
    }
    return selected;
}

status version_find(const version *self, uint32_t table, const uint64_t *hashes, size_t count,
                    uint64_t *addresses)
{
    for (uint32_t f = self->index_count; f--;)
        TRY(index_file_find(self->index[f], table, hashes, count, addresses));
    return STATUS_OK;
}

static status read_rows(const row_file *const *files, uint32_t table, const uint64_t *addresses,
                        size_t count, char *rows, size_t stride, read_ring *ring)
{
    for (size_t i = 0; i < count; i++)
        if (files[i])
            TRY(row_file_read(files[i], addresses[i], table, (stored_row *)(rows + i * stride),
                              ring));
    return STATUS_OK;
}

status version_read(const version *self, uint32_t table, const uint64_t *hashes, size_t count,
                    const uint64_t *addresses, char *rows, read_ring *ring)
{
    const row_shape *shapes = self->tables->shapes;
    size_t stride = stored_size(&shapes[table], true);
    const row_file *files[PIECE_ROWS] = {0};
    for (size_t i = 0; i < count; i++) {
        if (addresses[i] == NO_ADDRESS) continue;
        ptrdiff_t at = version_locate(self, addresses[i]);
        ASSERT(at != NO_FILE);
        files[i] = self->files[at].file;
    }
    status result = read_rows(files, table, addresses, count, rows, stride, ring);
    /* Plain reads may yet succeed, and if not they say why. */
    if (ring && !ring_finish(ring))
        result = read_rows(files, table, addresses, count, rows, stride, NULL);
    for (size_t i = 0; i < count && result == STATUS_OK; i++)
        if (files[i])
            result = row_file_check(files[i], shapes, addresses[i], hashes[i],
                                    (stored_row *)(rows + i * stride));
    return result;
}

status list_hash(buffer *items, size_t *count, uint64_t hash)
{
    TRY(buffer_extend(items, (*count + 1) * sizeof(sort_item)));
    ((sort_item *)items->data)[(*count)++] = (sort_item){hash, 0};
    return STATUS_OK;
}

status version_list(const version *self, uint32_t table, hash_range *range, size_t limit,
                    buffer *items, size_t *count)
{
    index_cursor cursor;
    for (uint32_t f = 0; f < self->index_count; f++) {
        TRY(cursor_seek(&cursor, self->index[f], table, range->first));
        for (size_t left = limit;
             cursor.entry && cursor.entry->table == table && cursor.entry->hash <= range->last;) {
            TRY(list_hash(items, count, cursor.entry->hash));
            if (!--left) range->last = cursor.entry->hash;
            TRY(cursor_next(&cursor));
        }
    }
    return STATUS_OK;
}
