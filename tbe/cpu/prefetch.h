/* Fetching rows before they are needed. A row is usually a miss to DRAM, so the kernels' speed is
 * set by how many cache lines are on their way at once. */
#ifndef TBE_CPU_PREFETCH_H
#define TBE_CPU_PREFETCH_H

#include "tbe/cpu/vector.h"

enum { CACHE_LINE = 64, LINES_AHEAD = 128 };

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
    return row_array_of(rows->weights, bytes, bytes);
}

INLINE void *row_at(const row_array *array, size_t index)
{
    return array->base + index * array->stride;
}

INLINE void prefetch_row(const row_array *array, size_t index)
{
    const char *row = row_at(array, index);
    for (size_t at = 0; at < array->bytes; at += CACHE_LINE) __builtin_prefetch(row + at);
    if (array->straddles) __builtin_prefetch(row + array->bytes - 1);
}

/* How many items ahead to fetch, when each takes `bytes`. */
INLINE size_t items_ahead(size_t bytes)
{
    return divide_up(LINES_AHEAD, divide_up(bytes, CACHE_LINE));
}

/* Rows that are visited in the order of `indices`, up to position `end`. */
typedef struct row_walk {
    row_array array;
    const uint32_t *indices;
    size_t end;
    size_t ahead;
} row_walk;

/* Starts to fetch the first rows. */
INLINE row_walk walk_start(row_array array, const uint32_t *indices, size_t begin, size_t end)
{
    row_walk walk = {array, indices, end, items_ahead(array.bytes)};
    for (size_t i = begin; i < MIN(begin + walk.ahead, end); i++) prefetch_row(&array, indices[i]);
    return walk;
}

INLINE void walk_prefetch(const row_walk *walk, size_t position)
{
    size_t later = position + walk->ahead;
    if (__builtin_expect(later < walk->end, 1)) prefetch_row(&walk->array, walk->indices[later]);
}

INLINE void *walk_row(const row_walk *walk, size_t position)
{
    return row_at(&walk->array, walk->indices[position]);
}

#endif
