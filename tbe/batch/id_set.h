/* The distinct hashes among a list of ids, in order of first appearance. Made once for each table
 * of a batch, and used by both its forward and its backward pass. */
#pragma once

#include "kvstore/base/alloc.h"

#include <stdbool.h>
#include <stdint.h>

/* Zero it to start. It keeps its memory from one use to the next. */
typedef struct id_set {
    size_t count;     /* distinct */
    size_t total;     /* occurrences */
    uint64_t *hashes; /* by distinct hash */
    uint32_t *counts;
    uint32_t *places; /* by occurrence: which distinct hash it is */

    buffer memory;
    uint32_t *cells;
    size_t cell_mask;
} id_set;

/* The memory that id_set_begin takes from `cells`. */
size_t id_set_cell_bytes(size_t total);
status id_set_reserve(id_set *set, size_t total);

/* Empties the set, for up to `total` occurrences. `cells` is scratch until the last is added. */
status id_set_begin(id_set *set, size_t total, buffer *cells);

void id_set_add_ids(id_set *set, const uint64_t *ids, size_t count);
void id_set_add_hashes(id_set *set, const uint64_t *hashes, size_t count);

/* Whether the occurrences from `first` on are exactly these ids. */
bool id_set_has_ids(const id_set *set, size_t first, const uint64_t *ids, size_t count);

/* Both at once, with scratch of its own. */
status id_set_of_ids(id_set *set, const uint64_t *ids, size_t count);

void id_set_free(id_set *set);

void hash_ids(const uint64_t *ids, size_t count, uint64_t *hashes);
