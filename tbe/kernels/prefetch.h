/* Fetching rows before they are needed. A row is usually a miss in both the cache and the TLB, so
 * the kernels' speed is set by how many are on their way at once.
 *
 * Prefetches go out in bursts, from loops that do nothing else. On Zen 4 and 5 that made pooling
 * and updates a tenth to a fifth faster than one prefetch beside each row's work, at any distance.
 *
 *     ... done ...|<- lead: fetched ->|<- burst: fetched now ->|
 *                 ^ due                                         */
#pragma once

#include "kvstore/base/cache_line.h"
#include "tbe/kernels/vector.h"

enum { LEAD_LINES = 96, BURST_LINES = 288 };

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

INLINE void prefetch_row(const row_array *array, size_t index, bool straddles)
{
    const char *row = row_at(array, index);
    for (size_t at = 0; at < array->bytes; at += CACHE_LINE) prefetch_line(row + at);
    if (straddles) prefetch_line(row + array->bytes - 1);
}

/* How far the prefetches for a list have got. */
typedef struct pace {
    size_t fetched, end; /* positions in the list */
    size_t due;          /* where the next burst starts */
    size_t lead, burst;  /* in items */
} pace;

typedef struct span {
    size_t begin, end;
} span;

INLINE size_t items_in(size_t lines, size_t item_bytes)
{
    return divide_up(lines, divide_up(item_bytes, CACHE_LINE));
}

INLINE pace pace_of(size_t begin, size_t end, size_t item_bytes)
{
    return (pace){begin, end, begin, items_in(LEAD_LINES, item_bytes),
                  items_in(BURST_LINES, item_bytes)};
}

INLINE bool burst_is_due(const pace *list, size_t position)
{
    return position >= list->due;
}

INLINE span next_burst(pace *list, size_t position)
{
    list->due = position + list->burst;
    span burst = {MAX(list->fetched, position), MIN(list->due + list->lead, list->end)};
    list->fetched = burst.end;
    return burst;
}

INLINE void prefetch_rows(const row_array *array, const uint32_t *indices, span burst)
{
    if (array->bytes <= CACHE_LINE && !array->straddles)
        for (size_t i = burst.begin; i < burst.end; i++) prefetch_line(row_at(array, indices[i]));
    else if (array->straddles)
        for (size_t i = burst.begin; i < burst.end; i++) prefetch_row(array, indices[i], true);
    else
        for (size_t i = burst.begin; i < burst.end; i++) prefetch_row(array, indices[i], false);
}

/* Rows that are visited in the order of `indices`. */
typedef struct row_walk {
    row_array array;
    const uint32_t *indices;
    pace progress;
} row_walk;

INLINE row_walk walk_of(row_array array, const uint32_t *indices, size_t begin, size_t end)
{
    return (row_walk){array, indices, pace_of(begin, end, array.bytes)};
}

INLINE void walk_prefetch(row_walk *walk, size_t position)
{
    if (burst_is_due(&walk->progress, position))
        prefetch_rows(&walk->array, walk->indices, next_burst(&walk->progress, position));
}

INLINE void *walk_row(const row_walk *walk, size_t position)
{
    return row_at(&walk->array, walk->indices[position]);
}
