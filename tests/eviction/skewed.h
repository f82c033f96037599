/* A table of which a seventh fits in memory, and ids for it whose popularity lasts. */
#pragma once

#include "tests/support/stores.h"

#include <math.h>

enum { IDS = 28000, BATCH = 600 };

#define TABLES "threads: 1, tables: [{name: t, dim: 32}]"
#define SEVENTH "ID_COUNT: {above: 4000, target: 3600}"

/* Zipf's law with an exponent of 1.05, by inverting its integral. */
static inline uint64_t popular_id(uint64_t *seed)
{
    double share = (double)(random_next(seed) >> 11) * 0x1p-53;
    return (uint64_t)pow(1 - share * (1 - pow(IDS, -0.05)), -20) - 1;
}

static inline void fill(ebb_store *store)
{
    for (uint64_t first = 0; first < IDS; first += 1000) {
        train_range(store, "t", first, 1000);
        step_at(store, 0);
    }
}
