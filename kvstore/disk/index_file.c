#include "kvstore/disk/index_file.h"

#include "kvstore/base/crc32c.h"

#include <stdlib.h>
#include <string.h>

enum { FIND_BURST = 1024 };

_Static_assert(sizeof(index_block) == 2048, "blocks are stored as they lie in memory");

static uint32_t block_crc(const index_block *block)
{
    return crc32c(0, block, offsetof(index_block, crc));
}

static status read_blocks(const index_file *self, uint64_t first, size_t count, index_block *blocks)
{
    return data_file_read(self->data, first * sizeof *blocks, count * sizeof *blocks, blocks);
}

static status check_block(const index_file *self, const index_block *block)
{
    if (block->count && block->count <= BLOCK_ENTRIES && block->crc == block_crc(block))
        return STATUS_OK;
    return data_file_damaged(self->data, "an index block has a checksum mismatch");
}

/* The last of the entries that the key does not precede, or else the first. */
static size_t last_not_after(const index_entry *entries, size_t count, const index_entry *key)
{
    size_t found = 0;
    for (; count > 1; count -= count / 2)
        found += entry_precedes(key, &entries[found + count / 2]) ? 0 : count / 2;
    return found;
}

static uint64_t block_of(const index_file *self, uint32_t table, uint64_t hash)
{
    return last_not_after(self->fences, self->block_count, &(index_entry){hash, .table = table});
}

/* ---- Finding ---- */

static status find_wanted(const index_file *self, uint32_t table, const uint64_t *hashes,
                          const uint16_t *wanted, size_t count, uint64_t *addresses)
{
    index_block blocks[CURSOR_BLOCKS];
    uint64_t last = block_of(self, table, hashes[wanted[count - 1]]);
    uint64_t first_read = 0, blocks_read = 0, checked = UINT64_MAX;
    for (size_t i = 0; i < count; i++) {
        index_entry key = {hashes[wanted[i]], .table = table};
        uint64_t at = block_of(self, table, key.hash);
        if (at - first_read >= blocks_read) {
            /* With a key for each block that is left, the next blocks will be needed too. */
            blocks_read = last - at < count - i ? MIN(last - at + 1, CURSOR_BLOCKS) : 1;
            TRY(read_blocks(self, first_read = at, blocks_read, blocks));
        }
        const index_block *block = &blocks[at - first_read];
        if (checked != at) TRY(check_block(self, block));
        checked = at;
        const index_entry *entry =
            &block->entries[last_not_after(block->entries, block->count, &key)];
        if (entries_match(entry, &key)) addresses[wanted[i]] = entry->address;
    }
    return STATUS_OK;
}

status index_file_find(const index_file *self, uint32_t table, const uint64_t *hashes, size_t count,
                       uint64_t *addresses)
{
    for (size_t first = 0; first < count; first += FIND_BURST) {
        uint16_t wanted[FIND_BURST];
        size_t length = MIN(count - first, FIND_BURST), left = 0;
        for (size_t i = first; i < first + length; i++)
            if (addresses[i] == NO_ADDRESS)
                filter_prefetch(&self->filter, filter_key(table, hashes[i]));
        for (size_t i = first; i < first + length; i++)
            if (addresses[i] == NO_ADDRESS &&
                filter_may_hold(&self->filter, filter_key(table, hashes[i])))
                wanted[left++] = (uint16_t)(i - first);
        if (left) TRY(find_wanted(self, table, hashes + first, wanted, left, addresses + first));
    }
    return STATUS_OK;
}

/* ---- Reading in order ---- */

static status enter_block(index_cursor *self)
{
    self->entry = NULL;
    if (self->block == self->end) {
        size_t count = MIN(self->source->block_count - self->next_block, CURSOR_BLOCKS);
        if (!count) return STATUS_OK;
        TRY(read_blocks(self->source, self->next_block, count, self->blocks));
        self->next_block += count;
        self->block = self->blocks;
        self->end = self->blocks + count;
    }
    TRY(check_block(self->source, self->block));
    self->entry = self->block->entries;
    return STATUS_OK;
}

static status cursor_start(index_cursor *self, const index_file *source, uint64_t block)
{
    self->source = source;
    self->next_block = block;
    self->block = self->end = NULL;
    return enter_block(self);
}

status cursor_next_block(index_cursor *self)
{
    self->block++;
    return enter_block(self);
}

status cursor_seek(index_cursor *self, const index_file *source, uint32_t table, uint64_t hash)
{
    index_entry key = {hash, .table = table};
    TRY(cursor_start(self, source, block_of(source, table, hash)));
    while (self->entry && entry_precedes(self->entry, &key)) TRY(cursor_next(self));
    return STATUS_OK;
}

/* ---- Opening ---- */

static status create(data_file *data, uint64_t block_count, index_file **created)
{
    *created = NULL;
    TRY(ALLOC(*created, 1));
    **created = (index_file){1, data ? data_file_retain(data) : NULL, .block_count = block_count};
    return ALLOC((*created)->fences, block_count);
}

status index_file_open(data_file *data, uint32_t table_count, index_file **opened)
{
    TRY(create(data, data->bytes / sizeof(index_block), opened));
    index_file *self = *opened;
    if (!data->bytes || data->bytes % sizeof(index_block))
        return data_file_damaged(data, "an index block is cut short");
    index_cursor cursor;
    index_entry last = {0};
    TRY(cursor_start(&cursor, self, 0));
    for (uint64_t block = 0; cursor.entry; block++) {
        self->fences[block] = *cursor.entry;
        for (uint32_t i = 0; i < cursor.block->count; last = cursor.entry[i++])
            if (self->entry_count++ && !entry_precedes(&last, &cursor.entry[i]))
                return data_file_damaged(data, "its index entries are out of order");
        TRY(cursor_next_block(&cursor));
    }
    return last.table < table_count ? STATUS_OK
                                    : data_file_damaged(data, "it names an unknown table");
}

static status copy_fences(data_file *data, const index_file *known, index_file **copy)
{
    TRY(create(data, known->block_count, copy));
    (*copy)->entry_count = known->entry_count;
    memcpy((*copy)->fences, known->fences, known->block_count * sizeof *known->fences);
    return STATUS_OK;
}

status index_file_copy(data_file *data, const index_file *known, index_file **copy)
{
    TRY(copy_fences(data, known, copy));
    return filter_merge(&(*copy)->filter, &known->filter);
}

status index_file_refilter(const index_file *self, double bits_per_key, index_file **refiltered)
{
    TRY(copy_fences(self->data, self, refiltered));
    if (bits_per_key == 0) return STATUS_OK;
    key_filter *filter = &(*refiltered)->filter;
    index_cursor cursor;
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

index_file *index_file_retain(index_file *self)
{
    ASSERT(self->references);
    self->references++;
    return self;
}

void index_file_release(index_file *self)
{
    if (!self || --self->references) return;
    data_file_release(self->data);
    filter_free(&self->filter);
    free(self->fences);
    free(self);
}

size_t index_file_memory_bytes(const index_file *self)
{
    return self->block_count * sizeof *self->fences + self->filter.memory.committed;
}

/* ---- Writing ---- */

status index_writer_begin(index_writer *self, file_store *files, uint64_t most_entries)
{
    *self = (index_writer){.files = files};
    TRY(create(NULL, divide_up(most_entries, BLOCK_ENTRIES), &self->made));
    self->made->block_count = 0;
    return STATUS_OK;
}

static status write_block(index_writer *self)
{
    if (!self->out) TRY(data_writer_begin(self->files, false, &self->out));
    self->made->fences[self->made->block_count++] = self->block.entries[0];
    self->made->entry_count += self->block.count;
    self->block.crc = block_crc(&self->block);
    TRY(data_writer_append(self->out, &self->block, sizeof self->block));
    self->block = (index_block){0};
    return STATUS_OK;
}

status index_writer_add(index_writer *self, index_entry entry)
{
    ASSERT(!self->block.count ||
           entry_precedes(&self->block.entries[self->block.count - 1], &entry));
    self->block.entries[self->block.count++] = entry;
    return self->block.count == BLOCK_ENTRIES ? write_block(self) : STATUS_OK;
}

status index_writer_end(index_writer *self, status so_far, index_file **written)
{
    if (so_far == STATUS_OK && self->block.count) so_far = write_block(self);
    data_file *data = NULL;
    status result = data_writer_end(self->out, so_far, &data);
    *written = data ? self->made : NULL;
    if (data)
        self->made->data = data;
    else
        index_file_release(self->made);
    return result;
}
