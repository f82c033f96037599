/* Corner cases of ids, batches and rows. */
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <string.h>

enum { DIM = 4 };

static ebb_store *open_plain(void)
{
    return open_store("{optimizer: {type: adagrad, lr: 0.5}, eviction: {triggers: {ID_COUNT: "
                      "{above: 1M, target: 0}}}, tables: [{name: t, dim: 4}]}");
}

static void no_id_is_reserved(void **state)
{
    (void)state;
    const uint64_t ids[] = {0, -1, -2, -3, -4, UINT64_C(1) << 63, id_of_hash(UINT64_MAX)};
    float written[COUNT_OF(ids) * DIM];
    for (size_t i = 0; i < COUNT_OF(written); i++) written[i] = (float)i + 1;
    ebb_store *store = open_plain();
    assert_ok(ebb_write(store, "t", ids, COUNT_OF(ids),
                        &(ebb_rows){sizeof(ebb_rows), .values = written}));
    simple_call call = call_of(store, "t", ids, COUNT_OF(ids));
    for (int on_disk = 0; on_disk < 2; on_disk++) {
        assert_ok(ebb_lookup(store, &call.input, &call.output));
        assert_memory_equal(call.output.pooled, written, sizeof written);
        assert_int_equal(contents_of(store, "t").rows, COUNT_OF(ids));
        assert_ok(ebb_evict(store));
    }
    assert_ok(ebb_erase(store, "t", ids, COUNT_OF(ids)));
    assert_int_equal(contents_of(store, "t").rows, 0);
    call_free(&call);
    close_store(store);
}

static void empty_bags_give_zeros(void **state)
{
    (void)state;
    ebb_store *store = open_store("tables: [{name: t, dim: 4, features: [sum, {name: mean, "
                                  "pooling: mean}, {name: each, pooling: none}]}]");
    const int64_t offsets[3 * 2 + 1] = {0};
    const float zeros[2 * 2 * DIM] = {0};
    for (size_t samples = 0; samples <= 2; samples += 2) {
        float pooled[COUNT_OF(zeros)];
        memset(pooled, 0xff, sizeof pooled);
        ebb_input input = {
            .size = sizeof input, .offsets = offsets, .num_offsets = 3 * samples + 1};
        ebb_output output = {sizeof output, samples ? pooled : NULL, samples * 2 * DIM, NULL};
        ebb_gradient gradient = {
            .size = sizeof gradient, .pooled = output.pooled, .pooled_len = output.pooled_len};
        assert_ok(ebb_prefetch(store, &input));
        assert_ok(ebb_forward(store, &input, &output, &gradient.batch));
        assert_memory_equal(pooled, zeros, output.pooled_len * sizeof(float));
        assert_ok(ebb_backward(store, &gradient, 1, 1));
        assert_ok(ebb_lookup(store, &input, &output));
    }
    assert_int_equal(contents_of(store, "t").rows, 0);
    close_store(store);
}

static void every_occurrence_counts_but_not_in_a_lookup(void **state)
{
    (void)state;
    uint64_t ids[50];
    for (size_t i = 0; i < COUNT_OF(ids); i++) ids[i] = 9;
    ebb_store *store = open_plain();
    simple_call call = call_of(store, "t", ids, COUNT_OF(ids));
    assert_ok(ebb_lookup(store, &call.input, &call.output));
    assert_int_equal(stats_of_table(store, "t").unknown, 50);
    assert_ok(call_train(&call, store));
    assert_ok(ebb_lookup(store, &call.input, &call.output));
    float count = 0;
    assert_ok(ebb_read(store, "t", ids, 1, &(ebb_rows){sizeof(ebb_rows), .counts = &count}));
    assert_true(count == 50);
    assert_int_equal(stats_of_table(store, "t").inserts, 1);
    call_free(&call);
    close_store(store);
}

static void a_new_row_inherits_nothing_from_its_slot(void **state)
{
    (void)state;
    ebb_store *used = open_plain(), *fresh = open_plain();
    uint64_t *old_ids = id_range(0, 1000);
    train_ids(used, "t", old_ids, 1000);
    assert_ok(ebb_erase(used, "t", old_ids, 1000));
    assert_int_equal(train_range(used, "t", 900, 500), train_range(fresh, "t", 900, 500));
    assert_int_equal(contents_of(used, "t").rows, 500);
    assert_int_equal(contents_of(used, "t").digest, contents_of(fresh, "t").digest);
    free(old_ids);
    close_store(used);
    close_store(fresh);
}

/* The erasure also moves the batch's other rows into the holes. */
static void an_erased_row_s_gradient_reaches_no_other_row(void **state)
{
    (void)state;
    ebb_store *erasing = open_plain(), *expected = open_plain();
    simple_call call = call_of_range(erasing, "t", 0, 100);
    assert_ok(call_forward(&call, erasing));
    assert_ok(ebb_erase(erasing, "t", call.input.ids, 40));
    train_range(erasing, "t", 0, 20);
    assert_ok(ebb_backward(erasing, &call.gradient, 1, 1));

    train_range(expected, "t", 0, 20);
    train_range(expected, "t", 40, 60);
    assert_int_equal(contents_of(erasing, "t").digest, contents_of(expected, "t").digest);
    call_free(&call);
    close_store(erasing);
    close_store(expected);
}

static void items_gives_each_row_once_while_rows_move(void **state)
{
    (void)state;
    enum { ROWS = 3000, CHUNK = 100 };
    ebb_store *store = open_plain();
    train_range(store, "t", 0, ROWS);
    uint8_t seen[2 * ROWS] = {0};
    uint64_t seed = 1;
    for (ebb_cursor cursor = {0}; !cursor.done;) {
        uint64_t ids[CHUNK];
        size_t count = 0;
        assert_ok(ebb_items(store, "t", &cursor, CHUNK, ids, &(ebb_rows){.size = sizeof(ebb_rows)},
                            &count));
        for (size_t i = 0; i < count; i++) assert_int_equal(seen[ids[i]]++, 0);
        train_range(store, "t", random_below(&seed, ROWS), 500);
        if (!random_below(&seed, 8)) assert_ok(ebb_evict(store));
    }
    assert_null(memchr(seen, 0, ROWS));
    close_store(store);
}

/* Takes 4.1 GiB. Rows take their slots in order, so the last ones lie past 2^31 elements. */
static void a_table_may_pass_2_to_the_31_elements(void **state)
{
    (void)state;
    if (!long_tests() || SANITIZED) skip();
    enum { BATCH = 1024, BATCHES = 514 };
    const char *config = "{optimizer: sgd, eviction: {action: keep}, tables: [{name: t, dim: 4096, "
                         "dtype: fp16}]}";
    ebb_store *large = open_store("%s", config), *small = open_store("%s", config);
    simple_call call = call_of_range(large, "t", 0, BATCH);
    for (uint64_t id = 0; id < (uint64_t)BATCH * BATCHES; id++) {
        ((uint64_t *)call.input.ids)[id % BATCH] = id;
        if ((id + 1) % BATCH) continue;
        assert_ok(ebb_forward(large, &call.input, &call.output, &call.gradient.batch));
        assert_ok(ebb_release(large, call.gradient.batch));
    }
    assert_int_equal(stats_of_table(large, "t").rows_in_memory, BATCH * BATCHES);
    assert_ok(ebb_erase(large, "t", &(uint64_t){2 * BATCH}, 1));
    for (int pass = 0; pass < 2; pass++)
        for (uint64_t first = 0; first < (uint64_t)BATCH * BATCHES; first += BATCH * (BATCHES - 2))
            assert_int_equal(train_range(large, "t", first, 2 * BATCH),
                             train_range(small, "t", first, 2 * BATCH));
    call_free(&call);
    close_store(large);
    close_store(small);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_id_is_reserved),
        cmocka_unit_test(empty_bags_give_zeros),
        cmocka_unit_test(every_occurrence_counts_but_not_in_a_lookup),
        cmocka_unit_test(a_new_row_inherits_nothing_from_its_slot),
        cmocka_unit_test(an_erased_row_s_gradient_reaches_no_other_row),
        cmocka_unit_test(items_gives_each_row_once_while_rows_move),
        cmocka_unit_test(a_table_may_pass_2_to_the_31_elements),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
