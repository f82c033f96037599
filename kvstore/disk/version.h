/* A version: the files and the rules of one shard at one time. It never changes, and is counted, so
 * whoever has retained one reads it with no lock, and its files stay.
 *
 *     key --> index files --> address --> row file --> one read
 *             newest first, each behind its filter
 *
 * The index may lead to a row that has died since. A snapshot knows which rows are live. */
#pragma once

#include "kvstore/disk/expiry.h"
#include "kvstore/disk/index_file.h"
#include "kvstore/disk/row_file.h"

typedef struct listed_file {
    uint64_t first_address;
    row_file *file;
} listed_file;

typedef struct version {
    atomic_uint references;
    file_store *store;
    const disk_tables *tables;
    uint32_t file_count, index_count;
    listed_file *files; /* by address */
    index_file **index; /* oldest first */
    rule_set *rules;

    uint64_t file_bytes; /* of all its table files */
    uint64_t index_entries, index_memory_bytes;
} version;

/* Makes one with room for that many files. Add them in order, and then share it. */
status version_create(file_store *store, const disk_tables *tables, rule_set *rules,
                      size_t most_files, size_t most_index_files, version **created);
void version_add_file(version *self, row_file *file);
void version_add_index(version *self, index_file *file);

version *version_retain(version *self);
void version_release(version *self);

/* Whether any of its files is known to be damaged. */
bool version_has_damage(const version *self);

enum { NO_FILE = -1 };

/* The place in `files` of the one that has that address, or NO_FILE. */
static inline ptrdiff_t version_locate(const version *self, uint64_t address)
{
    if (!self->file_count) return NO_FILE;
    const listed_file *found = self->files;
    for (size_t left = self->file_count; left > 1; left -= left / 2)
        found += found[left / 2].first_address <= address ? left / 2 : 0;
    return address - found->first_address < found->file->rows ? found - self->files : NO_FILE;
}

/* A bit for each hash of a piece that the index may have. It reads no file. */
uint64_t version_select(const version *self, uint32_t table, const uint64_t *hashes, size_t count);

/* Fills in those of the addresses that are NO_ADDRESS with the index's newest entry, if any. */
status version_find(const version *self, uint32_t table, const uint64_t *hashes, size_t count,
                    uint64_t *addresses);

/* Reads the row at each address but NO_ADDRESS into its place in `rows`. Places are as large as a
 * row with a vector. `ring` may be NULL. */
status version_read(const version *self, uint32_t table, const uint64_t *hashes, size_t count,
                    const uint64_t *addresses, char *rows, read_ring *ring);

/* Appends, as the keys of sort_items, the index's hashes in the range, some more than once. Lowers
 * range->last if there are more than about `limit`. */
status version_list(const version *self, uint32_t table, hash_range *range, size_t limit,
                    buffer *items, size_t *count);
status list_hash(buffer *items, size_t *count, uint64_t hash);
