/* Fetching rows before they are needed. A row is usually a miss in both the cache and the TLB, so
 * the kernels' speed is set by how many are on their way at once.
 *
 * A prefetch that misses the TLB holds up all that follows it, so prefetches overlap only if they
 * are issued close together. Each row's first line is therefore fetched in a burst, by a loop that
 * does nothing else. Zen 3 is a sixth faster if the other lines are then spread beside the work,
 * and Zen 4 and 5 a tenth faster if they go out in the burst too. A prefetch_tuner chooses.
 *
 *     ... done ...|<- lead: fetched ->|<- burst: fetched now ->|
 *                 ^ next_burst */
#pragma once

#include "kvstore/base/cache_line.h"
#include "kvstore/base/prefetch_tuner.h"
#include "tbe/kernels/vector.h"

enum { LEAD_LINES = 96 };

INLINE size_t burst_lines(prefetch_scheme scheme)
{
    return scheme & PREFETCH_SPREAD ? 128 : scheme & PREFETCH_TO_L1 ? 576 : 288;
}

/* Until a long list has been timed, AVX-512 stands for the newer cores. */
#define FIRST_SCHEME (LANES == 16 ? 0 : PREFETCH_SPREAD)
static prefetch_tuner reading_tuner = {.best = FIRST_SCHEME}, update_tuner = {.best = FIRST_SCHEME};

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
    /* Rows start at multiples of 4, so one whose last line has only 4 bytes cannot. */
    bool straddles =
        ((uintptr_t)base | stride) & (grain - 1) && bytes % CACHE_LINE != sizeof(float);
    return (row_array){(char *)base, stride, bytes, straddles};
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
INLINE void prefetch_tail(const row_array *array, size_t index, bool to_l1)
{
    const char *row = row_at(array, index);
    for (size_t at = CACHE_LINE; at < array->bytes; at += CACHE_LINE)
        prefetch_line_to(to_l1, row + at);
    if (array->straddles) prefetch_line_to(to_l1, row + array->bytes - 1);
}

INLINE void prefetch_row(const row_array *array, size_t index, bool to_l1)
{
    prefetch_line_to(to_l1, row_at(array, index));
    prefetch_tail(array, index, to_l1);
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
    size_t next_burst;  /* a position */
    size_t due;         /* the first position at which anything may be fetched */
    size_t end;         /* of the prefetches */
    prefetch_scheme scheme;
} row_walk;

/* `item_bytes` is all that is fetched for one position, by this walk and any beside it. */
INLINE row_walk walk_among(row_array array, const uint32_t *indices, size_t begin, size_t end,
                           size_t item_bytes, prefetch_scheme scheme)
{
    size_t lead = items_in(LEAD_LINES, item_bytes);
    size_t burst = items_in(burst_lines(scheme), item_bytes);
    for (size_t i = begin; i < MIN(begin + lead, end); i++)
        prefetch_row(&array, indices[i], scheme & PREFETCH_TO_L1);
    return (row_walk){array, indices, lead, burst, begin, begin, end, scheme};
}

INLINE row_walk walk_of(row_array array, const uint32_t *indices, size_t begin, size_t end,
                        prefetch_scheme scheme)
{
    return walk_among(array, indices, begin, end, array.bytes, scheme);
}

INLINE void prefetch_burst(const row_walk *walk, size_t first, bool to_l1)
{
    size_t end = MIN(first + walk->burst, walk->end);
    if (walk->scheme & PREFETCH_SPREAD)
        for (size_t i = first; i < end; i++)
            prefetch_line_to(to_l1, row_at(&walk->array, walk->indices[i]));
    else
        for (size_t i = first; i < end; i++) prefetch_row(&walk->array, walk->indices[i], to_l1);
}

/* Without PREFETCH_SPREAD, this is all that most positions pay for. */
INLINE bool walk_is_due(const row_walk *walk, size_t position)
{
    return __builtin_expect(position >= walk->due, 0);
}

INLINE void walk_prefetch(row_walk *walk, size_t position)
{
    if (!walk_is_due(walk, position)) return;
    size_t ahead = position + walk->lead;
    bool to_l1 = walk->scheme & PREFETCH_TO_L1;
    if (ahead >= walk->end) {
        walk->due = SIZE_MAX;
        return;
    }
    if (position >= walk->next_burst) {
        walk->next_burst = position + walk->burst;
        if (to_l1)
            prefetch_burst(walk, ahead, true);
        else
            prefetch_burst(walk, ahead, false);
    }
    if (walk->scheme & PREFETCH_SPREAD)
        prefetch_tail(&walk->array, walk->indices[ahead], to_l1);
    else
        walk->due = walk->next_burst;
}

INLINE void *walk_row(const row_walk *walk, size_t position)
{
    return row_at(&walk->array, walk->indices[position]);
}
