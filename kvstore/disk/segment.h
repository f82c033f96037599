/* A segment of the sorted index: a blob of entries in key order, from a row's key to its address.
 *
 *     block   | entry x 127 | count | 8 zeros | CRC |      2 KiB
 *     entry   | hash, 8 bytes | address, 6 bytes | table, 2 bytes |
 *
 * Memory holds each block's first key, so a lookup reads one block. */
#pragma once

#include "kvstore/disk/filter.h"
#include "kvstore/disk/locator.h"
#include "kvstore/disk/rocksdb/blobs.h"

enum { BLOCK_ENTRIES = 127, CURSOR_BLOCKS = 15 };

typedef struct index_entry {
    uint64_t hash;
    uint64_t address : 48; /* or TOMBSTONE */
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

/* Whether its checksum and count are right. */
bool block_is_valid(const index_block *block);

/* Only `filter` and `references` change, under their owner's lock. */
typedef struct segment {
    blob *file;
    uint64_t entry_count, block_count;
    index_entry *fences; /* by block */
    key_filter filter;
    uint32_t references;
    uint32_t epoch; /* of its newest entry: see cut.h */
} segment;

/* Reads the whole blob, and checks its order. Free the segment even after a failure. */
status segment_open(blob *file, uint32_t table_count, segment **opened);

/* As segment_open, for the same bytes as `known`'s. It reads nothing, and takes the filter too. */
status segment_copy(blob *file, const segment *known, segment **opened);
void segment_free(segment *self);
size_t segment_memory_bytes(const segment *self);

/* Gives NO_ADDRESS if the segment lacks the key. */
status segment_find(const segment *self, uint32_t table, uint64_t hash, uint64_t *address);

/* Reads the whole blob. Free filter->memory even after a failure. */
status segment_build_filter(const segment *self, double bits_per_key, key_filter *filter);

/* ---- Reading in order ---- */

typedef struct segment_cursor {
    const index_entry *entry; /* NULL at the end */
    const segment *source;
    uint64_t next_block;
    index_block *block, *end, blocks[CURSOR_BLOCKS];
} segment_cursor;

/* Moves to the first entry that does not precede the key. */
status cursor_seek(segment_cursor *self, const segment *source, uint32_t table, uint64_t hash);
status cursor_next_block(segment_cursor *self);

static inline status cursor_next(segment_cursor *self)
{
    if (++self->entry < self->block->entries + self->block->count) return STATUS_OK;
    return cursor_next_block(self);
}

/* ---- Writing ---- */

typedef struct segment_writer {
    blob_store *store;
    blob_writer *out; /* from the first block on */
    segment *made;
    index_block block;
} segment_writer;

/* Call segment_end whatever the result. Entries are added in order. */
status segment_begin(segment_writer *self, blob_store *store, uint64_t most_entries);
status segment_add(segment_writer *self, index_entry entry);

/* Gives NULL if there were no entries. */
status segment_end(segment_writer *self, status so_far, segment **written);
