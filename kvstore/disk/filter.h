/* A Bloom filter of keys. All of a key's bits lie in one cache line. */
#pragma once

#include "kvstore/base/cache_line.h"
#include "kvstore/base/slab.h"
#include "kvstore/row/hash.h"

enum {
    FILTER_LINE_WORDS = 8,
    FILTER_LINE_BYTES = 64,
    MOST_BITS_PER_KEY = 12,
    LEAST_BITS_PER_KEY = 2
};

/* All zeros is a filter that may hold every key. */
typedef struct key_filter {
    slab memory;
    uint64_t lines;
    uint32_t probes;
} key_filter;

static inline status filter_init(key_filter *filter, uint64_t keys, double bits_per_key)
{
    uint64_t lines = (uint64_t)((double)keys * bits_per_key / (8 * FILTER_LINE_BYTES)) + 1;
    *filter = (key_filter){.lines = lines, .probes = (uint32_t)CLAMP(bits_per_key * 0.65, 1, 7)};
    return slab_grow(&filter->memory, lines * FILTER_LINE_BYTES);
}

/* 0 if a filter within that many bytes would be of no use. */
static inline double filter_bits_per_key(uint64_t keys, size_t bytes)
{
    double bits = MIN(8 * (double)bytes / ((double)keys + 1), MOST_BITS_PER_KEY);
    return bits < LEAST_BITS_PER_KEY ? 0 : bits;
}

/* Whether the filter has at most a fifth more than that many bits for each key. */
static inline bool filter_fits(const key_filter *filter, uint64_t keys, double bits_per_key)
{
    return (double)(filter->lines - !!filter->lines) * 8 * FILTER_LINE_BYTES <=
           1.2 * bits_per_key * (double)keys;
}

static inline void filter_free(key_filter *filter)
{
    slab_free(&filter->memory);
    *filter = (key_filter){0};
}

/* Adds the keys of `from` to a filter of the same size, or makes one of all zeros a copy of it. */
static inline status filter_merge(key_filter *into, const key_filter *from)
{
    if (!from->lines) return STATUS_OK;
    TRY(slab_grow(&into->memory, from->lines * FILTER_LINE_BYTES));
    *into = (key_filter){into->memory, from->lines, from->probes};
    for (size_t i = 0; i < from->lines * FILTER_LINE_WORDS; i++)
        ((uint64_t *)into->memory.base)[i] |= ((const uint64_t *)from->memory.base)[i];
    return STATUS_OK;
}

static inline uint64_t filter_key(uint32_t table, uint64_t hash)
{
    return hash_of_id(hash + table * UINT64_C(0x9e3779b97f4a7c15));
}

static inline uint64_t *filter_line(const key_filter *filter, uint64_t key)
{
    return (uint64_t *)filter->memory.base + multiply_high(key, filter->lines) * FILTER_LINE_WORDS;
}

/* Each probe takes the next 9 bits from the top. */
static inline uint64_t filter_pattern(uint64_t key)
{
    return key * UINT64_C(0xd6e8feb86659fd93);
}

static inline void filter_add(key_filter *filter, uint64_t key)
{
    uint64_t *line = filter_line(filter, key), pattern = filter_pattern(key);
    for (uint32_t i = 0; i < filter->probes; i++, pattern <<= 9)
        line[pattern >> 61] |= UINT64_C(1) << (pattern >> 55 & 63);
}

static inline bool filter_may_hold(const key_filter *filter, uint64_t key)
{
    if (!filter->lines) return true;
    const uint64_t *line = filter_line(filter, key);
    uint64_t all = 1, pattern = filter_pattern(key);
    for (uint32_t i = 0; i < filter->probes; i++, pattern <<= 9)
        all &= line[pattern >> 61] >> (pattern >> 55 & 63);
    return all;
}

static inline void filter_prefetch(const key_filter *filter, uint64_t key)
{
    if (filter->lines) prefetch_line(filter_line(filter, key));
}
