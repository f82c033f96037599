/* The hash index: from a row's hash to its slot.
 *
 * A bucket is one cache line with seven entries, so a probe costs one miss. Further rows hang in a
 * chain through their metadata:
 *
 *     bucket   | entry x7 | nibbles | overflow | --> row_meta.next --> row_meta.next --> NO_SLOT
 *
 * An entry is exact. The leading bits of a hash's position choose its bucket, so the entry leaves
 * them out, and has the slot in their place. Slots are dense, so only four bits of one do not fit.
 *
 * The index grows and shrinks by linear hashing, one bucket at a time, so it never pauses to rehash
 * and costs a steady 16 bytes a row. Buckets lie in the order of positions, by which sweeps and
 * listings go. Bucket 2^L + p holds the upper half of what the L-bit prefix p held before it split:
 *
 *     position   0 ........................................ 2^64
 *     4 buckets  |    0    |    2    |    1    |    3    |
 *     6 buckets  | 0  | 4  | 2  | 5  |    1    |    3    |
 */
#pragma once

#include "kvstore/base/alloc.h"
#include "kvstore/base/sort.h"
#include "kvstore/memory/bucket.h"
#include "kvstore/row/row.h"

enum { SLOT_BITS = 30, MAX_SLOT = (1 << SLOT_BITS) - 2 };

/* What a reader's cache keeps of a row. It has no use for a score or for optimizer state. */
typedef struct cached_usage {
    uint32_t last_lookup; /* by the cache's clock */
    uint32_t last_second; /* this and the next two are as stored, for expiry rules */
    float count;
    uint32_t last_step;
    uint32_t address_low; /* half of its address on disk */
} cached_usage;

_Static_assert(offsetof(cached_usage, last_lookup) == offsetof(row_usage, last.step),
               "a sweep in LRU order ranks cached rows by their last lookup");

typedef struct row_meta {
    uint64_t hash;
    union {
        struct {
            row_usage usage;
            float rowwise;
        };
        cached_usage cached; /* in a reader */
    };
    uint32_t next : SLOT_BITS;
    uint32_t dirty : 1;  /* the disk lacks this version */
    uint32_t pinned : 1; /* set only during a sweep */
} row_meta;

_Static_assert(sizeof(row_meta) == CACHE_LINE / 2, "no row's metadata straddles two cache lines");

probe_kind index_best_probe(void);

/* An index with no buckets yet. */
row_index index_empty(uint64_t hash_scale);

/* The bytes of `buckets` that this many rows need. */
size_t index_bytes_for(size_t rows);

/* Splits or merges buckets to suit this many rows. The slab must already be large enough. */
void index_expand(row_index *index, row_meta *meta, size_t rows);
void index_contract(row_index *index, row_meta *meta, size_t rows);
size_t index_bytes(const row_index *index);

/* Gives each hash's slot, or NO_SLOT. Returns how many are absent. */
size_t index_find(const row_index *index, const row_meta *meta, const uint64_t *hashes,
                  size_t count, uint32_t *slots);

/* Starts to fetch the hashes' buckets. Many at once cost each far less than one does alone. */
void index_prefetch(const row_index *index, const uint64_t *hashes, size_t count);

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
