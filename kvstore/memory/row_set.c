#include "kvstore/memory/row_set.h"

enum { BURST = 64, REMOVED = MAX_SLOT + 1 };

typedef struct slab_sizes {
    size_t meta, weights, state, index;
} slab_sizes;

static slab_sizes sizes_for(const row_set *set, size_t rows)
{
    size_t slots = rows + 1;
    return (slab_sizes){slots * sizeof(row_meta), slots * shape_weight_bytes(&set->shape),
                        slots * shape_state_bytes(&set->shape), index_bytes_for(rows)};
}

status row_set_init(row_set *set, const row_shape *shape, uint32_t ranks)
{
    *set = (row_set){.shape = *shape, .index = index_empty(ranks)};
    return row_set_reserve(set, 0);
}

void row_set_free(row_set *set)
{
    slab_free(&set->meta);
    slab_free(&set->weights);
    slab_free(&set->state);
    slab_free(&set->index.buckets);
}

row_view row_set_view(const row_set *set)
{
    return (row_view){set->shape,
                      set->weights.base,
                      set->state.base,
                      &row_set_meta(set)->rowwise,
                      sizeof(row_meta) / sizeof(float),
                      0};
}

size_t row_set_row_bytes(const row_set *set)
{
    return sizeof(row_meta) + shape_weight_bytes(&set->shape) + shape_state_bytes(&set->shape) +
           index_bytes_for(MIB) / MIB;
}

size_t row_set_bytes(const row_set *set)
{
    return set->meta.committed + set->weights.committed + set->state.committed +
           set->index.buckets.committed;
}

size_t row_set_growth(const row_set *set, size_t extra_rows)
{
    slab_sizes sizes = sizes_for(set, set->count + extra_rows);
    return slab_growth(&set->meta, sizes.meta) + slab_growth(&set->weights, sizes.weights) +
           slab_growth(&set->state, sizes.state) + slab_growth(&set->index.buckets, sizes.index);
}

status row_set_reserve(row_set *set, size_t extra_rows)
{
    size_t rows = set->count + extra_rows;
    if (rows > MAX_SLOT)
        return FAIL(STATUS_NO_MEMORY, "a table can hold at most %d rows in one rank's memory",
                    MAX_SLOT);
    slab_sizes sizes = sizes_for(set, rows);
    TRY(slab_grow(&set->meta, sizes.meta));
    TRY(slab_grow(&set->weights, sizes.weights));
    TRY(slab_grow(&set->state, sizes.state));
    TRY(slab_grow(&set->index.buckets, sizes.index));
    index_expand(&set->index, row_set_meta(set), rows);
    return STATUS_OK;
}

uint32_t row_set_add(row_set *set, uint64_t hash)
{
    uint32_t slot = ++set->count;
    ASSERT(sizes_for(set, slot).meta <= set->meta.committed);
    row_set_meta(set)[slot] = (row_meta){.hash = hash, .dirty = true};
    if (set->shape.dim) {
        /* The padding after an odd number of 16-bit weights goes to disk with them. */
        memset(row_set_weights(set, slot + 1) - sizeof(float), 0, sizeof(float));
    }
    if (set->shape.state_floats)
        memset(row_set_state(set, slot), 0, shape_state_bytes(&set->shape));
    index_add(&set->index, row_set_meta(set), slot);
    return slot;
}

void row_set_replace(row_set *set, uint32_t slot, uint64_t hash)
{
    row_meta *meta = row_set_meta(set);
    index_remove(&set->index, meta, slot);
    meta[slot] = (row_meta){.hash = hash, .dirty = true};
    index_add(&set->index, meta, slot);
}

void row_set_prefetch_weights(const row_set *set, uint32_t slot)
{
    prefetch_bytes(row_set_weights(set, slot), shape_weight_bytes(&set->shape));
}

void row_set_prefetch(const row_set *set, uint32_t slot)
{
    prefetch_line(&row_set_meta(set)[slot]);
    row_set_prefetch_weights(set, slot);
    if (set->shape.state_floats)
        prefetch_bytes(row_set_state(set, slot), shape_state_bytes(&set->shape));
}

static void move_row(row_set *set, uint32_t from, uint32_t to)
{
    index_move(&set->index, row_set_meta(set), from, to);
    if (set->shape.dim)
        memcpy(row_set_weights(set, to), row_set_weights(set, from),
               shape_weight_bytes(&set->shape));
    if (set->shape.state_floats)
        memcpy(row_set_state(set, to), row_set_state(set, from), shape_state_bytes(&set->shape));
}

static void prefetch_buckets_of(const row_set *set, const uint32_t *slots, size_t count)
{
    const row_meta *meta = row_set_meta(set);
    uint64_t hashes[BURST];
    for (size_t i = 0; i < count; i++) prefetch_line(&meta[slots[i]]);
    for (size_t i = 0; i < count; i++) hashes[i] = meta[slots[i]].hash;
    if (count) index_prefetch(&set->index, hashes, count);
}

/* Moves the last rows that are left into those of the slots that are still in range. */
static void fill_holes(row_set *set, const uint32_t *slots, size_t count, uint32_t *last)
{
    const row_meta *meta = row_set_meta(set);
    uint32_t from[BURST], to[BURST];
    size_t holes = 0;
    for (size_t i = 0; i < count; i++) {
        to[holes] = slots[i];
        holes += slots[i] <= set->count;
    }
    for (size_t found = 0; found < holes; --*last) {
        from[found] = *last;
        found += meta[*last].next != REMOVED;
    }
    if (!holes) return;
    prefetch_buckets_of(set, from, holes);
    for (size_t i = 0; i < holes; i++) row_set_prefetch(set, from[i]);
    for (size_t i = 0; i < holes; i++) row_set_prefetch(set, to[i]);
    for (size_t i = 0; i < holes; i++) move_row(set, from[i], to[i]);
}

void row_set_remove(row_set *set, const uint32_t *slots, size_t count)
{
    if (!count) return;
    row_meta *meta = row_set_meta(set);
    for (size_t i = 0; i < count; i++) {
        if (i % BURST == 0) prefetch_buckets_of(set, slots + i, MIN(count - i, BURST));
        index_remove(&set->index, meta, slots[i]);
        meta[slots[i]].next = REMOVED;
    }
    uint32_t last = set->count;
    set->count -= (uint32_t)count;
    for (size_t first = 0; first < count; first += BURST)
        fill_holes(set, slots + first, MIN(count - first, BURST), &last);
    set->moves++;
}

void row_set_trim_rows(row_set *set, bool exactly)
{
    slab_sizes sizes = sizes_for(set, set->count);
    slab_trim(&set->meta, sizes.meta, exactly);
    slab_trim(&set->weights, sizes.weights, exactly);
    slab_trim(&set->state, sizes.state, exactly);
}

void row_set_trim(row_set *set, bool exactly)
{
    row_set_trim_rows(set, exactly);
    /* With some slack, so that a table that grows during a round does not merge and split. It is
     * bounded, since the round's last step takes it all back. */
    size_t slack = exactly ? 0 : MIN(set->count / 16, 4096);
    index_contract(&set->index, row_set_meta(set), set->count + slack);
    slab_trim(&set->index.buckets, index_bytes(&set->index), exactly);
}

void row_set_clear(row_set *set)
{
    set->count = 0;
    set->moves++;
    set->index.bucket_count = 1;
    row_set_trim(set, true);
    memset(set->index.buckets.base, 0, set->index.buckets.committed);
}

void row_set_save(const row_set *set, uint32_t slot, row_record *record)
{
    const row_meta *meta = &row_set_meta(set)[slot];
    *record = (row_record){0, meta->usage, meta->rowwise};
    if (!set->shape.dim) return;
    record->flags |= RECORD_HAS_VECTOR;
    size_t weight_bytes = shape_weight_bytes(&set->shape);
    memcpy(record + 1, row_set_weights(set, slot), weight_bytes);
    if (set->shape.state_floats)
        memcpy((char *)(record + 1) + weight_bytes, row_set_state(set, slot),
               shape_state_bytes(&set->shape));
}

void row_set_load(row_set *set, uint32_t slot, const row_record *record)
{
    row_meta *meta = &row_set_meta(set)[slot];
    meta->usage = record->usage;
    meta->rowwise = record->rowwise;
    if (!set->shape.dim) return;
    size_t weight_bytes = shape_weight_bytes(&set->shape);
    memcpy(row_set_weights(set, slot), record + 1, weight_bytes);
    if (set->shape.state_floats)
        memcpy(row_set_state(set, slot), (const char *)(record + 1) + weight_bytes,
               shape_state_bytes(&set->shape));
}
