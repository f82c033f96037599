/* fp16 and bf16: reading every value, and rounding between every pair of neighbours. */
#include "tbe/kernels/rounding.h"
#include "tests/tbe/kernels/fixture.h"

#include <float.h>

enum { SIGN = 0x8000 };

static uint16_t largest(dtype type)
{
    return type == DTYPE_FP16 ? 0x7bff : 0x7f7f;
}

static void check_every_half(trial *run)
{
    if (run->dim != ROW_MAX_DIM || run->type == DTYPE_FP32) return;
    enum { HALVES = 1 << 16, ROWS = HALVES / ROW_MAX_DIM };
    uint16_t *halves = guarded(run, HALVES * sizeof *halves);
    for (uint32_t i = 0; i < HALVES; i++) halves[i] = (uint16_t)i;
    row_view rows = {.shape = {.dim = run->dim, .type = run->type}, .weights = (char *)halves};
    float *out = guarded(run, HALVES * sizeof *out);
    for (uint32_t slot = 0; slot < ROWS; slot++)
        run->kernels->gather(&rows, &slot, NULL, 1, out + slot * run->dim);
    for (uint32_t i = 0; i < HALVES; i++) {
        double value = half_value(run->type, halves[i]);
        if (isnan(value))
            assert_true(isnan(out[i]));
        else
            assert_int_equal(bits_of_float(out[i]), bits_of_float((float)value));
    }
}

static void every_half_reads_exactly(void **state)
{
    (void)state;
    for_each_trial(check_every_half);
}

static void assert_nearest(dtype type, float value, uint32_t half)
{
    assert_int_equal(round_to_nearest(type, value), half);
    assert_int_equal(round_to_nearest(type, -value), half | SIGN);
}

static void ties_go_to_even_and_the_rest_to_the_nearest(void **state)
{
    (void)state;
    for (dtype type = DTYPE_FP16; type <= DTYPE_BF16; type++) {
        for (uint16_t half = 0; half < largest(type); half++) {
            double low = half_value(type, half), high = half_value(type, half + 1);
            float middle = (float)((low + high) / 2);
            assert_nearest(type, (float)low, half);
            assert_nearest(type, nextafterf(middle, 0), half);
            assert_nearest(type, middle, half + half % 2);
            assert_nearest(type, nextafterf(middle, INFINITY), half + 1);
        }
    }
}

/* With noise spread evenly over its range, a value k eighths of the way goes up k times in 8. */
static void the_chance_of_going_up_is_the_distance_covered(void **state)
{
    (void)state;
    for (dtype type = DTYPE_FP16; type <= DTYPE_BF16; type++) {
        for (uint16_t half = 0; half < largest(type); half++) {
            double low = half_value(type, half), high = half_value(type, half + 1);
            uint32_t eighths = half % 8, ups = 0;
            float value = (float)(low + (high - low) * eighths / 8);
            for (uint32_t k = 0; k < 8; k++) {
                uint32_t noise = k << 29 | (half & 8 ? 0x1fffffff : 0);
                uint32_t rounded = round_stochastically(type, value, noise);
                assert_true(rounded - half <= 1);
                assert_int_equal(round_stochastically(type, -value, noise), rounded | SIGN);
                ups += rounded - half;
            }
            assert_int_equal(ups, eighths);
        }
    }
}

/* Takes `steps` of SGD on a row of `start`, each of which should add `change` to every weight. */
static row_view nudged_row(trial *run, float start, float change, uint64_t steps)
{
    row_view rows = {.shape = {.dim = run->dim, .type = run->type}};
    rows.weights = guarded(run, 2 * shape_weight_bytes(&rows.shape));
    float *values = guarded(run, run->dim * sizeof *values);
    for (uint32_t i = 0; i < run->dim; i++) values[i] = start;
    store_weights(rows.weights + shape_weight_bytes(&rows.shape), &rows.shape, values);
    for (uint32_t i = 0; i < run->dim; i++) values[i] = -change;
    gradient_groups group = {values, (uint32_t[]){0}, NULL, (uint32_t[]){0, 1}, 1, 0};
    uint64_t hash = random_next(&run->seed);
    for (uint64_t step = 1; step <= steps; step++) {
        update_rule rule =
            update_rule_at(&(optimizer_settings){OPTIMIZER_SGD, .lr = 1}, step, step);
        run->kernels->update(&rows, (uint32_t[]){1}, &hash, &group, &rule);
    }
    return rows;
}

/* Rounding to nearest would lose every one of these updates. A weight's moves are binomial. */
static void check_small_updates(trial *run)
{
    if (run->dim != ROW_MAX_DIM || run->type == DTYPE_FP32) return;
    const double steps = 48, chance = 1.0 / 16, variance = steps * chance * (1 - chance);
    const float starts[] = {1.5F, -1.5F, 0};
    for (size_t kind = 0; kind < COUNT_OF(starts); kind++) {
        double spacing = spacing_at(run->type, starts[kind]), mean = 0, spread = 0;
        row_view rows = nudged_row(run, starts[kind], (float)(spacing * chance), (uint64_t)steps);
        for (uint32_t i = 0; i < run->dim; i++) {
            double excess = (weight_of(&rows, 1, i) - starts[kind]) / spacing - steps * chance;
            mean += excess / run->dim;
            spread += excess * excess / run->dim;
        }
        assert_near(run, mean, 0, 4 * sqrt(variance / run->dim));
        assert_near(run, spread, variance, 0.1 * variance);
    }
}

static void small_updates_add_up_without_bias(void **state)
{
    (void)state;
    for_each_trial(check_small_updates);
}

static void check_saturation(trial *run)
{
    if (run->dim != 17 || run->type == DTYPE_FP32) return;
    row_view high = nudged_row(run, 0, FLT_MAX, 1), low = nudged_row(run, 0, -FLT_MAX, 1);
    for (uint32_t i = 0; i < run->dim; i++) {
        assert_near(run, weight_of(&high, 1, i), half_value(run->type, largest(run->type)), 0);
        assert_near(run, weight_of(&low, 1, i), -weight_of(&high, 1, i), 0);
    }
}

static void only_infinity_is_stored_as_infinity(void **state)
{
    (void)state;
    for_each_trial(check_saturation);
    for (dtype type = DTYPE_FP16; type <= DTYPE_BF16; type++) {
        float just_over = nextafterf((float)half_value(type, largest(type)), INFINITY);
        assert_int_equal(round_stochastically(type, just_over, UINT32_MAX), largest(type));
        assert_nearest(type, FLT_MAX, largest(type));
        assert_nearest(type, INFINITY, largest(type) + 1);
        assert_true(isnan(half_value(type, (uint16_t)round_to_nearest(type, NAN))));
        assert_true(isnan(half_value(type, (uint16_t)round_stochastically(type, NAN, UINT32_MAX))));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_reads_exactly),
        cmocka_unit_test(ties_go_to_even_and_the_rest_to_the_nearest),
        cmocka_unit_test(the_chance_of_going_up_is_the_distance_covered),
        cmocka_unit_test(small_updates_add_up_without_bias),
        cmocka_unit_test(only_infinity_is_stored_as_infinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
