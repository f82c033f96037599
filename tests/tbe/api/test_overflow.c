/* Finite gradients that overflow a weight or its optimizer state, on every variant of the kernels.
 */
#include "tbe/kernels/kernels.h"
#include "tests/support/stores.h"

#include <float.h>

enum { DIM = 19, STATE = 2 * DIM + 1 };

static const char *const OPTIMIZERS[] = {
    "sgd", "adagrad", "rowwise_adagrad", "adam", "partial_rowwise_adam", "ftrl"};
static const char *const DTYPES[] = {"fp32", "fp16", "bf16"};

typedef struct whole_row {
    float values[DIM], state[STATE];
} whole_row;

/* One id, in that many bags, each with the gradient. Returns the row, which must be finite. */
static whole_row update(ebb_store *store, size_t bags, float gradient)
{
    uint64_t ids[] = {7, 7, 7};
    simple_call call = call_of(store, "t", ids, bags);
    assert_ok(call_forward(&call, store));
    for (size_t i = 0; i < bags * DIM; i++)
        ((float *)call.gradient.pooled)[i] = i % DIM % 2 ? gradient : -gradient;
    assert_ok(ebb_backward(store, &call.gradient, 1, 1));
    call_free(&call);
    whole_row row = {0};
    assert_ok(ebb_read(store, "t", ids, 1,
                       &(ebb_rows){sizeof(ebb_rows), .values = row.values, .state = row.state}));
    for (size_t i = 0; i < DIM; i++) assert_true(isfinite(row.values[i]));
    for (size_t i = 0; i < STATE; i++) assert_true(isfinite(row.state[i]));
    return row;
}

static ebb_store *open_with(const char *optimizer, const char *type, const char *more)
{
    return open_store("{threads: 1, optimizer: {type: %s, %s}, tables: [{name: t, dim: %d, dtype: "
                      "%s}]}",
                      optimizer, more, DIM, type);
}

static void check_overflows(const char *optimizer, const char *type)
{
    /* The square overflows, or the sum of two gradients does. Either leaves the row as it was. */
    ebb_store *store = open_with(optimizer, type, "lr: 0.1");
    whole_row before = update(store, 1, 1);
    whole_row after = update(store, 2, FLT_MAX);
    if (optimizer != OPTIMIZERS[0]) after = update(store, 1, 1e30F);
    assert_memory_equal(&after, &before, sizeof before);
    after = update(store, 1, 1);
    for (size_t i = 0; i < DIM; i++) assert_true(fabsf(after.values[i] - before.values[i]) > 0.01F);
    /* Each square fits, but their sum does not. */
    for (int i = 0; i < 8; i++) update(store, 1, 1.8e19F);
    close_store(store);

    const char *const extremes[] = {"lr: 3e38", "lr: 10, eps: 2e-38", "lr: 1, weight_decay: 1e15"};
    for (size_t i = 0; i < COUNT_OF(extremes); i++) {
        store = open_with(optimizer, type, extremes[i]);
        for (int step = 0; step < 5; step++) update(store, 3, (float)step);
        close_store(store);
    }
}

static void a_row_stays_finite_and_goes_on_learning(void **state)
{
    (void)state;
    for (size_t k = 0; cpu_kernels_at(k); k++) {
        assert_int_equal(setenv("EBBKV_KERNELS", cpu_kernels_at(k)->name, 1), 0);
        for (size_t o = 0; o < COUNT_OF(OPTIMIZERS); o++)
            for (size_t d = 0; d < COUNT_OF(DTYPES); d++) check_overflows(OPTIMIZERS[o], DTYPES[d]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_row_stays_finite_and_goes_on_learning)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
