/* Fetching rows before they are needed. A row is usually a miss in both the cache and the TLB, so
 * the kernels' speed is set by how many are on their way at once.
 *
 * A prefetch that misses the TLB holds up all that follows it, so prefetches overlap only if they
 * are issued close together. Each row's first line is therefore fetched in a burst, by a loop that
 * does nothing else. Zen 3 is a sixth faster if the other lines then go out one row at a time,
 * beside the work. Zen 4 and 5 are a tenth faster if they go out in the burst too.
 *
 *     ... done ...|<- lead: fetched ->|<- burst: fetched now ->|
 *                 ^ due                                         */
#pragma once

#include "kvstore/base/cache_line.h"
#include "tbe/kernels/vector.h"

enum {
    BURSTS_FETCH_WHOLE_ROWS = LANES == 16, /* AVX-512 stands for the newer cores */
    LEAD_LINES = 96,
    BURST_LINES = BURSTS_FETCH_WHOLE_ROWS ? 288 : 128
};

/* Rows of `bytes` each, `stride` bytes apart. */
typedef struct row_array {
    char *base;
    size_t stride;
    size_t bytes;
    bool straddles; /* a row may reach into one more cache line than its size needs */
} row_array;

INLINE row_array row_array_of(const void *base, size_t stride, size_t bytes)
{
    size_t grain = bytes <= CACHE_LINE / 2 && !(bytes & (bytes - 1)) ? bytes : CACHE_LINE;
    return (row_array){(char *)base, stride, bytes, ((uintptr_t)base | stride) & (grain - 1)};
}

INLINE row_array float_rows(const float *base, size_t stride, size_t floats_in_row)
{
    return row_array_of(base, stride * sizeof *base, floats_in_row * sizeof *base);
}

INLINE row_array weight_rows(const row_view *rows, dtype type, uint32_t dim)
{
    size_t bytes = shape_weight_bytes(&(row_shape){.dim = dim, .type = type});
    return row_array_of(rows->weights, rows->grain ? rows->grain * sizeof(float) : bytes, bytes);
}

INLINE void *row_at(const row_array *array, size_t index)
{
    return array->base + index * array->stride;
}

/* All of a row but its first cache line. */
INLINE void prefetch_tail(const row_array *array, size_t index)
{
    const char *row = row_at(array, index);
    for (size_t at = CACHE_LINE; at < array->bytes; at += CACHE_LINE) prefetch_line(row + at);
    if (array->straddles) prefetch_line(row + array->bytes - 1);
}

INLINE void prefetch_row(const row_array *array, size_t index)
{
    prefetch_line(row_at(array, index));
    prefetch_tail(array, index);
}

INLINE size_t items_in(size_t lines, size_t item_bytes)
{
    return divide_up(lines, divide_up(item_bytes, CACHE_LINE));
}

/* Rows that are visited in the order of `indices`. */
typedef struct row_walk {
    row_array array;
    const uint32_t *indices;
    size_t lead, burst; /* in rows */
    size_t due;         /* the position at which the next burst goes out */
    size_t end;         /* of the prefetches */
} row_walk;

/* `item_bytes` is all that is fetched for one position, by this walk and any beside it. */
INLINE row_walk walk_among(row_array array, const uint32_t *indices, size_t begin, size_t end,
                           size_t item_bytes)
{
    size_t lead = items_in(LEAD_LINES, item_bytes);
    for (size_t i = begin; i < MIN(begin + lead, end); i++) prefetch_row(&array, indices[i]);
    return (row_walk){array, indices, lead, items_in(BURST_LINES, item_bytes), begin, end};
}

INLINE row_walk walk_of(row_array array, const uint32_t *indices, size_t begin, size_t end)
{
    return walk_among(array, indices, begin, end, array.bytes);
}

INLINE void walk_prefetch(row_walk *walk, size_t position)
{
    size_t ahead = position + walk->lead;
    if (ahead >= walk->end) return;
    if (position >= walk->due) {
        walk->due = position + walk->burst;
        for (size_t i = ahead, end = MIN(ahead + walk->burst, walk->end); i < end; i++) {
            prefetch_line(row_at(&walk->array, walk->indices[i]));
            if (BURSTS_FETCH_WHOLE_ROWS) prefetch_tail(&walk->array, walk->indices[i]);
        }
    }
    if (!BURSTS_FETCH_WHOLE_ROWS) prefetch_tail(&walk->array, walk->indices[ahead]);
}

INLINE void *walk_row(const row_walk *walk, size_t position)
{
    return row_at(&walk->array, walk->indices[position]);
}
