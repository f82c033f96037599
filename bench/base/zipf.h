/* Seeded random numbers, and Zipf's law in constant time and a few hundred KiB. */
#pragma once

#include "kvstore/base/status.h"
#include "kvstore/row/hash.h"

static inline uint64_t draw_bits(uint64_t *state)
{
    return hash_of_id(*state += UINT64_C(0x9e3779b97f4a7c15));
}

/* In [0, 1). */
static inline double fraction_of_bits(uint64_t bits)
{
    return (double)(bits >> 11) * 0x1p-53;
}

/* A band of places that are taken as equally likely, and its entry in Walker's alias table. */
typedef struct zipf_band {
    uint32_t first, width;
    uint32_t keep_below, alias;
} zipf_band;

/* Draws place p of [0, places) in proportion to (p + 1)^-exponent. The band that starts at p is
 * about p / 1024 wide, which bounds the error. An exponent of 0 is uniform. */
typedef struct zipf {
    zipf_band *bands;
    uint32_t band_count;
} zipf;

status zipf_init(zipf *law, uint32_t places, double exponent);
void zipf_free(zipf *law);

static inline uint32_t zipf_draw(const zipf *law, uint64_t *state)
{
    uint64_t bits = draw_bits(state);
    uint32_t band = (uint32_t)(((bits >> 32) * law->band_count) >> 32);
    /* A mask chooses the alias, since a branch here could not be predicted. */
    uint32_t to_alias = -(uint32_t)((uint32_t)bits >= law->bands[band].keep_below);
    band ^= (band ^ law->bands[band].alias) & to_alias;
    return law->bands[band].first +
           (uint32_t)multiply_high(draw_bits(state), law->bands[band].width);
}
