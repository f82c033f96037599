/* Each refusal names its cause, and changes nothing. */
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <math.h>
#include <string.h>

enum { IDS = 6, DIM = 4 };

/* A store with rows and an open batch, and a good call on new ids for a test to spoil. */
static ebb_store *store;
static simple_call call, opened;
static uint64_t fingerprint_at_start;

static uint64_t fingerprint(void)
{
    ebb_store_stats stats = stats_of(store);
    ebb_table_stats table = stats_of_table(store, "t");
    ebb_table_info info = {.size = sizeof info};
    assert_ok(ebb_table_at(store, 0, &info));
    uint64_t facts[] = {stats.step, stats.open_batches, digest_bytes(0, &table, sizeof table),
                        contents_of(store, "t").digest, contents_of(store, "scored").digest};
    return digest_bytes(digest_bytes(0, &info.lr, sizeof info.lr), facts, sizeof facts);
}

static int set_up(void **state)
{
    (void)state;
    store = open_store("{optimizer: adam, tables: [{name: t, dim: 4, features: [t, {name: each, "
                       "pooling: none}]}, {name: scored, dim: 4, eviction: {order: score}}]}");
    step_at(store, 0);
    opened = call_of_range(store, "t", 0, IDS);
    assert_ok(call_forward(&opened, store));
    call = call_of_range(store, "t", IDS / 2, IDS);
    fingerprint_at_start = fingerprint();
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    assert_int_equal(fingerprint(), fingerprint_at_start);
    assert_ok(ebb_backward(store, &opened.gradient, 1, 1));
    assert_int_not_equal(fingerprint(), fingerprint_at_start);
    call_free(&call);
    call_free(&opened);
    close_store(store);
    return 0;
}

#define assert_invalid(result, cause) assert_refused(result, EBB_INVALID_ARGUMENT, cause)

static ebb_status forward(const ebb_input *input, const ebb_output *output)
{
    ebb_batch batch;
    return ebb_forward(store, input, output, &batch);
}

static void assert_input_refused(ebb_input input, const char *cause)
{
    assert_invalid(forward(&input, &call.output), cause);
    assert_invalid(ebb_lookup(store, &input, &call.output), cause);
    assert_invalid(ebb_prefetch(store, &input), cause);
}

/* The good call's input, with one field changed. */
#define INPUT_WITH(field, value)                                                                   \
    __extension__({                                                                                \
        ebb_input changed = call.input;                                                            \
        changed.field = value;                                                                     \
        changed;                                                                                   \
    })

static void bad_offsets(void **state)
{
    (void)state;
    static const struct {
        int64_t offsets[IDS + 1];
        const char *cause;
    } cases[] = {
        {{0, 1, 3, 2, 4, 5, 6}, "offsets[3] is 2, less than the 3 before it"},
        {{0, 1, -2, 3, 4, 5, 6}, "offsets[2] is negative"},
        {{0, INT64_MIN, 0, 3, 4, 5, 6}, "offsets[1] is negative"},
        {{0, 1, 2, 3, 4, 5, 7}, "offsets[6] is 7, past the end of the 6 ids"},
        {{0, 1, INT64_MAX, 3, 4, 5, 6}, "offsets[2] is 9223372036854775807, past the end"},
        {{1, 1, 2, 3, 4, 5, 6}, "offsets[0] is 1, but must be 0"},
        {{0, 1, 2, 3, 4, 5, 5}, "offsets[6] is 5, but the last must be the number of ids, 6"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_input_refused(INPUT_WITH(offsets, cases[i].offsets), cases[i].cause);
    assert_input_refused(INPUT_WITH(offsets, NULL), "there are no offsets");
    assert_input_refused(INPUT_WITH(num_offsets, 0), "there are no offsets");
    ebb_input all_features = INPUT_WITH(features, NULL);
    all_features.num_offsets = IDS;
    assert_input_refused(all_features, "offsets has 6 entries, but 3 features");
}

static void bad_inputs(void **state)
{
    (void)state;
    const char *unknown[] = {"tt"}, *missing[] = {NULL}, *scored[] = {"scored"};
    assert_input_refused(INPUT_WITH(ids, NULL), "ids is NULL");
    assert_input_refused(INPUT_WITH(features, unknown), "no feature named \"tt\"");
    assert_input_refused(INPUT_WITH(features, missing), "a feature's name is NULL");
    assert_input_refused(INPUT_WITH(num_features, 0), "features, not 0");
    assert_input_refused(INPUT_WITH(size, 0), "input.size is 0");

    const float bad[IDS] = {0, 0, NAN};
    ebb_input inputs[] = {INPUT_WITH(weights, bad), INPUT_WITH(scores, bad),
                          INPUT_WITH(features, scored)};
    assert_invalid(forward(&inputs[0], &call.output), "weights[2] is not finite");
    assert_invalid(forward(&inputs[1], &call.output), "scores[2] is not finite");
    assert_invalid(forward(&inputs[2], &call.output), "\"scored\" has `order: score`");
}

static void bad_outputs(void **state)
{
    (void)state;
    ebb_output output = call.output;
    output.pooled_len--;
    assert_invalid(forward(&call.input, &output), "has 23 floats, but must have 6 x 4");
    output = (ebb_output){.size = sizeof output, .pooled_len = call.output.pooled_len};
    assert_invalid(forward(&call.input, &output), "the pooled output is NULL");
    const char *unpooled[] = {"each"};
    ebb_input input = INPUT_WITH(features, unpooled);
    assert_invalid(forward(&input, &(ebb_output){.size = sizeof output}), "\"each\" has `pooling");
    assert_invalid(forward(&call.input, NULL), "output is NULL");
    assert_invalid(ebb_forward(store, &call.input, &call.output, NULL), "batch is NULL");
    assert_invalid(ebb_forward(NULL, &call.input, &call.output, &(ebb_batch){0}), "store is NULL");
}

/* The arrays hold six ids, so reading or allocating for the count given would show. */
static void too_many_ids(void **state)
{
    (void)state;
    const size_t counts[] = {GIB + 1, SIZE_MAX};
    ebb_rows rows = {.size = sizeof rows, .values = call.output.pooled};
    int32_t owners[6];
    resources_cap();
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const char *cause = "at most 1073741824 ids";
        assert_input_refused(INPUT_WITH(num_ids, counts[i]), cause);
        assert_input_refused(INPUT_WITH(num_offsets, counts[i]), cause);
        assert_invalid(ebb_write(store, "t", call.input.ids, counts[i], &rows), cause);
        assert_invalid(ebb_erase(store, "t", call.input.ids, counts[i]), cause);
        assert_invalid(ebb_read(store, "t", call.input.ids, counts[i], &rows), cause);
        assert_invalid(ebb_owner(store, call.input.ids, counts[i], owners), cause);
    }
    resources_uncap();
}

static void a_struct_of_another_size(void **state)
{
    (void)state;
    for (int extra = -8; extra <= 8; extra += 16) {
        assert_input_refused(INPUT_WITH(size, sizeof(ebb_input) + extra), "build against");

        ebb_gradient gradients[] = {opened.gradient, opened.gradient};
        gradients[1].size += extra;
        assert_invalid(ebb_backward(store, gradients, 2, 1), "gradient.size is");

        ebb_store_stats stats = {.size = sizeof stats + extra, .step = 77};
        assert_invalid(ebb_stats(store, &stats), "stats.size is");
        assert_int_equal(stats.step, 77);

        ebb_store *none;
        ebb_comm *made, comm = {.size = sizeof comm + extra, .world_size = 1};
        assert_invalid(try_open(&none, &(ebb_open_options){.comm = &comm}, "{}"), "comm.size is");
        ebb_nccl_options nccl = {.size = sizeof nccl, .host = &comm};
        assert_invalid(ebb_nccl_comm_create(&nccl, &made), "host.size is");
    }
}

static void gradients_that_are_not_finite(void **state)
{
    (void)state;
    float *last = (float *)&opened.gradient.pooled[IDS * DIM - 1];
    const float values[] = {NAN, INFINITY, -INFINITY};
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        *last = values[i];
        assert_refused(ebb_backward(store, &opened.gradient, 1, 1), EBB_NOT_FINITE, "gradient[23]");
        *last = 1;
        assert_refused(ebb_backward(store, &opened.gradient, 1, values[i]), EBB_NOT_FINITE,
                       "grad_scale");
    }
}

static void bad_batches(void **state)
{
    (void)state;
    ebb_gradient gradients[] = {opened.gradient, opened.gradient};
    assert_invalid(ebb_backward(store, gradients, 2, 1), "names batch 1 twice");
    gradients[1].batch = 99;
    assert_invalid(ebb_backward(store, gradients, 2, 1), "batch 99 is not open");
    assert_invalid(ebb_release(store, 0), "batch 0 is not open");
    assert_invalid(ebb_backward(store, NULL, 1, 1), "gradients is NULL");
    gradients[0].weight_grads = call.output.pooled;
    assert_invalid(ebb_backward(store, gradients, 1, 1), "the batch had no weights");
    gradients[1] = opened.gradient;
    gradients[1].pooled_len++;
    assert_invalid(ebb_backward(store, gradients + 1, 1, 1), "gradient has 25 floats");

    simple_call empty = call_of_range(store, "t", 0, 0);
    assert_ok(call_train(&empty, store));
    assert_invalid(ebb_backward(store, &empty.gradient, 1, 1), "has had its backward");
    call_free(&empty);
}

static void bad_rows(void **state)
{
    (void)state;
    float good[IDS * 2 * DIM] = {0}, infinite[IDS * 2 * DIM] = {0, INFINITY};
    float negative[IDS * 2 * DIM] = {[1] = -1, [DIM + 1] = -1};
    const struct {
        ebb_rows rows;
        const char *cause;
    } cases[] = {
        {{sizeof(ebb_rows), .values = NULL}, "rows.values is NULL"},
        {{sizeof(ebb_rows), .values = infinite}, "values[1] is not finite"},
        {{sizeof(ebb_rows), .values = good, .state = infinite}, "state[1] is not finite"},
        {{sizeof(ebb_rows), .values = good, .state = negative}, "state[5] is a sum of squares"},
        {{sizeof(ebb_rows), .values = good, .counts = negative}, "counts[1] is negative"},
        {{sizeof(ebb_rows), .values = good, .scores = infinite}, "scores[1] is not finite"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_invalid(ebb_write(store, "t", call.input.ids, IDS, &cases[i].rows), cases[i].cause);
    assert_invalid(ebb_erase(store, "each", call.input.ids, IDS), "no table named \"each\"");
    assert_invalid(ebb_read(store, "t", NULL, 1, &cases[0].rows), "ids is NULL");
    assert_invalid(
        ebb_items(store, "t", &(ebb_cursor){0}, 0, &(uint64_t){0}, &cases[0].rows, &(size_t){0}),
        "capacity is 0");
}

static void bad_numbers(void **state)
{
    (void)state;
    assert_invalid(ebb_set_lr(store, -1, NULL), "lr must be finite and not negative");
    assert_invalid(ebb_set_lr(store, NAN, NULL), "lr must be finite");
    assert_invalid(ebb_set_lr(store, 1, "u"), "no table named \"u\"");
    assert_invalid(ebb_step(store, &(double){NAN}, NULL), "now is nan");
    assert_invalid(ebb_step(store, &(double){1.7e12}, NULL), "must be in seconds");
    assert_invalid(ebb_stats_round(store, 0, &(ebb_round_stats){.size = sizeof(ebb_round_stats)}),
                   "there are 0 rounds");
}

static void bad_configs(void **state)
{
    (void)state;
    ebb_store *none;
    assert_refused(try_open(&none, NULL, "{}"), EBB_BAD_CONFIG, "no tables");
    assert_refused(try_open(&none, NULL, "tables: [{name: t, dim: 4097}]"), EBB_BAD_CONFIG, "dim");
    assert_refused(try_open(&none, &(ebb_open_options){.readonly = true}, "{}"), EBB_BAD_CONFIG,
                   "needs a `path`");
    ebb_comm comm = {.size = sizeof comm, .world_size = 2};
    assert_invalid(try_open(&none, &(ebb_open_options){.comm = &comm}, "{}"), "lacks all_reduce");
    assert_null(none);
}

#define REFUSES(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        REFUSES(bad_offsets),
        REFUSES(bad_inputs),
        REFUSES(bad_outputs),
        REFUSES(too_many_ids),
        REFUSES(a_struct_of_another_size),
        REFUSES(gradients_that_are_not_finite),
        REFUSES(bad_batches),
        REFUSES(bad_rows),
        REFUSES(bad_numbers),
        REFUSES(bad_configs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
