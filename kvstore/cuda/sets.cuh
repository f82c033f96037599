/* The cache as kernels see it. Tables whose records have the same size share a pool of sets, and a
 * row can lie in any of the 32 slots of one set. Each slot has, in four arrays:
 *
 *     tag          1 byte of the hash, or 0 if vacant. A set's tags are one 32-byte read
 *     dirty_flags  1 byte: what the host's copy lacks
 *     stamp        8 bytes: the cache's clock when a call last wanted the slot, or 0
 *     record       see device_record.h */
#pragma once

#include "kvstore/cuda/launch.cuh"
#include "kvstore/row/hash.h"

enum { SET_WAYS = 32 };
enum { DIRTY_USAGE = 1, DIRTY_VALUES = 2 };
static constexpr uint32_t NOT_CACHED = UINT32_MAX;

struct cached_table {
    row_shape shape;
    decay_rule decay;
    uint32_t sampled_below; /* see sampled_hits */
    uint32_t record_size;
    uint32_t pool;
    uint32_t first_slot, sets; /* of its pool */
    char *records;

    __device__ record_header *record(uint32_t slot) const
    {
        return reinterpret_cast<record_header *>(records +
                                                 (uint64_t)(slot - first_slot) * record_size);
    }
};

/* Other kernels know a row by the address of its weights. */
static inline __device__ char *row_of(record_header *header)
{
    return reinterpret_cast<char *>(header + 1);
}

static inline __device__ record_header *header_of(char *row)
{
    return reinterpret_cast<record_header *>(row) - 1;
}

struct set_address {
    uint32_t first_slot;
    uint8_t tag;
};

/* Kernels keep these up to date. */
struct pool_counts {
    uint32_t rows;
    uint32_t displaced; /* rows that lost their slot, or got none. It wraps around */
};

struct cache_view {
    const cached_table *tables;
    const uint32_t *pools; /* the first table of each pool, in the order of their slots */
    uint32_t pool_count;
    uint8_t *tags, *dirty_flags;
    counter *stamps;
    pool_counts *counts; /* by pool */

    __device__ record_header *record_at(uint32_t slot) const
    {
        auto starts_before = [&](uint32_t pool) { return tables[pools[pool]].first_slot <= slot; };
        return tables[pools[count_while(pool_count, starts_before) - 1]].record(slot);
    }

    /* Mixed again, because a rank owns one narrow range of hashes. */
    __device__ set_address set_of(uint32_t table, uint64_t hash) const
    {
        uint64_t mixed = hash_combine(table, hash);
        uint32_t set = (uint32_t)multiply_high(mixed, tables[table].sets);
        return {tables[table].first_slot + set * SET_WAYS, (uint8_t)(1 + (uint32_t)mixed % 255)};
    }

    __device__ uint32_t find(uint32_t table, uint64_t hash) const
    {
        if (tables[table].sets == 0) return NOT_CACHED;
        set_address set = set_of(table, hash);
        const uint4 *halves = reinterpret_cast<const uint4 *>(tags + set.first_slot);
        uint4 low = halves[0], high = halves[1];
        uint32_t four_tags[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        uint32_t matches = 0;
#pragma unroll
        for (int way = 0; way < SET_WAYS; way++)
            matches |= (uint32_t)((uint8_t)(four_tags[way / 4] >> way % 4 * 8) == set.tag) << way;
        for (; matches; matches &= matches - 1) {
            uint32_t slot = set.first_slot + __ffs((int)matches) - 1;
            const record_header *header = tables[table].record(slot);
            if (header->hash == hash && header->table == table) return slot;
        }
        return NOT_CACHED;
    }
};
