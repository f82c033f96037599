/* New rows: their bits, and their distribution. */
#include "tbe/kernels/optim.h"
#include "tests/tbe/kernels/fixture.h"

static const initializer uniform = {INIT_UNIFORM, .low = -0.01F, .high = 0.03F};
static const initializer normal = {INIT_NORMAL, .mean = 0.5F, .std = 2};
static const initializer zeros = {INIT_ZEROS, 1, 2, 3, 4};

/* The one-lane form of the arithmetic is what a GPU runs. */
static void check_against_one_lane(trial *run)
{
    const initializer *inits[] = {&uniform, &normal, &zeros};
    const uint32_t slots[] = {TABLE_ROWS - 1, 1, 7};
    const uint64_t hashes[] = {0, UINT64_MAX, random_next(&run->seed)}, table_key = run->seed;
    row_view rows = random_table(run);
    size_t stride = shape_weight_bytes(&rows.shape);
    char *expected = guarded_copy(run, rows.weights, TABLE_ROWS * stride);
    for (size_t kind = 0; kind < COUNT_OF(inits); kind++) {
        run->kernels->initialize(&rows, slots, hashes, COUNT_OF(slots), inits[kind], table_key);
        for (size_t row = 0; row < COUNT_OF(slots); row++) {
            static float values[ROW_MAX_DIM];
            for (uint32_t i = 0; i < run->dim; i++)
                values[i] = initial_weights(inits[kind], row_key(table_key, hashes[row]), i);
            store_weights(expected + slots[row] * stride, &rows.shape, values);
        }
        assert_same_bytes(rows.weights, expected, TABLE_ROWS * stride);
    }
    for (uint32_t i = 0; i < run->dim; i++) assert_near(run, weight_of(&rows, slots[0], i), 0, 0);
}

static void every_variant_gives_the_bits_of_one_lane(void **state)
{
    (void)state;
    for_each_trial(check_against_one_lane);
    for_each_quantized_trial(check_against_one_lane);
}

enum { ROWS = 2048, DIM = 64, SAMPLES = ROWS * DIM };

/* The hashes are consecutive, which is the hardest case for the generator. */
static void draw(const initializer *init, uint64_t table_key, float *values)
{
    row_view rows = {.shape = {.dim = DIM}, .weights = (char *)values};
    for (uint32_t slot = 0; slot < ROWS; slot++)
        cpu_kernels_at(0)->initialize(&rows, &slot, &(uint64_t){slot}, 1, init, table_key);
}

static uint64_t digest_of(const initializer *init)
{
    static float values[SAMPLES];
    draw(init, 1, values);
    uint64_t digest = 0;
    for (size_t i = 0; i < SAMPLES; i++) digest = hash_combine(digest, bits_of_float(values[i]));
    return digest;
}

/* Recorded on x86-64. They hold every architecture, and every later release, to the same rows. */
static void new_rows_never_change(void **state)
{
    (void)state;
    assert_int_equal(digest_of(&uniform), UINT64_C(0xc16975ab8a157ab7));
    assert_int_equal(digest_of(&normal), UINT64_C(0x703d734d92d1c4f4));
}

/* Turns draws into what should be independent and uniform in [0, 1]. */
static void draw_quantiles(const initializer *init, uint64_t table_key, float *values)
{
    draw(init, table_key, values);
    for (size_t i = 0; i < SAMPLES; i++) {
        double x = values[i];
        values[i] =
            (float)(init->type == INIT_UNIFORM ? (x - init->low) / ((double)init->high - init->low)
                                               : erfc((init->mean - x) / init->std / sqrt(2)) / 2);
        assert_true(values[i] >= 0 && values[i] <= 1);
    }
}

/* Pearson's test on a grid of pairs, which sees both a wrong distribution and a dependence. */
static void assert_pairs_are_uniform(const float *a, const float *b, size_t count)
{
    enum { SIDE = 32, CELLS = SIDE * SIDE };
    int cells[CELLS] = {0};
    for (size_t i = 0; i < count; i++)
        cells[MIN((int)(a[i] * SIDE), SIDE - 1) * SIDE + MIN((int)(b[i] * SIDE), SIDE - 1)]++;
    double expected = (double)count / CELLS, chi_square = 0;
    for (int i = 0; i < CELLS; i++) {
        double excess = cells[i] - expected;
        chi_square += excess * excess / expected;
    }
    assert_true(fabs(chi_square - CELLS) < 5 * sqrt(2 * CELLS));
}

static void elements_rows_and_tables_are_independent_draws(void **state)
{
    (void)state;
    static float table[SAMPLES], next_table[SAMPLES];
    for (int kind = 0; kind < 2; kind++) {
        draw_quantiles(kind ? &normal : &uniform, 1, table);
        draw_quantiles(kind ? &normal : &uniform, 2, next_table);
        assert_pairs_are_uniform(table, next_table, SAMPLES);
        for (size_t lag = 1; lag <= (size_t)2 * DIM; lag *= 2)
            assert_pairs_are_uniform(table, table + lag, SAMPLES - lag);
    }
}

static void the_normal_transform_agrees_with_libm_out_to_the_tails(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (int i = 0; i < 50000; i++) {
        uint32_t radius = (uint32_t)random_next(&seed) >> i % 32,
                 angle = (uint32_t)random_next(&seed);
        double chance = (float)((radius >> 1) | 1) * 0x1p-31;
        double expected = sqrt(-2 * log(chance)) * sin((int32_t)angle * 0x1p-32 * M_PI);
        assert_true(fabs(standard_normal(radius, angle) - expected) < 3e-6);
    }
    assert_true(standard_normal(UINT32_MAX, 1U << 30) == 0);
    assert_true(standard_normal(0, INT32_MAX) > 6.5F);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_variant_gives_the_bits_of_one_lane),
        cmocka_unit_test(new_rows_never_change),
        cmocka_unit_test(elements_rows_and_tables_are_independent_draws),
        cmocka_unit_test(the_normal_transform_agrees_with_libm_out_to_the_tails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
