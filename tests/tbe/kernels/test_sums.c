/* The kernels that only read rows or gradients, against float64. */
#include "kvstore/base/prefetch_tuner.h"
#include "tests/tbe/kernels/fixture.h"

#include <float.h>

/* Longer than a burst of prefetches, but short where rows are wide. */
static uint32_t list_length(const trial *run)
{
    return 6 + 6400 / MAX(run->dim, 16);
}

/* Bags of 0 to 4 ids, and one long one. */
static bag_list random_bags(trial *run, bool weighted, bool mean)
{
    bag_list bags = {.count = list_length(run), .mean = mean};
    int64_t *offsets = guarded(run, (bags.count + 1) * sizeof *offsets);
    for (size_t i = 0; i < bags.count; i++)
        offsets[i + 1] = offsets[i] + (int64_t)(i == 2 ? bags.count : random_below(&run->seed, 5));
    bags.offsets = offsets;
    bags.slots = random_indices(run, offsets[bags.count], TABLE_ROWS);
    bags.weights = weighted ? random_floats(run, offsets[bags.count]) : NULL;
    return bags;
}

static void check_bag(const trial *run, const row_view *rows, const bag_list *bags, size_t bag,
                      const float *out)
{
    double length = (double)(bags->offsets[bag + 1] - bags->offsets[bag]);
    double share = bags->mean ? 1 / MAX(length, 1) : 1;
    for (uint32_t column = 0; column < run->dim; column++) {
        double sum = 0, magnitude = 0;
        for (int64_t i = bags->offsets[bag]; i < bags->offsets[bag + 1]; i++) {
            double term =
                weight_of(rows, bags->slots[i], column) * (bags->weights ? bags->weights[i] : 1);
            sum += term;
            magnitude += fabs(term);
        }
        assert_near(run, out[column], sum * share,
                    (length + 2) * FLT_EPSILON / 2 * magnitude * share);
    }
}

static void check_pool(trial *run)
{
    row_view rows = random_table(run);
    for (int mode = 0; mode < 4; mode++) {
        bag_list bags = random_bags(run, mode & 1, mode & 2);
        size_t gap = mode == 0 ? 0 : 3, stride = run->dim + gap, length = bags.count * stride - gap;
        float *before = random_floats(run, length);
        float *out = guarded_copy(run, before, length * sizeof *out);
        run->kernels->pool(&rows, &bags, out, stride);
        for (size_t bag = 0; bag < bags.count; bag++) {
            check_bag(run, &rows, &bags, bag, out + bag * stride);
            if (bag > 0)
                assert_same_bytes(out + bag * stride - gap, before + bag * stride - gap,
                                  gap * sizeof *out);
        }

        bag_list piece = bags;
        for (size_t first = 0; first < bags.count; first += piece.count) {
            piece.offsets = bags.offsets + first;
            piece.count = random_below(&run->seed, bags.count - first + 1);
            run->kernels->pool(&rows, &piece, before + first * stride, stride);
        }
        assert_same_bytes(before, out, length * sizeof *out);
    }
}

static void check_gather(trial *run)
{
    row_view rows = random_table(run);
    size_t count = list_length(run);
    const uint32_t *slots = random_indices(run, count, TABLE_ROWS);
    for (int weighted = 0; weighted < 2; weighted++) {
        const float *weights = weighted ? random_floats(run, count) : NULL;
        float *out = random_floats(run, count * run->dim);
        run->kernels->gather(&rows, slots, weights, count, out);
        for (size_t i = 0; i < count * run->dim; i++) {
            double value = weight_of(&rows, slots[i / run->dim], i % run->dim);
            assert_near(run, out[i], (float)(weights ? value * weights[i / run->dim] : value), 0);
        }
    }
    run->kernels->gather(&rows, NULL, NULL, 0, NULL);
}

static void check_reduce(trial *run)
{
    uint32_t count = list_length(run), dim = run->dim, cut = count / 3;
    gradient_groups groups = random_groups(run, count, run->type == DTYPE_FP16);
    const uint32_t *out_rows = shuffled(run, count);
    float *out = random_floats(run, count * dim), *again = random_floats(run, count * dim);
    row_view sums = float_view(out, dim, 0), sums_again = float_view(again, dim, 0);
    run->kernels->reduce(&groups, &sums, out_rows);
    for (uint32_t i = 0; i < count * dim; i++)
        assert_near(run, out[out_rows[i / dim] * dim + i % dim],
                    group_sum(&groups, dim, i / dim, i % dim), 2e-6);

    gradient_groups head = groups_from(groups, 0, cut),
                    tail = groups_from(groups, cut, count - cut);
    run->kernels->reduce(&tail, &sums_again, out_rows + cut);
    run->kernels->reduce(&head, &sums_again, out_rows);
    assert_same_bytes(out, again, count * dim * sizeof *out);
}

static void check_pack_and_dot(trial *run)
{
    size_t count = list_length(run), dim = run->dim, stride = dim + run->type;
    const float *in = random_floats(run, (count - 1) * stride + dim);
    float *out = random_floats(run, count * dim);
    run->kernels->pack(in, stride, count, run->dim, 0.3F, out);
    for (size_t i = 0; i < count * dim; i++)
        assert_near(run, out[i], in[i / dim * stride + i % dim] * 0.3F, 0);

    const float *a = random_floats(run, dim), *b = random_floats(run, dim);
    double product = 0;
    for (size_t i = 0; i < dim; i++) product += (double)a[i] * b[i];
    assert_near(run, run->kernels->dot(a, b, run->dim), product, 1e-7 * run->dim);
}

static void check_all_finite(trial *run)
{
    const float not_finite[] = {NAN, INFINITY, -INFINITY};
    float *values = random_floats(run, run->dim);
    for (uint32_t i = run->dim; i > 0; i -= 1 + i / 300) {
        values[i - 1] = not_finite[run->type];
        assert_true(!run->kernels->all_finite(values, run->dim));
        assert_true(run->kernels->all_finite(values, i - 1));
        values[i - 1] = i % 2 ? FLT_MAX : -FLT_MAX;
    }
    assert_true(run->kernels->all_finite(values, run->dim));
}

static void pooling_agrees_with_float64_however_it_is_split(void **state)
{
    (void)state;
    for_each_trial(check_pool);
    for_each_quantized_trial(check_pool);
}

/* Long lists are timed in parts, each under another prefetch scheme. Short ones are not. */
static void check_long_lists(trial *run)
{
    enum { LONG = 1100, SHORT = 100 };
    size_t dim = run->dim, bytes = LONG * dim * sizeof(float);
    if (dim != 13 && dim != 64) return;
    row_view rows = random_table(run);
    int64_t *offsets = guarded(run, (LONG + 1) * sizeof *offsets);
    for (int64_t i = 0; i <= LONG; i++) offsets[i] = i - i % 2;
    bag_list bags = {random_indices(run, LONG, TABLE_ROWS), random_floats(run, LONG), offsets,
                     .count = LONG};
    float *pooled = guarded(run, bytes), *gathered = guarded(run, bytes),
          *out = guarded(run, bytes);
    for (size_t first = 0; first < LONG; first += SHORT) {
        bag_list piece = {bags.slots, bags.weights, offsets + first, .count = SHORT};
        run->kernels->pool(&rows, &piece, pooled + first * dim, dim);
        run->kernels->gather(&rows, bags.slots + first, bags.weights + first, SHORT,
                             gathered + first * dim);
    }
    for (int list = 0; list < LISTS_PER_TRIAL; list++) {
        run->kernels->pool(&rows, &bags, out, dim);
        assert_same_bytes(out, pooled, bytes);
        run->kernels->gather(&rows, bags.slots, bags.weights, LONG, out);
        assert_same_bytes(out, gathered, bytes);
    }
}

static void no_prefetch_scheme_changes_a_bit(void **state)
{
    (void)state;
    for_each_trial(check_long_lists);
    for_each_quantized_trial(check_long_lists);
}

static void gathering_is_exact(void **state)
{
    (void)state;
    for_each_trial(check_gather);
    for_each_quantized_trial(check_gather);
}

static void gradients_agree_with_float64(void **state)
{
    (void)state;
    for_each_trial(check_reduce);
    for_each_trial(check_pack_and_dot);
}

static void a_value_that_is_not_finite_is_found_anywhere(void **state)
{
    (void)state;
    for_each_trial(check_all_finite);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pooling_agrees_with_float64_however_it_is_split),
        cmocka_unit_test(no_prefetch_scheme_changes_a_bit),
        cmocka_unit_test(gathering_is_exact),
        cmocka_unit_test(gradients_agree_with_float64),
        cmocka_unit_test(a_value_that_is_not_finite_is_found_anywhere),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
