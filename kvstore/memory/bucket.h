/* One bucket of the index, and the arithmetic that says where a hash belongs. index.h has the
 * picture. */
#pragma once

#include "kvstore/base/cache_line.h"
#include "kvstore/base/slab.h"

#include <stdint.h>

enum { BUCKET_WAYS = 7, NIBBLE = 4, USED_SHIFT = NIBBLE * BUCKET_WAYS };

/* An entry is a tag plus its slot without the lowest nibble. Free ways come last, and are zeros.
 * Only a full bucket has a chain. */
typedef struct bucket {
    uint64_t entries[BUCKET_WAYS];
    uint32_t nibbles; /* each way's slot's lowest, and then the number of ways in use */
    uint32_t overflow;
} bucket;

_Static_assert(sizeof(bucket) == CACHE_LINE, "a probe reads one cache line");

/* The instructions that compare a bucket's entries. All give the same result. */
typedef enum probe_kind { PROBE_PORTABLE, PROBE_AVX2, PROBE_AVX512 } probe_kind;

typedef struct row_index {
    slab buckets;
    uint32_t bucket_count;
    probe_kind probe;
    uint64_t hash_scale;   /* see sweep_range.h. It is odd * 2^twos */
    uint64_t odd, inverse; /* their product is 1 */
    unsigned twos;
} row_index;

/* A bucket stands for a prefix of `level` bits or, once it has split, of one more. */
static inline int index_level(const row_index *index)
{
    return 31 - __builtin_clz(index->bucket_count);
}

/* The bits of an entry that belong to its slot. */
static inline uint64_t index_slot_mask(const row_index *index)
{
    return (UINT64_C(1) << index_level(index)) - 1;
}

static inline bucket *bucket_at(const row_index *index, size_t number)
{
    return (bucket *)index->buckets.base + number;
}

/* A key is a position, with the bits that the hash scale pushed out of it in its low zeros. */
static inline uint64_t key_of_hash(const row_index *index, uint64_t hash)
{
    hash *= index->odd;
    return hash << index->twos | hash >> (-index->twos & 63);
}

static inline uint64_t hash_of_key(const row_index *index, uint64_t key)
{
    return (key >> index->twos | key << (-index->twos & 63)) * index->inverse;
}

/* A cell is a leading 1 followed by the first level + 1 bits of a key. */
static inline uint32_t cell_of(uint64_t key, int level)
{
    return (uint32_t)(key >> 32) >> (31 - level) | 2U << level;
}

/* 1 if the cell shares its bucket with its neighbour, and else 0. */
static inline uint32_t cell_is_unsplit(uint32_t cell, uint32_t bucket_count)
{
    return cell >> 1 >= bucket_count;
}

static inline uint32_t bucket_of_cell(uint32_t cell, uint32_t bucket_count)
{
    cell &= ~cell_is_unsplit(cell, bucket_count);
    return cell >> 1 >> __builtin_ctz(cell);
}

typedef struct index_place {
    bucket *home;
    uint64_t tag; /* the key, without the prefix that the bucket stands for */
} index_place;

static inline index_place place_of_hash(const row_index *index, uint64_t hash)
{
    int level = index_level(index);
    uint64_t key = key_of_hash(index, hash);
    uint32_t cell = cell_of(key, level);
    return (index_place){bucket_at(index, bucket_of_cell(cell, index->bucket_count)),
                         key << (level + 1 - cell_is_unsplit(cell, index->bucket_count))};
}

static inline unsigned bucket_used(const bucket *home)
{
    return home->nibbles >> USED_SHIFT;
}

static inline uint32_t bucket_nibble(const bucket *home, unsigned way)
{
    return home->nibbles >> NIBBLE * way & 15;
}

static inline uint32_t bucket_slot(const bucket *home, unsigned way, uint64_t slot_mask)
{
    return (uint32_t)(home->entries[way] & slot_mask) << NIBBLE | bucket_nibble(home, way);
}

/* A bit for each way whose entry has the tag. A free way has tag 0, and NO_SLOT. */
static inline unsigned bucket_matches(const bucket *home, uint64_t tag, uint64_t slot_mask)
{
    unsigned matches = 0;
    for (int way = BUCKET_WAYS - 1; way >= 0; way--)
        matches = 2 * matches + ((home->entries[way] ^ tag) <= slot_mask);
    return matches;
}
