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

/* Writes only if the bit changes. The bitmap may be NULL. */
static inline void bit_put(uint64_t *bitmap, uint32_t place, bool value)
{
    if (bitmap && bit_at(bitmap, place) != value) bit_flip(bitmap, place);
}
