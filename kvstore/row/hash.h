/* The fixed, bijective hash of an id. Below the API, rows are known only by it. Stored keys and
 * rank ownership depend on it, so it can never change. */
#pragma once

#include "kvstore/base/arith.h"

/* Stafford's 13th mixer. */
SHARED_INLINE uint64_t hash_of_id(uint64_t id)
{
    id = (id ^ (id >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    id = (id ^ (id >> 27)) * UINT64_C(0x94d049bb133111eb);
    return id ^ (id >> 31);
}

SHARED_INLINE uint64_t id_of_hash(uint64_t hash)
{
    hash = (hash ^ (hash >> 31) ^ (hash >> 62)) * UINT64_C(0x319642b2d24d8ec3);
    hash = (hash ^ (hash >> 27) ^ (hash >> 54)) * UINT64_C(0x96de1b173f119089);
    return hash ^ (hash >> 30) ^ (hash >> 60);
}

/* Folds `value` into a running hash. */
SHARED_INLINE uint64_t hash_combine(uint64_t hash, uint64_t value)
{
    return hash_of_id(hash_of_id(hash + UINT64_C(0x9e3779b97f4a7c15)) ^ value);
}

static inline uint64_t hash_of_string(uint64_t seed, const char *string)
{
    for (; *string; string++) seed = hash_combine(seed, (unsigned char)*string);
    return hash_combine(seed, 0);
}

/* Ranks own equal ranges of hashes. */
SHARED_INLINE uint32_t hash_owner(uint64_t hash, uint32_t ranks)
{
    return (uint32_t)multiply_high(hash, ranks);
}

typedef struct hash_range {
    uint64_t first, last;
} hash_range;

#define ALL_HASHES ((hash_range){0, UINT64_MAX})

static inline hash_range owner_range(uint32_t rank, uint32_t ranks)
{
    hash_range range;
    range.first = (uint64_t)((((__uint128_t)rank << 64) + ranks - 1) / ranks);
    range.last = (uint64_t)((((__uint128_t)(rank + 1) << 64) - 1) / ranks);
    return range;
}
