#pragma once

#include "kvstore/base/arith.h"

#include <stdbool.h>
#include <stddef.h>

static inline size_t bitmap_words(uint32_t bits)
{
    return divide_up(bits, 64);
}

static inline bool bit_at(const uint64_t *bitmap, uint32_t place)
{
    return bitmap && bitmap[place / 64] >> place % 64 & 1;
}

static inline void bit_flip(uint64_t *bitmap, uint32_t place)
{
    bitmap[place / 64] ^= UINT64_C(1) << place % 64;
}

/* How many of the `length` bits from `first` on are set. The bitmap may be NULL. */
static inline uint32_t bits_between(const uint64_t *bitmap, uint32_t first, uint32_t length)
{
    uint32_t count = 0, end = first + length;
    for (uint32_t place = first; bitmap && place < end; place = place / 64 * 64 + 64) {
        uint64_t word = bitmap[place / 64] >> place % 64;
        if (end - place < 64) word &= (UINT64_C(1) << (end - place)) - 1;
        count += (uint32_t)__builtin_popcountll(word);
    }
    return count;
}
