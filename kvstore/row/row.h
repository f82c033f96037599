/* What a row is: its shape, its record of use, and how that decays. Host and device share this. */
#pragma once

#include "kvstore/base/arith.h"

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

enum { ROW_MAX_DIM = 4096 };

/* Checkpoints store these values. */
typedef enum dtype { DTYPE_FP32, DTYPE_FP16, DTYPE_BF16, DTYPE_INT8, DTYPE_INT4 } dtype;

SHARED_INLINE uint32_t dtype_bits(dtype type)
{
    return type == DTYPE_FP32 ? 32 : type == DTYPE_INT8 ? 8 : type == DTYPE_INT4 ? 4 : 16;
}

/* A quantized row is laid out as FBGEMM's inference operator reads it, with element 0 in the lowest
 * bits. A weight is code * scale + bias. That product is exact, so fusing changes no bit.
 *
 *     | fp16 scale | fp16 bias | codes ... | */
enum { QUANTIZED_HEADER_BYTES = 4 };

SHARED_INLINE bool dtype_is_quantized(dtype type)
{
    return type >= DTYPE_INT8;
}

typedef struct row_shape {
    uint32_t dim;
    dtype type;
    uint32_t state_floats; /* element-wise optimizer state: 0, dim or 2 * dim */
} row_shape;

/* A row's weights, with no padding. */
SHARED_INLINE size_t shape_packed_bytes(const row_shape *shape)
{
    return divide_up((size_t)shape->dim * dtype_bits(shape->type), 8) +
           (dtype_is_quantized(shape->type) ? QUANTIZED_HEADER_BYTES : 0);
}

/* Padded, so that what follows the weights in a record is aligned. */
SHARED_INLINE size_t shape_weight_bytes(const row_shape *shape)
{
    return round_up(shape_packed_bytes(shape), sizeof(float));
}

SHARED_INLINE size_t shape_state_bytes(const row_shape *shape)
{
    return shape->state_floats * sizeof(float);
}

/* Rows as the kernels see them: those of a table, those that another rank sent, or a device's
 * cache. The row in slot s starts s strides into each array. */
typedef struct row_view {
    row_shape shape;
    char *weights;         /* stride: shape_weight_bytes */
    float *state;          /* stride: state_floats */
    float *rowwise;        /* the one float of a row-wise optimizer */
    size_t rowwise_stride; /* in floats */
    size_t grain; /* if not 0, the weights' stride in floats, so that rows of several dims can share
                     an array */
} row_view;

/* In a table, slot 0 holds zeros and stands for every row that is absent or has no vector. */
enum { NO_SLOT = 0 };

/* A point in a store's life. */
typedef struct moment {
    uint32_t step;
    uint32_t second; /* since the first step */
} moment;

typedef enum time_unit { UNIT_STEPS, UNIT_SECONDS } time_unit;

/* How a table's counts and scores decay, and the unit of all its durations. */
typedef struct decay_rule {
    time_unit unit;
    double half_life; /* 0: never */
} decay_rule;

/* Decay is lazy: count and score stand as of `last`, and are brought forward when read. */
typedef struct row_usage {
    moment last;
    float count; /* read it with usage_count: its sign bit is usage_lacks_count */
    float score;
} row_usage;

SHARED_INLINE float usage_count(const row_usage *usage)
{
    return fabsf(usage->count);
}

/* Whether the row was written without a count, so that usage_count has only its uses since. */
SHARED_INLINE bool usage_lacks_count(const row_usage *usage)
{
    return copysignf(1, usage->count) < 0;
}

/* `write` may bring a last use from up to 34 years before the clock's origin. It wraps around. */
#define FIRST_PAST_SECOND 0xc0000000U

SHARED_INLINE bool second_is_past(uint32_t second, uint32_t now)
{
    return second >= FIRST_PAST_SECOND && now < FIRST_PAST_SECOND;
}

SHARED_INLINE uint32_t usage_age(const row_usage *usage, time_unit unit, moment now)
{
    uint32_t from = unit == UNIT_STEPS ? usage->last.step : usage->last.second;
    uint32_t to = unit == UNIT_STEPS ? now.step : now.second;
    return to > from || (unit == UNIT_SECONDS && second_is_past(from, to)) ? to - from : 0;
}

/* 2^-x for x >= 0, exact at whole x. Written out, with explicit fused operations, because counts
 * decide admission and so must have the same bits on every host and device. */
SHARED_INLINE float half_to_the(double x)
{
    if (x >= 126) return 0;
    uint32_t whole = (uint32_t)x;
    double y = (whole - x) * 0.6931471805599453;
    double sum = 1;
    for (int term = 10; term > 0; term--) sum = fma(sum, y * (1.0 / term), 1.0);
    uint32_t bits = (127 - whole) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return (float)sum * power;
}

SHARED_INLINE float usage_decay(const row_usage *usage, const decay_rule *decay, moment now)
{
    if (decay->half_life == 0) return 1;
    return half_to_the(usage_age(usage, decay->unit, now) / decay->half_life);
}

SHARED_INLINE void usage_touch(row_usage *usage, const decay_rule *decay, moment now, float count,
                               float score)
{
    if (decay->half_life != 0) {
        float factor = usage_decay(usage, decay, now);
        usage->count *= factor;
        usage->score *= factor;
    }
    usage->count += copysignf(count, usage->count);
    usage->score += score;
    usage->last = now;
}

typedef enum eviction_order { ORDER_LRU, ORDER_LFU, ORDER_SCORE } eviction_order;

/* A row expires when all the conditions that are set hold. 0 leaves one unset. */
typedef struct expiry {
    double ttl; /* in the table's unit */
    double min_count;
    double min_l2;
} expiry;

SHARED_INLINE bool expiry_is_set(const expiry *limits)
{
    return limits->ttl > 0 || limits->min_count > 0 || limits->min_l2 > 0;
}
