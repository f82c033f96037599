/* A program of a later release, on today's library. Each of its structs ends with `grown`. */
#include "tests/compat/program.h"

#include <ebbkv.h>
#include <string.h>

/* The call is refused while the struct uses its new field, and succeeds once that is zero. */
#define assert_needs_zero(pointer, call)                                                           \
    do {                                                                                           \
        (pointer)->grown = UINT64_C(1) << 63;                                                      \
        assert_int_equal(call, EBB_INVALID_ARGUMENT);                                              \
        assert_non_null(strstr(ebb_last_error(), "uses a field"));                                 \
        (pointer)->grown = 0;                                                                      \
        assert_ok(call);                                                                           \
    } while (0)

static ebb_status try_open(const ebb_open_options *options, ebb_store **store)
{
    ebb_config *config;
    assert_ok(ebb_config_create(&config));
    assert_ok(ebb_config_parse(config, "{threads: 1, optimizer: {type: sgd, lr: 0.5}, "
                                       "tables: [{name: t, dim: 1}]}"));
    ebb_status result = ebb_open(config, options, store);
    ebb_config_destroy(config);
    return result;
}

static void options_may_not_use_a_new_field(void **state)
{
    (void)state;
    ebb_store *store;
    ebb_comm *comm = GUARDED(ebb_comm, .world_size = 1);
    ebb_open_options *options = GUARDED(ebb_open_options, .comm = comm);
    assert_needs_zero(options, try_open(options, &store));
    assert_ok(ebb_close(store, false));
    assert_needs_zero(comm, try_open(options, &store));
    assert_ok(ebb_close(store, false));

    char id[EBB_NCCL_ID_BYTES];
    assert_ok(ebb_nccl_id(id));
    ebb_nccl_options *nccl = GUARDED(ebb_nccl_options, .world_size = 1, .id = id);
    assert_needs_zero(nccl, ebb_nccl_comm_create(nccl, &comm));
    ebb_nccl_comm_destroy(comm);

    ebb_comm *host = GUARDED(ebb_comm, .world_size = 1, .grown = 1);
    assert_int_equal(ebb_nccl_comm_create(GUARDED(ebb_nccl_options, .host = host), &comm),
                     EBB_INVALID_ARGUMENT);
    assert_non_null(strstr(ebb_last_error(), "host uses a field"));
}

static void batches_and_rows_may_not_use_a_new_field(void **state)
{
    (void)state;
    ebb_store *store;
    assert_ok(try_open(NULL, &store));
    const uint64_t id = 1;
    float value = 10, pooled = 0;
    ebb_rows *rows = GUARDED(ebb_rows, .values = &value);
    assert_needs_zero(rows, ebb_write(store, "t", &id, 1, rows));

    ebb_input *input = GUARDED(ebb_input, .ids = &id, .num_ids = 1, .offsets = (int64_t[]){0, 1},
                               .num_offsets = 2, .weights = (float[]){2});
    ebb_output *output = GUARDED(ebb_output, .pooled = &pooled, .pooled_len = 1);
    assert_needs_zero(input, ebb_prefetch(store, input));
    assert_needs_zero(input, ebb_lookup(store, input, output));
    assert_needs_zero(output, ebb_lookup(store, input, output));
    assert_floats(&pooled, 20);

    float grads[] = {1, 3}, weight_grad;
    const ebb_gradient array[] = {{.size = sizeof *array, .pooled = &grads[0], .pooled_len = 1},
                                  {.size = sizeof *array,
                                   .pooled = &grads[1],
                                   .pooled_len = 1,
                                   .weight_grads = &weight_grad}};
    ebb_gradient *gradients = guarded_copy(array, sizeof array);
    assert_needs_zero(input, ebb_forward(store, input, output, &gradients[0].batch));
    assert_needs_zero(output, ebb_forward(store, input, output, &gradients[1].batch));
    assert_needs_zero(&gradients[1], ebb_weight_grads(store, &gradients[1]));
    assert_floats(&weight_grad, 30);
    assert_needs_zero(&gradients[1], ebb_backward(store, gradients, 2, 1));
    assert_needs_zero(rows, ebb_read(store, "t", &id, 1, rows));
    assert_floats(&value, 10 - 0.5F * 2 * (1 + 3));

    uint64_t listed;
    size_t count;
    assert_needs_zero(rows, ebb_items(store, "t", &(ebb_cursor){0}, 1, &listed, rows, &count));
    assert_true(count == 1 && listed == id);
    assert_ok(ebb_close(store, false));
}

#define assert_zeroes(pointer, call)                                                               \
    do {                                                                                           \
        (pointer)->grown = UINT64_MAX;                                                             \
        assert_ok(call);                                                                           \
        assert_int_equal((pointer)->grown, 0);                                                     \
        assert_int_equal((pointer)->size, sizeof *(pointer));                                      \
    } while (0)

static void a_new_field_of_a_result_is_zeroed(void **state)
{
    (void)state;
    ebb_store *store;
    assert_ok(try_open(NULL, &store));
    assert_ok(ebb_write(store, "t", &(uint64_t){1}, 1, GUARDED(ebb_rows, .values = &(float){1})));
    assert_ok(ebb_evict(store));

    ebb_table_info *table = GUARDED(ebb_table_info);
    assert_zeroes(table, ebb_table_at(store, 0, table));
    assert_true(table->lr == 0.5);
    ebb_feature_info *feature = GUARDED(ebb_feature_info);
    assert_zeroes(feature, ebb_feature_at(store, 0, feature));
    assert_int_equal(feature->dim, 1);
    ebb_store_stats *stats = GUARDED(ebb_store_stats);
    assert_zeroes(stats, ebb_stats(store, stats));
    assert_int_equal(stats->rounds, 1);
    ebb_table_stats *table_stats = GUARDED(ebb_table_stats);
    assert_zeroes(table_stats, ebb_stats_table(store, "t", table_stats));
    assert_int_equal(table_stats->rows_in_memory, 1);
    ebb_round_stats *round = GUARDED(ebb_round_stats);
    assert_zeroes(round, ebb_stats_round(store, 0, round));
    assert_int_equal(round->triggers, EBB_TRIGGER_MANUAL);
    assert_ok(ebb_close(store, false));
}

int main(int argc, char **argv)
{
    require_library(ebb_version(), argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(options_may_not_use_a_new_field),
        cmocka_unit_test(batches_and_rows_may_not_use_a_new_field),
        cmocka_unit_test(a_new_field_of_a_result_is_zeroed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
