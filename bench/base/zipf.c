#include "bench/base/zipf.h"

#include "kvstore/base/alloc.h"

#include <math.h>
#include <stdlib.h>

static uint32_t band_width(uint32_t first, uint32_t places)
{
    return CLAMP(first / 1024, 1, places - first);
}

/* Builds the alias table. `shares` average 1, and each band with less than 1 is topped up from a
 * band with more. */
static void pair_bands(zipf *law, double *shares)
{
    uint32_t count = law->band_count, giver = 0;
    for (uint32_t next = 0; next < count; next++) {
        for (uint32_t taker = next; shares[taker] < 1; taker = giver) {
            while (giver < count && shares[giver] < 1) giver++;
            if (giver == count) return;
            law->bands[taker].keep_below = (uint32_t)(fmax(shares[taker], 0) * 0x1p32);
            law->bands[taker].alias = giver;
            shares[giver] -= 1 - shares[taker];
            if (giver > next) break; /* the outer loop has yet to reach `giver` */
        }
    }
}

status zipf_init(zipf *law, uint32_t places, double exponent)
{
    uint32_t count = 0;
    for (uint32_t first = 0; first < places; first += band_width(first, places)) count++;
    law->band_count = count;
    TRY(ALLOC(law->bands, count));
    double *shares, total = 0;
    TRY(ALLOC(shares, count));
    for (uint32_t band = 0, first = 0; band < count; band++) {
        uint32_t width = band_width(first, places);
        law->bands[band] = (zipf_band){.first = first, .width = width, .alias = band};
        total += shares[band] = width * pow(first + (width + 1) / 2.0, -exponent);
        first += width;
    }
    for (uint32_t band = 0; band < count; band++) shares[band] *= count / total;
    pair_bands(law, shares);
    free(shares);
    return STATUS_OK;
}

void zipf_free(zipf *law)
{
    free(law->bands);
    law->bands = NULL;
}
