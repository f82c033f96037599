/* The optimizers, against their definitions in float64. */
#include "kvstore/base/prefetch_tuner.h"
#include "tests/tbe/kernels/fixture.h"

enum { ROWWISE_STRIDE = 3, ROWWISE_FLOATS = (TABLE_ROWS - 1) * ROWWISE_STRIDE + 1, STEP = 3 };

static const optimizer_settings base_settings = {.lr = 0.1,
                                                 .eps = 1e-3,
                                                 .beta1 = 0.8,
                                                 .beta2 = 0.95,
                                                 .weight_decay = 0.2,
                                                 .initial_accumulator = 0.3,
                                                 .l1 = 2,
                                                 .l2 = 0.7,
                                                 .beta = 0.4};

/* All but Adam's m and FTRL's z are sums of squares. Every third row has had no update. */
static row_view trained_table(trial *run, optimizer_type type)
{
    row_view rows = random_table(run);
    uint32_t floats = rows.shape.state_floats = optimizer_state_floats(type, run->dim);
    rows.state = random_floats(run, TABLE_ROWS * floats);
    for (uint32_t i = 0; i < TABLE_ROWS * floats; i++)
        if ((type == OPTIMIZER_ADAGRAD || type == OPTIMIZER_FTRL) == (i % floats < run->dim))
            rows.state[i] = fabsf(rows.state[i]) + 0.1F;
    rows.rowwise = random_floats(run, ROWWISE_FLOATS);
    rows.rowwise_stride = ROWWISE_STRIDE;
    for (size_t i = 0; i < ROWWISE_FLOATS; i++) rows.rowwise[i] = fabsf(rows.rowwise[i]) + 0.1F;
    for (size_t slot = 1;
         type != OPTIMIZER_ADAM && type != OPTIMIZER_PARTIAL_ROWWISE_ADAM && slot < TABLE_ROWS;
         slot += 3) {
        memset(rows.state + slot * floats, 0, floats * sizeof(float));
        rows.rowwise[slot * ROWWISE_STRIDE] = 0;
    }
    return rows;
}

static row_view copy_of(trial *run, row_view rows)
{
    rows.weights = guarded_copy(run, rows.weights, TABLE_ROWS * shape_weight_bytes(&rows.shape));
    rows.state = guarded_copy(run, rows.state, TABLE_ROWS * shape_state_bytes(&rows.shape));
    rows.rowwise = guarded_copy(run, rows.rowwise, ROWWISE_FLOATS * sizeof(float));
    return rows;
}

static void assert_same_row(const row_view *a, size_t a_slot, const row_view *b, size_t b_slot)
{
    size_t bytes = shape_weight_bytes(&a->shape), floats = a->shape.state_floats;
    assert_same_bytes(a->weights + a_slot * bytes, b->weights + b_slot * bytes, bytes);
    assert_same_bytes(a->state + a_slot * floats, b->state + b_slot * floats,
                      floats * sizeof(float));
    assert_true(a->rowwise[a_slot * a->rowwise_stride] == b->rowwise[b_slot * b->rowwise_stride]);
}

static double or_initial(const optimizer_settings *settings, double squares)
{
    return squares == 0 ? settings->initial_accumulator : squares;
}

/* As the paper has it, in which z is the stored one over lr. */
static double check_ftrl(const trial *run, const optimizer_settings *settings, double weight,
                         double g, const float *old_state, const float *state)
{
    double lr = settings->lr, n = or_initial(settings, old_state[0]), z = old_state[run->dim] / lr;
    if (old_state[0] == 0) z = -weight * (settings->beta + sqrt(n)) / lr;
    double keep = 1 - lr * settings->weight_decay, sigma = (sqrt(n + g * g) - sqrt(n)) / lr;
    z = z * keep + g - sigma * weight * keep;
    n += g * g;
    assert_near(run, state[0], n, 2e-6 * n);
    assert_near(run, state[run->dim], z * lr, 2e-6);
    if (fabs(z) <= settings->l1) return 0;
    return -(z - copysign(settings->l1, z)) / ((settings->beta + sqrt(n)) / lr + settings->l2);
}

static void check_row(const trial *run, const optimizer_settings *settings, const row_view *before,
                      const row_view *after, size_t slot, const double *gradient)
{
    uint32_t dim = run->dim;
    optimizer_type type = settings->type;
    bool is_adam = type == OPTIMIZER_ADAM || type == OPTIMIZER_PARTIAL_ROWWISE_ADAM;
    const float *old_state = before->state + slot * before->shape.state_floats;
    const float *state = after->state + slot * after->shape.state_floats;
    double beta1 = settings->beta1, beta2 = settings->beta2;
    double m_bias = 1 - pow(beta1, STEP), v_bias = 1 - pow(beta2, STEP);

    double mean_square = 0, rowwise = before->rowwise[slot * ROWWISE_STRIDE];
    for (uint32_t i = 0; i < dim; i++) mean_square += gradient[i] * gradient[i] / dim;
    if (type == OPTIMIZER_ROWWISE_ADAGRAD) rowwise = or_initial(settings, rowwise) + mean_square;
    if (type == OPTIMIZER_PARTIAL_ROWWISE_ADAM)
        rowwise = beta2 * rowwise + (1 - beta2) * mean_square;
    assert_near(run, after->rowwise[slot * ROWWISE_STRIDE], rowwise, 3e-6 * rowwise);

    for (uint32_t i = 0; i < dim; i++) {
        double g = gradient[i], change = g, squares = rowwise;
        if (type == OPTIMIZER_ADAGRAD) {
            squares = or_initial(settings, old_state[i]) + g * g;
            assert_near(run, state[i], squares, 2e-6 * squares);
        }
        if (type == OPTIMIZER_ADAM) {
            squares = beta2 * old_state[dim + i] + (1 - beta2) * g * g;
            assert_near(run, state[dim + i], squares, 2e-6 * squares);
        }
        if (is_adam) {
            double m = beta1 * old_state[i] + (1 - beta1) * g;
            assert_near(run, state[i], m, 1e-6);
            change = m / m_bias;
            squares /= v_bias;
        }
        if (type != OPTIMIZER_SGD) change /= sqrt(squares) + settings->eps;
        double weight = weight_of(before, slot, i) * (1 - settings->lr * settings->weight_decay) -
                        settings->lr * change;
        if (type == OPTIMIZER_FTRL)
            weight =
                check_ftrl(run, settings, weight_of(before, slot, i), g, old_state + i, state + i);
        assert_near(run, weight_of(after, slot, i), weight, 1e-6 + spacing_at(run->type, weight));
    }
}

static uint64_t *random_hashes(trial *run, size_t count)
{
    uint64_t *hashes = guarded(run, count * sizeof *hashes);
    for (size_t i = 0; i < count; i++) hashes[i] = random_next(&run->seed);
    return hashes;
}

static void check_optimizer(trial *run, optimizer_type type)
{
    optimizer_settings settings = base_settings;
    settings.type = type;
    update_rule rule = update_rule_at(&settings, STEP, random_next(&run->seed));
    row_view before = trained_table(run, type), after = copy_of(run, before);
    size_t count = run->dim > 256 ? 4 : TABLE_ROWS - 2;
    const uint32_t *order = shuffled(run, TABLE_ROWS);
    const uint32_t *slots = guarded_copy(run, order, count * sizeof *slots);
    const uint64_t *hashes = random_hashes(run, count);
    gradient_groups groups = random_groups(run, count, random_below(&run->seed, 2));
    run->kernels->update(&after, slots, hashes, &groups, &rule);

    for (size_t group = 0; group < TABLE_ROWS; group++) {
        if (group >= count || order[group] == NO_SLOT) {
            assert_same_row(&before, order[group], &after, order[group]);
            continue;
        }
        static double gradient[ROW_MAX_DIM];
        for (uint32_t i = 0; i < run->dim; i++)
            gradient[i] = group_sum(&groups, run->dim, group, i);
        check_row(run, &settings, &before, &after, order[group], gradient);
    }
    for (size_t i = 0; i < ROWWISE_FLOATS; i++)
        assert_true(i % ROWWISE_STRIDE == 0 || before.rowwise[i] == after.rowwise[i]);

    for (size_t first = 0, length; first < count; first += length) {
        length = random_below(&run->seed, count - first + 1);
        gradient_groups piece = groups_from(groups, first, length);
        run->kernels->update(&before, slots + first, hashes + first, &piece, &rule);
    }
    for (size_t slot = 0; slot < TABLE_ROWS; slot++) assert_same_row(&before, slot, &after, slot);
}

static void check_optimizers(trial *run)
{
    for (optimizer_type type = OPTIMIZER_SGD; type <= OPTIMIZER_FTRL; type++)
        if (type != OPTIMIZER_NONE) check_optimizer(run, type);
}

static void each_optimizer_agrees_with_float64_however_it_is_split(void **state)
{
    (void)state;
    for_each_trial(check_optimizers);
}

/* Long lists are timed in parts, each under another prefetch scheme. Short ones are not. */
static void check_long_list(trial *run)
{
    enum { LONG = 1100, SHORT = 100 };
    if (run->dim != 13) return;
    optimizer_settings settings = base_settings;
    settings.type = OPTIMIZER_PARTIAL_ROWWISE_ADAM;
    update_rule rule = update_rule_at(&settings, STEP, 1);
    row_view whole = trained_table(run, settings.type), pieces = copy_of(run, whole);
    const uint32_t *slots = random_indices(run, LONG, TABLE_ROWS);
    const uint64_t *hashes = random_hashes(run, LONG);
    gradient_groups groups = random_groups(run, LONG, true);
    for (int list = 0; list < LISTS_PER_TRIAL; list++) {
        run->kernels->update(&whole, slots, hashes, &groups, &rule);
        for (size_t first = 0; first < LONG; first += SHORT) {
            gradient_groups piece = groups_from(groups, first, SHORT);
            run->kernels->update(&pieces, slots + first, hashes + first, &piece, &rule);
        }
        for (size_t slot = 0; slot < TABLE_ROWS; slot++)
            assert_same_row(&whole, slot, &pieces, slot);
    }
}

static void no_prefetch_scheme_changes_a_bit(void **state)
{
    (void)state;
    for_each_trial(check_long_list);
}

/* The same row lives in slot 1, and in one that is more than 2^32 elements into a sparse mapping.
 */
static void check_far_row(trial *run)
{
    if (run->type == DTYPE_BF16 || run->dim != (run->type == DTYPE_FP32 ? 128 : 130)) return;
    optimizer_settings settings = base_settings;
    settings.type = OPTIMIZER_PARTIAL_ROWWISE_ADAM;
    update_rule rule = update_rule_at(&settings, STEP, 1);
    uint32_t dim = run->dim, far = (uint32_t)((UINT64_C(1) << 32) / dim) + 3;
    row_view rows = {.shape = {dim, run->type, dim}, .rowwise_stride = dim};
    rows.weights = sparse_rows(shape_weight_bytes(&rows.shape), far);
    rows.state = sparse_rows(shape_state_bytes(&rows.shape), far);
    rows.rowwise = sparse_rows(sizeof(float) * rows.rowwise_stride, far);

    const uint32_t slots[] = {1, far};
    const uint64_t hash = 5;
    gradient_groups groups = random_groups(run, 1, false);
    for (size_t i = 0; i < COUNT_OF(slots); i++) {
        run->kernels->initialize(&rows, &slots[i], &hash, 1, &(initializer){.low = 2, .high = 3},
                                 7);
        run->kernels->update(&rows, &slots[i], &hash, &groups, &rule);
    }
    assert_same_row(&rows, 1, &rows, far);

    float *out = guarded(run, 3 * sizeof *out * dim);
    run->kernels->gather(&rows, slots, NULL, 2, out);
    bag_list bag = {.slots = slots, .offsets = (int64_t[]){0, 2}, .count = 1};
    run->kernels->pool(&rows, &bag, out + 2 * dim, dim);
    for (uint32_t i = 0; i < dim; i++) {
        assert_true(out[i] > 1 && out[dim + i] == out[i]);
        assert_near(run, out[2 * dim + i], 2 * out[i], 0);
    }

    gradient_groups far_group = {rows.state, &far, NULL, (uint32_t[]){0, 1}, 1, 0};
    row_view sums = float_view(rows.rowwise, dim, 0);
    run->kernels->reduce(&far_group, &sums, &far);
    assert_same_bytes(rows.rowwise + (size_t)far * dim, rows.state + dim, dim * sizeof(float));
}

static void no_result_depends_on_the_slot_even_past_32_bits(void **state)
{
    (void)state;
    for_each_trial(check_far_row);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_optimizer_agrees_with_float64_however_it_is_split),
        cmocka_unit_test(no_prefetch_scheme_changes_a_bit),
        cmocka_unit_test(no_result_depends_on_the_slot_even_past_32_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
