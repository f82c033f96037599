#include "kvstore/disk/segment.h"

#include "kvstore/base/crc32c.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(index_block) == 2048, "blocks are stored as they lie in memory");

static uint32_t block_crc(const index_block *block)
{
    return crc32c(0, block, offsetof(index_block, crc));
}

bool block_is_valid(const index_block *block)
{
    return block->count && block->count <= BLOCK_ENTRIES && block->crc == block_crc(block);
}

static status read_blocks(const segment *self, uint64_t first, size_t count, index_block *blocks)
{
    TRY(blob_read(self->file, first * sizeof *blocks, count * sizeof *blocks, blocks));
    for (size_t i = 0; i < count; i++)
        if (!block_is_valid(&blocks[i]))
            return blob_damaged(self->file, "an index block has a checksum mismatch");
    return STATUS_OK;
}

/* The last of the entries that the key does not precede, or else the first. */
static size_t last_not_after(const index_entry *entries, size_t count, const index_entry *key)
{
    size_t found = 0;
    for (; count > 1; count -= count / 2)
        found += entry_precedes(key, &entries[found + count / 2]) ? 0 : count / 2;
    return found;
}

status segment_find(const segment *self, uint32_t table, uint64_t hash, uint64_t *address)
{
    index_entry key = {hash, .table = table};
    index_block block;
    TRY(read_blocks(self, last_not_after(self->fences, self->block_count, &key), 1, &block));
    const index_entry *entry = &block.entries[last_not_after(block.entries, block.count, &key)];
    *address = entries_match(entry, &key) ? entry->address : NO_ADDRESS;
    return STATUS_OK;
}

/* ---- Reading in order ---- */

static status cursor_load(segment_cursor *self)
{
    size_t count = MIN(self->source->block_count - self->next_block, CURSOR_BLOCKS);
    self->entry = NULL;
    if (!count) return STATUS_OK;
    TRY(read_blocks(self->source, self->next_block, count, self->blocks));
    self->next_block += count;
    self->block = self->blocks;
    self->end = self->blocks + count;
    self->entry = self->block->entries;
    return STATUS_OK;
}

static status cursor_start(segment_cursor *self, const segment *source, uint64_t block)
{
    self->source = source;
    self->next_block = block;
    return cursor_load(self);
}

status cursor_next_block(segment_cursor *self)
{
    if (++self->block == self->end) return cursor_load(self);
    self->entry = self->block->entries;
    return STATUS_OK;
}

status cursor_seek(segment_cursor *self, const segment *source, uint32_t table, uint64_t hash)
{
    index_entry key = {hash, .table = table};
    TRY(cursor_start(self, source, last_not_after(source->fences, source->block_count, &key)));
    while (self->entry && entry_precedes(self->entry, &key)) TRY(cursor_next(self));
    return STATUS_OK;
}

status segment_open(blob *file, uint32_t table_count, segment **opened)
{
    TRY(ALLOC(*opened, 1));
    segment *self = *opened;
    *self = (segment){file, .block_count = blob_bytes(file) / sizeof(index_block)};
    if (blob_bytes(file) % sizeof(index_block))
        return blob_damaged(file, "an index block is cut short");
    TRY(ALLOC(self->fences, self->block_count));
    segment_cursor cursor;
    index_entry last = {0};
    TRY(cursor_start(&cursor, self, 0));
    for (uint64_t block = 0; cursor.entry; block++) {
        self->fences[block] = *cursor.entry;
        for (uint32_t i = 0; i < cursor.block->count; last = cursor.entry[i++])
            if (self->entry_count++ && !entry_precedes(&last, &cursor.entry[i]))
                return blob_damaged(file, "its index entries are out of order");
        TRY(cursor_next_block(&cursor));
    }
    return last.table < table_count ? STATUS_OK : blob_damaged(file, "it names an unknown table");
}

status segment_copy(blob *file, const segment *known, segment **opened)
{
    TRY(ALLOC(*opened, 1));
    segment *self = *opened;
    *self = (segment){file, known->entry_count, known->block_count, .filter = known->filter};
    self->filter.memory = (slab){0};
    TRY(ALLOC(self->fences, self->block_count));
    memcpy(self->fences, known->fences, self->block_count * sizeof *self->fences);
    size_t filter_bytes = known->filter.lines * FILTER_LINE_BYTES;
    if (!filter_bytes) return STATUS_OK;
    TRY(slab_grow(&self->filter.memory, filter_bytes));
    memcpy(self->filter.memory.base, known->filter.memory.base, filter_bytes);
    return STATUS_OK;
}

void segment_free(segment *self)
{
    if (!self) return;
    slab_free(&self->filter.memory);
    free(self->fences);
    free(self);
}

size_t segment_memory_bytes(const segment *self)
{
    return self->block_count * sizeof *self->fences + self->filter.memory.committed;
}

status segment_build_filter(const segment *self, double bits_per_key, key_filter *filter)
{
    segment_cursor cursor;
    TRY(filter_init(filter, self->entry_count, bits_per_key));
    TRY(cursor_start(&cursor, self, 0));
    while (cursor.entry) {
        uint64_t keys[BLOCK_ENTRIES];
        for (uint32_t i = 0; i < cursor.block->count; i++) {
            keys[i] = filter_key(cursor.entry[i].table, cursor.entry[i].hash);
            filter_prefetch(filter, keys[i]);
        }
        for (uint32_t i = 0; i < cursor.block->count; i++) filter_add(filter, keys[i]);
        TRY(cursor_next_block(&cursor));
    }
    return STATUS_OK;
}

/* ---- Writing ---- */

status segment_begin(segment_writer *self, blob_store *store, uint64_t most_entries)
{
    *self = (segment_writer){.store = store};
    TRY(ALLOC(self->made, 1));
    return ALLOC(self->made->fences, divide_up(most_entries, BLOCK_ENTRIES));
}

static status write_block(segment_writer *self)
{
    if (!self->out) TRY(blob_begin(self->store, false, &self->out));
    self->made->fences[self->made->block_count++] = self->block.entries[0];
    self->made->entry_count += self->block.count;
    self->block.crc = block_crc(&self->block);
    TRY(blob_append(self->out, &self->block, sizeof self->block));
    self->block = (index_block){0};
    return STATUS_OK;
}

status segment_add(segment_writer *self, index_entry entry)
{
    ASSERT(!self->block.count ||
           entry_precedes(&self->block.entries[self->block.count - 1], &entry));
    self->block.entries[self->block.count++] = entry;
    return self->block.count == BLOCK_ENTRIES ? write_block(self) : STATUS_OK;
}

status segment_end(segment_writer *self, status so_far, segment **written)
{
    if (so_far == STATUS_OK && self->block.count) so_far = write_block(self);
    blob *file = NULL;
    status result = blob_end(self->out, so_far, &file);
    *written = file ? self->made : NULL;
    if (file)
        self->made->file = file;
    else
        segment_free(self->made);
    return result;
}
