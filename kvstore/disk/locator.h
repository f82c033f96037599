/* The addresses of the rows that were written since the sorted index last took them in.
 *
 * Each table has a list of leaves, which divide its hashes into ranges. A leaf is a small hash
 * table of 12-byte entries, which grows and splits by itself. So nothing ever rehashes more than a
 * leaf, and the entries can be sorted a leaf at a time. */
#pragma once

#include "kvstore/base/alloc.h"
#include "kvstore/base/sort.h"
#include "kvstore/disk/visitor.h"
#include "kvstore/row/hash.h"

typedef struct locator {
    struct table_leaves *tables;
    uint32_t table_count;
    uint64_t base; /* entries hold 32 bits of an address, relative to this */
    uint64_t count, bytes;
    bool hides_copies; /* its owner's: see state.h */
} locator;

/* It holds addresses within 2^31 of `near`. */
status locator_create(uint32_t table_count, uint64_t near, locator **created);
void locator_free(locator *self);

/* Whether `address` is getting close to those that it cannot hold. */
bool locator_is_aging(const locator *self, uint64_t address);

/* Fills in those of the addresses that are NO_ADDRESS, where it has the hash. */
void locator_find(const locator *self, uint32_t table, const uint64_t *hashes, size_t count,
                  uint64_t *addresses);

/* Brings the places of those hashes into the CPU's cache. */
void locator_prefetch(const locator *self, uint32_t table, const uint64_t *hashes, size_t count);

/* Adds or replaces an entry. */
status locator_put(locator *self, uint32_t table, uint64_t hash, uint64_t address);

/* Removes the entry, if it has that address. */
void locator_remove(locator *self, uint32_t table, uint64_t hash, uint64_t address);

/* Appends the entries from range->first to the end of that hash's leaf, unsorted, as items of hash
 * and address. Sets range->last to that end, and leaves room to sort all the items. */
status locator_scan(const locator *self, uint32_t table, hash_range *range, buffer *items,
                    size_t *count);

/* Visits all entries, by table and then by hash. */
status locator_visit(const locator *self,
                     status (*visit)(void *context, uint32_t table, uint64_t hash,
                                     uint64_t address),
                     void *context);
