/* The weighted sum of some rows, in order: a bag's pooling, or a row's gradient. */
#pragma once

#include "tbe/kernels/prefetch.h"

/* Accumulators that stay in registers. A wider row takes several passes. */
enum { BLOCK_VECTORS = MIN(128 / LANES, 16) };

typedef struct row_sum {
    row_walk *walk;
    const float *weights; /* or NULL */
    dtype type;
    size_t begin, end; /* positions in the walk */
    bool mean, adds;
    bool is_cached; /* so the walk is only for the rows' places */
    float *out;
    bool out_is_padded; /* `out` has room for whole vectors, and the last is filled with zeros */
} row_sum;

INLINE void sum_block(const row_sum *sum, size_t column, int vectors, uint32_t lanes)
{
    floats totals[BLOCK_VECTORS];
    for (int v = 0; v < vectors; v++) totals[v] = floats_all(0);
    for (int v = 0; sum->adds && v < vectors; v++)
        totals[v] = load_floats(sum->out + column + v * LANES, lanes);
    for (size_t i = sum->begin; i < sum->end; i++) {
        if (column == 0 && !sum->is_cached) walk_prefetch(sum->walk, i);
        const char *row = walk_row(sum->walk, i);
        floats weight = floats_all(1);
        if (sum->weights) weight = floats_all(sum->weights[i]);
        for (int v = 0; v < vectors; v++) {
            floats values = load_any_weights(row, sum->type, column + v * LANES, lanes);
            totals[v] = floats_multiply_add(values, weight, totals[v]);
        }
    }
    if (sum->mean && sum->end - sum->begin > 1) {
        float share = 1 / (float)(int64_t)(sum->end - sum->begin);
        for (int v = 0; v < vectors; v++) totals[v] *= share;
    }
    for (int v = 0; v < vectors; v++)
        store_floats(sum->out + column + v * LANES, totals[v], sum->out_is_padded ? LANES : lanes);
}

INLINE void sum_rows(const row_sum *sum, uint32_t dim)
{
    size_t vectors = dim / LANES;
    for (size_t block = 0; block < vectors / BLOCK_VECTORS; block++)
        sum_block(sum, block * BLOCK_VECTORS * LANES, BLOCK_VECTORS, LANES);
    if (vectors % BLOCK_VECTORS & 8) sum_block(sum, (vectors & ~15U) * LANES, 8, LANES);
    if (vectors & 4) sum_block(sum, (vectors & ~7U) * LANES, 4, LANES);
    if (vectors & 2) sum_block(sum, (vectors & ~3U) * LANES, 2, LANES);
    if (vectors & 1) sum_block(sum, (vectors & ~1U) * LANES, 1, LANES);
    if (dim % LANES) sum_block(sum, vectors * LANES, 1, dim % LANES);
}

/* Calls function(..., dim), with a constant for each of the common dims. */
#define WITH_CONSTANT_DIM(dim, function, ...)                                                      \
    ((dim) == 16    ? function(__VA_ARGS__, 16)                                                    \
     : (dim) == 32  ? function(__VA_ARGS__, 32)                                                    \
     : (dim) == 64  ? function(__VA_ARGS__, 64)                                                    \
     : (dim) == 128 ? function(__VA_ARGS__, 128)                                                   \
                    : function(__VA_ARGS__, dim))

/* Calls function(..., type, dim), with constants for the common shapes that can be trained. */
#define WITH_CONSTANT_SHAPE(shape, function, ...)                                                  \
    ((shape).type == DTYPE_FP32                                                                    \
         ? WITH_CONSTANT_DIM((shape).dim, function, __VA_ARGS__, DTYPE_FP32)                       \
     : (shape).type == DTYPE_FP16                                                                  \
         ? WITH_CONSTANT_DIM((shape).dim, function, __VA_ARGS__, DTYPE_FP16)                       \
         : WITH_CONSTANT_DIM((shape).dim, function, __VA_ARGS__, DTYPE_BF16))

/* The same, for any dtype. */
#define WITH_ANY_CONSTANT_SHAPE(shape, function, ...)                                              \
    ((shape).type == DTYPE_INT8                                                                    \
         ? WITH_CONSTANT_DIM((shape).dim, function, __VA_ARGS__, DTYPE_INT8)                       \
     : (shape).type == DTYPE_INT4                                                                  \
         ? WITH_CONSTANT_DIM((shape).dim, function, __VA_ARGS__, DTYPE_INT4)                       \
         : WITH_CONSTANT_SHAPE(shape, function, __VA_ARGS__))
