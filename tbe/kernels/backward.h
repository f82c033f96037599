/* The kernels of the backward pass: update, reduce, and those that prepare gradients. */
#pragma once

#include "tbe/kernels/forward.h"

/* Gradients have just been written, so up to this many bytes are in cache, and prefetching them
 * only gets in the way of the rows. */
#define CACHED_GRADIENT_BYTES MIB

static uint32_t last_term(const gradient_groups *groups)
{
    uint32_t last = 0;
    for (size_t i = groups->starts[0]; i < groups->starts[groups->count]; i++)
        last = MAX(last, groups->terms[i]);
    return last;
}

INLINE row_array gradient_array(const gradient_groups *groups, uint32_t dim)
{
    return float_rows(groups->gradients, groups->grain ? groups->grain : dim, dim);
}

static bool are_cached(const gradient_groups *groups, uint32_t dim)
{
    return last_term(groups) * gradient_array(groups, dim).stride < CACHED_GRADIENT_BYTES;
}

INLINE row_walk walk_terms(gradient_groups groups, uint32_t dim, prefetch_scheme scheme,
                           bool is_cached)
{
    return walk_of(gradient_array(&groups, dim), groups.terms, groups.starts[0],
                   is_cached ? 0 : groups.starts[groups.count], scheme);
}

INLINE row_sum group_sum(const gradient_groups *groups, row_walk *terms, size_t group, float *out)
{
    return (row_sum){.walk = terms,
                     .weights = groups->weights,
                     .type = DTYPE_FP32,
                     .begin = groups->starts[group],
                     .end = groups->starts[group + 1],
                     .out = out};
}

/* One row's update. */
typedef struct row_update {
    optimizer_type method;
    dtype type;
    uint32_t dim;
    const update_rule *rule;
    const floats *gradient;
    char *weights;
    float *state;
    float rate;
    uint64_t rounding_key;
} row_update;

INLINE void update_vector(const row_update *row, size_t column, uint32_t lanes)
{
    uint32_t states = optimizer_state_floats(row->method, 1);
    floats first = floats_all(0), second = floats_all(0);
    if (states > 0) first = load_floats(row->state + column, lanes);
    if (states > 1) second = load_floats(row->state + row->dim + column, lanes);
    floats weights = load_weights(row->weights, row->type, column, lanes);
    weights = optimizer_step(row->method, row->rule, row->rate, weights,
                             row->gradient[column / LANES], &first, &second);
    if (states > 0) store_floats(row->state + column, first, lanes);
    if (states > 1) store_floats(row->state + row->dim + column, second, lanes);
    if (row->type == DTYPE_FP32) {
        store_floats((float *)row->weights + column, weights, lanes);
        return;
    }
    words noise = random_words(row->rounding_key, words_from((uint32_t)column));
    store_halves((uint16_t *)row->weights + column, round_stochastically(row->type, weights, noise),
                 lanes);
}

INLINE float sum_of_squares(const floats *gradient, uint32_t dim)
{
    floats total = gradient[0] * gradient[0];
    for (size_t v = 1; v < divide_up(dim, LANES); v++)
        total = floats_multiply_add(gradient[v], gradient[v], total);
    return floats_sum(total);
}

typedef struct update_call {
    const row_view *rows;
    const uint32_t *slots;
    const uint64_t *hashes;
    gradient_groups groups;
    const update_rule *rule;
} update_call;

/* `is_plain` says that the gradients are cached, dense and unweighted. */
INLINE void update_as(const update_call *call, prefetch_scheme scheme, bool is_plain,
                      optimizer_type method, dtype type, uint32_t dim)
{
    /* Copies, so that the compiler knows that no store changes them. */
    row_view rows = *call->rows;
    const uint32_t *slots = call->slots;
    const uint64_t *hashes = call->hashes;
    gradient_groups groups = call->groups;
    update_rule rule = *call->rule;
    if (is_plain) {
        groups.weights = NULL;
        groups.grain = rows.grain = 0;
    }
    uint32_t state_floats = optimizer_state_floats(method, dim);
    bool is_rowwise = optimizer_is_rowwise(method);
    row_array weights = weight_rows(&rows, type, dim);
    row_array states = float_rows(rows.state, state_floats, state_floats);
    row_array rowwise = {(char *)rows.rowwise, rows.rowwise_stride * sizeof(float), sizeof(float),
                         false};
    size_t bytes = weights.bytes + states.bytes + (is_rowwise ? CACHE_LINE : 0);
    row_walk rowwise_walk =
        walk_among(rowwise, slots, 0, is_rowwise ? groups.count : 0, bytes, scheme);
    row_walk weight_walk = walk_among(weights, slots, 0, groups.count, bytes, scheme);
    row_walk state_walk =
        walk_among(states, slots, 0, state_floats ? groups.count : 0, bytes, scheme);
    row_walk terms = walk_terms(groups, dim, scheme, is_plain || are_cached(&groups, dim));
    floats gradient[ROW_MAX_DIM / LANES];
    row_update row = {method, type, dim, &rule, gradient, NULL, NULL, 0, 0};

    for (size_t group = 0; group < groups.count; group++) {
        if (walk_is_due(&weight_walk, group)) { /* the walks keep one pace */
            if (is_rowwise) walk_prefetch(&rowwise_walk, group);
            walk_prefetch(&weight_walk, group);
            if (state_floats) walk_prefetch(&state_walk, group);
        }
        size_t slot = slots[group];
        if (slot == NO_SLOT) continue;

        row_sum sum = group_sum(&groups, &terms, group, (float *)gradient);
        sum.out_is_padded = true;
        sum.is_cached = is_plain;
        sum_rows(&sum, dim);
        row.weights = row_at(&weights, slot);
        if (state_floats) row.state = row_at(&states, slot);
        if (is_rowwise)
            row.rate = rowwise_step(method, &rule, row_at(&rowwise, slot),
                                    sum_of_squares(gradient, dim), dim);
        if (type != DTYPE_FP32) row.rounding_key = row_key(rule.rounding_key, hashes[group]);
        FOR_EACH_VECTOR(dim, update_vector, &row);
    }
}

/* The default optimizer has code of its own. The other optimizers share one function, to keep the
 * build short. */
static __attribute__((noinline)) void update_rowwise_adagrad(const update_call *call,
                                                             prefetch_scheme scheme)
{
    WITH_CONSTANT_SHAPE(call->rows->shape, update_as, call, scheme, false,
                        OPTIMIZER_ROWWISE_ADAGRAD);
}

/* So has its most common case, whose loop then fits in the registers. */
static __attribute__((noinline)) void update_plainly(const update_call *call,
                                                     prefetch_scheme scheme)
{
    WITH_CONSTANT_DIM(call->rows->shape.dim, update_as, call, scheme, true,
                      OPTIMIZER_ROWWISE_ADAGRAD, DTYPE_FP32);
}

static void update_part(void *context, size_t first, size_t count, prefetch_scheme scheme)
{
    update_call part = *(const update_call *)context;
    part.slots += first;
    part.hashes += first;
    part.groups.starts += first;
    part.groups.count = count;
    row_shape shape = part.rows->shape;
    optimizer_type method = part.rule->type;
    if (method == OPTIMIZER_ROWWISE_ADAGRAD && shape.type == DTYPE_FP32 && !part.groups.weights &&
        !part.groups.grain && !part.rows->grain && are_cached(&part.groups, shape.dim))
        update_plainly(&part, scheme);
    else if (method == OPTIMIZER_ROWWISE_ADAGRAD)
        update_rowwise_adagrad(&part, scheme);
    else if (shape.type == DTYPE_FP32)
        WITH_CONSTANT_DIM(shape.dim, update_as, &part, scheme, false, method, DTYPE_FP32);
    else
        update_as(&part, scheme, false, method, shape.type, shape.dim);
}

static void update(const row_view *rows, const uint32_t *slots, const uint64_t *hashes,
                   const gradient_groups *groups, const update_rule *rule)
{
    tuner_run(&update_tuner, groups->count, groups->count, update_part,
              &(update_call){rows, slots, hashes, *groups, rule});
}

INLINE void reduce_as(gradient_groups groups, const row_view *out, const uint32_t *slots,
                      uint32_t dim)
{
    prefetch_scheme scheme = tuner_best(&update_tuner);
    row_walk terms = walk_terms(groups, dim, scheme, are_cached(&groups, dim));
    row_walk outputs = walk_of(weight_rows(out, DTYPE_FP32, dim), slots, 0, groups.count, scheme);
    for (size_t group = 0; group < groups.count; group++) {
        walk_prefetch(&outputs, group);
        row_sum sum = group_sum(&groups, &terms, group, walk_row(&outputs, group));
        sum_rows(&sum, dim);
    }
}

static void reduce(const gradient_groups *groups, const row_view *out, const uint32_t *slots)
{
    if (groups->count > 0) WITH_CONSTANT_DIM(out->shape.dim, reduce_as, *groups, out, slots);
}

INLINE void pack_as(const float *in, size_t in_stride, size_t count, float scale, float *out,
                    uint32_t dim)
{
    row_array inputs = float_rows(in, in_stride, dim);
    size_t ahead = items_in(LEAD_LINES, inputs.bytes);
    bool to_l1 = tuner_best(&update_tuner) & PREFETCH_TO_L1;
    for (size_t i = 0; i < count; i++) {
        if (i + ahead < count) prefetch_row(&inputs, i + ahead, to_l1);
        FOR_EACH_VECTOR(dim, copy_scaled, in + i * in_stride, DTYPE_FP32, scale, out + i * dim);
    }
}

static void pack(const float *in, size_t in_stride, size_t count, uint32_t dim, float scale,
                 float *out)
{
    WITH_CONSTANT_DIM(dim, pack_as, in, in_stride, count, scale, out);
}

INLINE void add_products(const float *a, const float *b, floats *total, size_t column,
                         uint32_t lanes)
{
    *total =
        floats_multiply_add(load_floats(a + column, lanes), load_floats(b + column, lanes), *total);
}

static float dot(const float *a, const float *b, uint32_t dim)
{
    floats total = floats_all(0);
    FOR_EACH_VECTOR(dim, add_products, a, b, &total);
    return floats_sum(total);
}

/* Sets a lane's top bit for infinity and NaN, whose exponent of all ones carries into it. */
INLINE void flag_not_finite(const float *values, words *flags, size_t column, uint32_t lanes)
{
    *flags |= (bits_of_floats(load_floats(values + column, lanes)) & BITS_INFINITY) + (1U << 23);
}

static bool all_finite(const float *values, size_t count)
{
    words flags = words_all(0);
    FOR_EACH_VECTOR(count, flag_not_finite, values, &flags);
    return floats_sum(floats_of_integers(flags >> 31)) == 0;
}
