/* What the checkpoint and serve modes share: one table, whose ids count from 0. */
#pragma once

#include "bench/base/setup.h"
#include "bench/base/zipf.h"

/* Gives the config of a store at `path` with one table, named `rows`. */
text describe_table(uint32_t dim, const char *path);

/* Overwrites a random share of this rank's rows, and ends a step. */
status overwrite_rows(ebb_store *store, uint64_t rows, uint32_t dim, double share, uint64_t seed);

/* A call with one id in each bag. Zero it to start, and free it even after a failure. */
typedef struct single_ids {
    ebb_input input;
    ebb_output output;
    uint64_t *ids;
    int64_t *offsets;
} single_ids;

status single_ids_init(single_ids *call, size_t count, uint32_t dim);
void single_ids_free(single_ids *call);

/* Draws the call's ids by `law`. The popular ids are spread over the table. */
void single_ids_draw(single_ids *call, const zipf *law, uint64_t *state);
