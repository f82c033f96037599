/* The arithmetic of new rows and of updates: one source for the CPU's vectors and the GPU's
 * threads. Compile it without contraction (-ffp-contract=off, -fmad=false) and without fast math.
 *
 * A new row:   key = row_key(table_key, hash), and element i is initial_weights(init, key, i),
 *              through round_to_nearest for 16-bit rows.
 * An update:   rate = rowwise_step(...) for a row-wise optimizer, then optimizer_step for each
 *              element. 16-bit rows go through round_stochastically, with the noise
 *              random_words(row_key(rule->rounding_key, hash), i). */
#pragma once

#include "kvstore/row/hash.h"
#include "tbe/kernels/model.h"
#include "tbe/kernels/rounding.h"

#include <float.h>

/* ---- Random numbers. New rows are a promise to users, so these can never change ---- */

SHARED_INLINE uint64_t row_key(uint64_t key, uint64_t hash)
{
    return hash_combine(key, hash);
}

/* 32 random bits for each counter: Wellons's triple32 mixer. Half of the key enters midway, so that
 * no two keys give shifted copies of one sequence. */
SHARED_INLINE words random_words(uint64_t key, words counters)
{
    words x = counters + (uint32_t)key;
    x = (x ^ (x >> 17)) * 0xed5ad4bbU + (uint32_t)(key >> 32);
    x = (x ^ (x >> 11)) * 0xac4c1b51U;
    x = (x ^ (x >> 15)) * 0x31848babU;
    return x ^ (x >> 14);
}

/* ---- Initializers ---- */

SHARED_INLINE floats horner_step(floats sum, floats x, float coefficient)
{
    return floats_fused(sum, x, floats_all(coefficient));
}

/* ln x for normal x > 0. With x = m * 2^e and m near 1, ln m = 2 atanh((m - 1) / (m + 1)). */
SHARED_INLINE floats natural_log(floats x)
{
    const uint32_t root_half = 0x3f3504f3U;
    words shifted = bits_of_floats(x) + (0x3f800000U - root_half);
    floats exponent = floats_of_integers((shifted >> 23) - 127U);
    floats m = floats_of_bits((shifted & 0x7fffffU) + root_half);
    floats s = (m - 1.0F) / (m + 1.0F);
    floats square = s * s;
    floats sum = horner_step(floats_all(2.0F / 9), square, 2.0F / 7);
    sum = horner_step(sum, square, 2.0F / 5);
    sum = horner_step(sum, square, 2.0F / 3);
    sum = horner_step(sum, square, 2.0F);
    return floats_fused(exponent, floats_all(0.693147181F), sum * s);
}

/* sin x for |x| <= pi / 2, by its series. */
SHARED_INLINE floats sine(floats x)
{
    floats square = x * x;
    floats sum = horner_step(floats_all(-1.0F / 39916800.0F), square, 1.0F / 362880);
    sum = horner_step(sum, square, -1.0F / 5040);
    sum = horner_step(sum, square, 1.0F / 120);
    sum = horner_step(sum, square, -1.0F / 6);
    return horner_step(sum, square, 1.0F) * x;
}

/* Box and Muller's transform, on half a turn. It reaches 6.5 standard deviations. */
SHARED_INLINE floats standard_normal(words radius_noise, words angle_noise)
{
    floats uniform = floats_of_integers((radius_noise >> 1) | 1U) * 0x1p-31F;
    floats angle = floats_of_integers(angle_noise | 1U) * (1.57079633F * 0x1p-31F);
    return floats_sqrt(natural_log(uniform) * -2.0F) * sine(angle);
}

SHARED_INLINE floats initial_weights(const initializer *init, uint64_t key, words elements)
{
    if (init->type == INIT_ZEROS) return floats_all(0);
    words noise = random_words(key, elements);
    if (init->type == INIT_UNIFORM) {
        floats uniform = floats_of_integers(noise >> 8) * 0x1p-24F;
        return floats_fused(uniform, floats_all(init->high - init->low), floats_all(init->low));
    }
    floats normal = standard_normal(noise, random_words(key, elements + 0x80000000U));
    return floats_fused(normal, floats_all(init->std), floats_all(init->mean));
}

/* ---- Optimizers. `type` is rule->type, passed apart so that it can be a constant ----
 *
 * An element whose weight or state would overflow keeps both as they were. Saturating a sum of
 * squares instead would stop the row's learning for good. */

/* All ones where a value is neither infinite nor NaN. */
SHARED_INLINE words finite_lanes(floats values)
{
    return words_below(bits_of_floats(values) & BITS_MAGNITUDE, words_all(BITS_INFINITY));
}

SHARED_INLINE floats floats_where(words mask, floats chosen, floats other)
{
    return floats_of_bits((bits_of_floats(chosen) & mask) | (bits_of_floats(other) & ~mask));
}

SHARED_INLINE words zero_lanes(floats values)
{
    return words_below(bits_of_floats(values) & BITS_MAGNITUDE, words_all(1));
}

/* All state starts as zeros, however a row came to be. So a sum of squares gets its first value
 * only at its first update. */
SHARED_INLINE floats accumulator_of(const update_rule *rule, floats stored)
{
    return floats_where(zero_lanes(stored), floats_all(rule->initial_accumulator), stored);
}

/* McMahan and others' FTRL-Proximal, in which a weight is a function of n and z. So that weights
 * survive a change of lr, z is kept times lr. So that first or loaded weights survive, a z that has
 * had no update starts at the value that gives the weight. */
SHARED_INLINE floats ftrl_step(const update_rule *rule, floats weights, floats gradients, floats *n,
                               floats *z)
{
    words is_new = zero_lanes(*n) & zero_lanes(*z);
    floats old_n = accumulator_of(rule, *n), old_root = floats_sqrt(old_n);
    floats old_z = floats_where(is_new, -weights * (rule->beta + old_root), *z);
    *n = floats_multiply_add(gradients, gradients, old_n);
    floats root = floats_sqrt(*n);
    *z = floats_multiply_add(gradients, floats_all(rule->lr),
                             (old_z - (root - old_root) * weights) * rule->keep);
    words bits = bits_of_floats(*z);
    words clamped = words_min(bits & BITS_MAGNITUDE, bits_of_floats(floats_all(rule->lr_l1))) |
                    (bits & ~BITS_MAGNITUDE);
    return (floats_of_bits(clamped) - *z) / (rule->beta + root + rule->lr_l2);
}

/* Advances the row-wise state, given the sum of the gradient's squares. Returns the row's rate. If
 * the state would overflow, the rate is NaN, with which optimizer_step changes nothing. */
SHARED_INLINE float rowwise_step(optimizer_type type, const update_rule *rule, float *rowwise,
                                 float sum_of_squares, uint32_t dim)
{
    float mean_square = sum_of_squares / (float)dim;
    bool is_adagrad = type == OPTIMIZER_ROWWISE_ADAGRAD;
    float state = is_adagrad ? (*rowwise == 0 ? rule->initial_accumulator : *rowwise) + mean_square
                             : rule->beta2 * *rowwise + rule->one_minus_beta2 * mean_square;
    if (__builtin_expect(!(state <= FLT_MAX), 0)) return NAN;
    *rowwise = state;
    if (is_adagrad) return rule->lr / (sqrtf(state) + rule->eps);
    return rule->lr * rule->m_correction / (sqrtf(state * rule->v_correction) + rule->eps);
}

/* Returns the new weights. `first` is their h, m or n, at state[i], and `second` is their v or z,
 * at state[dim + i]. An optimizer ignores any of `first`, `second` and `row_rate` that it has no
 * use for. */
SHARED_INLINE floats optimizer_step(optimizer_type type, const update_rule *rule, float row_rate,
                                    floats weights, floats gradients, floats *first, floats *second)
{
    floats direction = gradients, old_first = *first, old_second = *second;
    float rate = optimizer_is_rowwise(type) ? row_rate : rule->lr;
    if (type == OPTIMIZER_ADAGRAD) {
        *first = floats_multiply_add(gradients, gradients, accumulator_of(rule, *first));
        direction = gradients / (floats_sqrt(*first) + rule->eps);
    }
    if (optimizer_is_adam(type)) {
        *first =
            floats_multiply_add(*first, floats_all(rule->beta1), gradients * rule->one_minus_beta1);
        direction = *first;
    }
    if (type == OPTIMIZER_ADAM) {
        *second = floats_multiply_add(*second, floats_all(rule->beta2),
                                      gradients * rule->one_minus_beta2 * gradients);
        direction = direction / (floats_sqrt(*second * rule->v_correction) + rule->eps);
        rate *= rule->m_correction;
    }
    floats updated = floats_multiply_add(direction, floats_all(-rate), weights * rule->keep);
    if (type == OPTIMIZER_FTRL) updated = ftrl_step(rule, weights, gradients, first, second);

    /* An m or a z that overflows shows in the weight, but a sum of squares only makes the step
     * zero. */
    words finite = finite_lanes(updated);
    if (type == OPTIMIZER_ADAGRAD || type == OPTIMIZER_FTRL) finite &= finite_lanes(*first);
    if (type == OPTIMIZER_ADAM) finite &= finite_lanes(*second);
    if (optimizer_state_floats(type, 1) > 0) *first = floats_where(finite, *first, old_first);
    if (optimizer_state_floats(type, 1) > 1) *second = floats_where(finite, *second, old_second);
    return floats_where(finite, updated, weights);
}
