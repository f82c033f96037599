/* The kernels of the forward pass: pool, gather and initialize. */
#pragma once

#include "tbe/kernels/kernels.h"
#include "tbe/kernels/optim.h"
#include "tbe/kernels/sum.h"

INLINE void copy_scaled(const void *row, dtype type, float scale, float *out, size_t column,
                        uint32_t lanes)
{
    store_floats(out + column, load_any_weights(row, type, column, lanes) * scale, lanes);
}

INLINE void gather_as(const row_view *rows, const uint32_t *slots, const float *weights,
                      size_t count, float *out, dtype type, uint32_t dim)
{
    row_walk walk = walk_of(weight_rows(rows, type, dim), slots, 0, count);
    for (size_t i = 0; i < count; i++) {
        walk_prefetch(&walk, i);
        const char *row = walk_row(&walk, i);
        float weight = weights ? weights[i] : 1;
        FOR_EACH_VECTOR(dim, copy_scaled, row, type, weight, out + i * dim);
    }
}

static void gather(const row_view *rows, const uint32_t *slots, const float *weights, size_t count,
                   float *out)
{
    WITH_ANY_CONSTANT_SHAPE(rows->shape, gather_as, rows, slots, weights, count, out);
}

INLINE void pool_as(const row_view *rows, bag_list bags, float *out, size_t out_stride, dtype type,
                    uint32_t dim)
{
    row_walk walk = walk_of(weight_rows(rows, type, dim), bags.slots, (size_t)bags.offsets[0],
                            (size_t)bags.offsets[bags.count]);
    row_sum sum = {
        .walk = &walk, .weights = bags.weights, .type = type, .mean = bags.mean, .adds = bags.adds};
    /* A store to a line must read it first, and the outputs lie too far apart for the CPU to guess.
     */
    row_array outputs = float_rows(out, out_stride, dim);
    size_t ahead = items_in(LEAD_LINES, MAX(outputs.bytes, 3 * CACHE_LINE));
    sum.end = (size_t)bags.offsets[0];
    for (size_t bag = 0; bag < bags.count; bag++) {
        if (bag + ahead < bags.count) prefetch_row(&outputs, bag + ahead);
        sum.begin = sum.end;
        sum.end = (size_t)bags.offsets[bag + 1];
        sum.out = out + bag * out_stride;
        sum_rows(&sum, dim);
    }
}

static void pool(const row_view *rows, const bag_list *bags, float *out, size_t out_stride)
{
    if (bags->count == 0) return;
    WITH_ANY_CONSTANT_SHAPE(rows->shape, pool_as, rows, *bags, out, out_stride);
}

INLINE void initialize_vector(void *row, dtype type, const initializer *init, uint64_t key,
                              size_t column, uint32_t lanes)
{
    floats values = initial_weights(init, key, words_from((uint32_t)column));
    if (type == DTYPE_FP32)
        store_floats((float *)row + column, values, lanes);
    else
        store_halves((uint16_t *)row + column, round_to_nearest(type, values), lanes);
}

static void initialize_quantized(void *row, const row_shape *shape, const initializer *init,
                                 uint64_t key)
{
    float values[ROW_MAX_DIM];
    FOR_EACH_VECTOR(shape->dim, initialize_vector, values, DTYPE_FP32, init, key);
    store_weights(row, shape, values);
}

static void initialize(const row_view *rows, const uint32_t *slots, const uint64_t *hashes,
                       size_t count, const initializer *init, uint64_t table_key)
{
    row_shape shape = rows->shape;
    row_walk walk = walk_of(weight_rows(rows, shape.type, shape.dim), slots, 0, count);
    for (size_t i = 0; i < count; i++) {
        walk_prefetch(&walk, i);
        void *row = walk_row(&walk, i);
        uint64_t key = row_key(table_key, hashes[i]);
        if (dtype_is_quantized(shape.type))
            initialize_quantized(row, &shape, init, key);
        else
            FOR_EACH_VECTOR(shape.dim, initialize_vector, row, shape.type, init, key);
    }
}
