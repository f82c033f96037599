/* Rows in memory, in three parallel slabs, with their index.
 *
 *     slot      0      1     2    ...  count
 *     meta    | zeros |     |     |   |     |   32 bytes each
 *     weights | zeros |     |     |   |     |   apart, so that a lookup reads nothing else
 *     state   | zeros |     |     |   |     |   element-wise optimizer state, if any
 *
 * Slots stay dense: the last rows move into the holes that removed ones leave. So whatever is
 * freed lies at the slabs' ends, where it can be given back. */
#pragma once

#include "kvstore/memory/index.h"
#include "kvstore/row/record.h"

typedef struct row_set {
    row_shape shape; /* a dim of 0 for rows without vectors */
    uint32_t count;
    row_index index;
    slab meta, weights, state;
    uint64_t moves; /* changes whenever slots may have */
} row_set;

/* After a failure it can still be freed. */
status row_set_init(row_set *set, const row_shape *shape, uint32_t ranks);
void row_set_free(row_set *set);

static inline row_meta *row_set_meta(const row_set *set)
{
    return set->meta.base;
}

static inline char *row_set_weights(const row_set *set, uint32_t slot)
{
    return set->shape.dim ? (char *)set->weights.base + slot * shape_weight_bytes(&set->shape)
                          : NULL;
}

static inline float *row_set_state(const row_set *set, uint32_t slot)
{
    size_t floats = set->shape.state_floats;
    return floats ? (float *)set->state.base + slot * floats : NULL;
}

/* Returns how many of the hashes are absent. */
static inline size_t row_set_find(const row_set *set, const uint64_t *hashes, size_t count,
                                  uint32_t *slots)
{
    return index_find(&set->index, row_set_meta(set), hashes, count, slots);
}

/* Valid until the next row_set_reserve. */
row_view row_set_view(const row_set *set);

/* What one row costs, with its share of the index; and what the slabs hold in all. */
size_t row_set_row_bytes(const row_set *set);
size_t row_set_bytes(const row_set *set);

/* The memory that row_set_reserve would take. */
size_t row_set_growth(const row_set *set, size_t extra_rows);

/* Makes room for more rows, so that adding them cannot fail. */
status row_set_reserve(row_set *set, size_t extra_rows);

/* Adds an absent row with zeroed usage and state. Its weights are the caller's to write. */
uint32_t row_set_add(row_set *set, uint64_t hash);

/* Gives the slot of one row to an absent one, which the caller must then load. No row moves. */
void row_set_replace(row_set *set, uint32_t slot, uint64_t hash);

/* `slots` are distinct. */
void row_set_remove(row_set *set, const uint32_t *slots, size_t count);

/* Give unused memory back to the OS: that of the rows alone, or of the index too. See slab_trim. */
void row_set_trim_rows(row_set *set, bool exactly);
void row_set_trim(row_set *set, bool exactly);

void row_set_clear(row_set *set);

/* Copy a row to a record, and from one of the same kind. */
void row_set_save(const row_set *set, uint32_t slot, row_record *record);
void row_set_load(row_set *set, uint32_t slot, const row_record *record);

void row_set_prefetch(const row_set *set, uint32_t slot);
void row_set_prefetch_weights(const row_set *set, uint32_t slot);
