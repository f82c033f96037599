/* An index file: entries in key order, from a row's key to its address. It never changes, and is
 * counted.
 *
 *     block   | entry x 127 | count | 8 zeros | CRC |      2 KiB
 *     entry   | hash, 8 bytes | address, 6 bytes | table, 2 bytes |
 *
 * Memory holds each block's first key, so a lookup reads one block. */
#pragma once

#include "kvstore/disk/filter.h"
#include "kvstore/disk/rocksdb/data_file.h"
#include "kvstore/disk/visitor.h"

enum { BLOCK_ENTRIES = 127, CURSOR_BLOCKS = 15 };

typedef struct index_entry {
    uint64_t hash;
    uint64_t address : 48;
    uint64_t table : 16;
} index_entry;

typedef struct index_block {
    index_entry entries[BLOCK_ENTRIES];
    uint32_t count, zeros[2], crc;
} index_block;

static inline bool entry_precedes(const index_entry *a, const index_entry *b)
{
    return a->table != b->table ? a->table < b->table : a->hash < b->hash;
}

static inline bool entries_match(const index_entry *a, const index_entry *b)
{
    return a->table == b->table && a->hash == b->hash;
}

typedef struct index_file {
    atomic_uint references;
    data_file *data;
    uint64_t entry_count, block_count;
    index_entry *fences; /* by block */
    key_filter filter;
} index_file;

/* ---- These three retain `data`. Release the result even after a failure ---- */

/* Reads the whole file, and checks its order. The result has no filter. */
status index_file_open(data_file *data, uint32_t table_count, index_file **opened);

/* As index_file_open, for the same bytes as `known`'s. It reads nothing, and copies the filter. */
status index_file_copy(data_file *data, const index_file *known, index_file **copy);

/* The same file with a new filter, for which it is read whole. With 0 bits it has none. */
status index_file_refilter(const index_file *self, double bits_per_key, index_file **refiltered);

index_file *index_file_retain(index_file *self);
void index_file_release(index_file *self);
size_t index_file_memory_bytes(const index_file *self);

/* Fills in those of the addresses that are NO_ADDRESS, where it has the hash. Sorted hashes share
 * their reads. */
status index_file_find(const index_file *self, uint32_t table, const uint64_t *hashes, size_t count,
                       uint64_t *addresses);

/* ---- Reading in order ---- */

typedef struct index_cursor {
    const index_entry *entry; /* NULL at the end */
    const index_file *source;
    uint64_t next_block;
    index_block *block, *end, blocks[CURSOR_BLOCKS];
} index_cursor;

/* Moves to the first entry that does not precede the key. */
status cursor_seek(index_cursor *self, const index_file *source, uint32_t table, uint64_t hash);
status cursor_next_block(index_cursor *self);

static inline status cursor_next(index_cursor *self)
{
    if (++self->entry < self->block->entries + self->block->count) return STATUS_OK;
    return cursor_next_block(self);
}

/* ---- Writing ---- */

typedef struct index_writer {
    file_store *files;
    data_writer *out; /* from the first block on */
    index_file *made;
    index_block block;
} index_writer;

/* Call index_writer_end whatever the result. Entries are added in order. */
status index_writer_begin(index_writer *self, file_store *files, uint64_t most_entries);
status index_writer_add(index_writer *self, index_entry entry);

/* Gives NULL if there were no entries. The result has no filter. */
status index_writer_end(index_writer *self, status so_far, index_file **written);
