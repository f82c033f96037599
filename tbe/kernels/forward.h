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
                      size_t count, float *out, prefetch_scheme scheme, dtype type, uint32_t dim)
{
    row_walk walk = walk_of(weight_rows(rows, type, dim), slots, 0, count, scheme);
    for (size_t i = 0; i < count; i++) {
        walk_prefetch(&walk, i);
        const char *row = walk_row(&walk, i);
        float weight = weights ? weights[i] : 1;
        FOR_EACH_VECTOR(dim, copy_scaled, row, type, weight, out + i * dim);
    }
}

typedef struct gather_call {
    const row_view *rows;
    const uint32_t *slots;
    const float *weights;
    float *out;
} gather_call;

static void gather_part(void *context, size_t first, size_t count, prefetch_scheme scheme)
{
    const gather_call *call = context;
    row_shape shape = call->rows->shape;
    const float *weights = call->weights ? call->weights + first : NULL;
    WITH_ANY_CONSTANT_SHAPE(shape, gather_as, call->rows, call->slots + first, weights, count,
                            call->out + first * shape.dim, scheme);
}

static void gather(const row_view *rows, const uint32_t *slots, const float *weights, size_t count,
                   float *out)
{
    tuner_run(&reading_tuner, count, count, gather_part, &(gather_call){rows, slots, weights, out});
}

INLINE void pool_as(const row_view *rows, bag_list bags, float *out, size_t out_stride,
                    prefetch_scheme scheme, dtype type, uint32_t dim)
{
    row_walk walk = walk_of(weight_rows(rows, type, dim), bags.slots, (size_t)bags.offsets[0],
                            (size_t)bags.offsets[bags.count], scheme);
    row_sum sum = {
        .walk = &walk, .weights = bags.weights, .type = type, .mean = bags.mean, .adds = bags.adds};
    /* A store to a line must read it first, and the outputs lie too far apart for the CPU to guess.
     * In the first level, though, they only crowd out the rows. */
    row_array outputs = float_rows(out, out_stride, dim);
    size_t ahead = items_in(LEAD_LINES, MAX(outputs.bytes, 3 * CACHE_LINE));
    size_t fetched_bags = scheme & PREFETCH_TO_L1 ? 0 : bags.count;
    sum.end = (size_t)bags.offsets[0];
    for (size_t bag = 0; bag < bags.count; bag++) {
        if (bag + ahead < fetched_bags) prefetch_row(&outputs, bag + ahead, false);
        sum.begin = sum.end;
        sum.end = (size_t)bags.offsets[bag + 1];
        sum.out = out + bag * out_stride;
        sum_rows(&sum, dim);
    }
}

typedef struct pool_call {
    const row_view *rows;
    const bag_list *bags;
    float *out;
    size_t out_stride;
} pool_call;

static void pool_part(void *context, size_t first, size_t count, prefetch_scheme scheme)
{
    const pool_call *call = context;
    bag_list bags = *call->bags;
    bags.offsets += first;
    bags.count = count;
    WITH_ANY_CONSTANT_SHAPE(call->rows->shape, pool_as, call->rows, bags,
                            call->out + first * call->out_stride, call->out_stride, scheme);
}

static void pool(const row_view *rows, const bag_list *bags, float *out, size_t out_stride)
{
    if (bags->count == 0) return;
    size_t ids = (size_t)(bags->offsets[bags->count] - bags->offsets[0]);
    tuner_run(&reading_tuner, bags->count, ids, pool_part,
              &(pool_call){rows, bags, out, out_stride});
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
    row_walk walk = walk_of(weight_rows(rows, shape.type, shape.dim), slots, 0, count,
                            tuner_best(&update_tuner));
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
