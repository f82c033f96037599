/* The hash index: from a row's hash to its slot.
 *
 * A bucket is one cache line with five whole hashes, so a probe costs one miss. Further rows hang
 * in a chain through their metadata:
 *
 *     bucket   | hash x5 | slot x5 | overflow | --> row_meta.next --> row_meta.next --> NO_SLOT
 *
 * It grows and shrinks by linear hashing, one bucket at a time, so it never pauses to rehash and
 * costs a steady 23 bytes a row. Buckets go by the leading bits of a hash's position, so that a
 * scan meets rows in the order of their keys on disk. Bucket 2^L + p holds the upper half of what
 * the L-bit prefix p held before it split:
 *
 *     position   0 ........................................ 2^64
 *     4 buckets  |    0    |    2    |    1    |    3    |
 *     6 buckets  | 0  | 4  | 2  | 5  |    1    |    3    |
 */
#pragma once

#include "kvstore/base/alloc.h"
#include "kvstore/base/slab.h"
#include "kvstore/base/sort.h"
#include "kvstore/row/row.h"

enum { SLOT_BITS = 30, MAX_SLOT = (1 << SLOT_BITS) - 2 };

typedef struct row_meta {
    uint64_t hash;
    row_usage usage;
    float rowwise;
    uint32_t next : SLOT_BITS;
    uint32_t dirty : 1;  /* the disk lacks this version */
    uint32_t pinned : 1; /* set only during a sweep */
} row_meta;

typedef struct row_index {
    slab buckets;
    uint32_t bucket_count;
    uint64_t hash_scale; /* see sweep_range.h */
} row_index;

/* The bytes of `buckets` that this many rows need. */
size_t index_bytes_for(size_t rows);

/* Splits or merges buckets to suit this many rows. The slab must already be large enough. */
void index_expand(row_index *index, row_meta *meta, size_t rows);
void index_contract(row_index *index, row_meta *meta, size_t rows);
size_t index_bytes(const row_index *index);

/* Gives each hash's slot, or NO_SLOT. Returns how many are absent. */
size_t index_find(const row_index *index, const row_meta *meta, const uint64_t *hashes,
                  size_t count, uint32_t *slots);

void index_prefetch(const row_index *index, uint64_t hash);

/* These take the hash from the slot's metadata. */
void index_add(row_index *index, row_meta *meta, uint32_t slot);
void index_remove(row_index *index, row_meta *meta, uint32_t slot);
void index_move(row_index *index, row_meta *meta, uint32_t from, uint32_t to);

/* Lists the rows whose positions lie in [first, last] as sort_items of hash and slot, in no fixed
 * order, with room to sort them. */
status index_scan(const row_index *index, const row_meta *meta, uint64_t first, uint64_t last,
                  buffer *items, size_t *count);

/* Whether slots 1 to `rows`, and no others, are each found exactly where they belong. */
bool index_check_invariants(const row_index *index, const row_meta *meta, size_t rows);
