/* The index and the slabs, against a plain array. */
#include "kvstore/memory/row_set.h"
#include "tests/support/testing.h"

#include <stdio.h>

enum { UNIVERSE = 60000, DIM = 3 };

/* The reference: which of the ids 0 to UNIVERSE - 1 exist. Id 0 has hash 0, like a free way. */
typedef struct model {
    row_set set;
    bool present[UNIVERSE];
} model;

static uint32_t slot_of(const row_set *set, uint64_t id)
{
    uint64_t hash = hash_of_id(id);
    uint32_t slot;
    row_set_find(set, &hash, 1, &slot);
    return slot;
}

static void add_some(model *rows, uint64_t *seed, size_t tries)
{
    assert_ok(row_set_reserve(&rows->set, tries));
    for (size_t i = 0; i < tries; i++) {
        uint64_t id = random_below(seed, UNIVERSE);
        if (rows->present[id]) continue;
        rows->present[id] = true;
        uint32_t slot = row_set_add(&rows->set, hash_of_id(id));
        float *state = row_set_view(&rows->set).state + (size_t)slot * DIM;
        assert_true(state[DIM - 1] == 0);
        state[DIM - 1] = ((float *)row_set_weights(&rows->set, slot))[DIM - 1] = (float)id + 1;
    }
}

static void remove_some(model *rows, uint64_t *seed, uint64_t percent)
{
    static uint32_t slots[UNIVERSE];
    size_t count = 0;
    for (uint64_t id = 0; id < UNIVERSE; id++) {
        if (!rows->present[id] || random_below(seed, 100) >= percent) continue;
        rows->present[id] = false;
        slots[count++] = slot_of(&rows->set, id);
    }
    row_set_remove(&rows->set, slots, count);
    row_set_trim(&rows->set, percent % 2);
}

static void check_contents(const model *rows)
{
    static uint64_t hashes[UNIVERSE];
    static uint32_t slots[UNIVERSE];
    const row_set *set = &rows->set;
    assert_true(index_check_invariants(&set->index, row_set_meta(set), set->count));
    for (uint64_t id = 0; id < UNIVERSE; id++) hashes[id] = hash_of_id(id);
    assert_int_equal(row_set_find(set, hashes, UNIVERSE, slots), UNIVERSE - set->count);
    for (uint64_t id = 0; id < UNIVERSE; id++) {
        float expected = rows->present[id] ? (float)id + 1 : 0;
        assert_true(((const float *)row_set_weights(set, slots[id]))[DIM - 1] == expected);
        assert_true(row_set_view(set).state[(size_t)slots[id] * DIM + DIM - 1] == expected);
    }
    /* With an even hash scale, these have the same positions as the hashes that exist. */
    for (uint64_t id = 0; id < UNIVERSE; id++) hashes[id] ^= UINT64_C(1) << 63;
    assert_int_equal(row_set_find(set, hashes, UNIVERSE, slots), UNIVERSE);
}

static void check_scan(const model *rows, uint64_t *seed)
{
    const row_index *index = &rows->set.index;
    uint64_t first = random_next(seed);
    uint64_t last = first + random_below(seed, UINT64_MAX - first) / (1 + random_below(seed, 50));
    size_t expected = 0;
    for (uint64_t id = 0; id < UNIVERSE; id++)
        expected += rows->present[id] && hash_of_id(id) * index->hash_scale - first <= last - first;
    buffer items = {0};
    size_t count;
    assert_ok(index_scan(index, row_set_meta(&rows->set), first, last, &items, &count));
    assert_int_equal(count, expected);
    for (const sort_item *item = items.data; item < (sort_item *)items.data + count; item++)
        assert_int_equal(item->key, row_set_meta(&rows->set)[item->value].hash);
    sort_items(items.data, count);
    assert_int_equal(drop_repeated_keys(items.data, count), expected);
    buffer_free(&items);
}

static void random_changes_agree_with_a_plain_array(void **state)
{
    (void)state;
    for (uint32_t ranks = 1; ranks <= 6; ranks += ranks < 4 ? 3 : 2) {
        static model rows;
        memset(&rows, 0, sizeof rows);
        uint64_t seed = ranks;
        assert_ok(row_set_init(&rows.set, &(row_shape){DIM, DTYPE_FP32, DIM}, ranks));
        for (int round = 0; round < 40; round++) {
            rows.set.index.probe = (probe_kind)(round % (index_best_probe() + 1));
            add_some(&rows, &seed, random_below(&seed, round < 10 ? 20 : 40000));
            check_scan(&rows, &seed);
            remove_some(&rows, &seed, random_below(&seed, 101));
            check_contents(&rows);
            check_scan(&rows, &seed);
        }
        row_set_free(&rows.set);
    }
}

static void a_row_of_dim_64_costs_304_bytes_and_a_little_room_at_any_size(void **state)
{
    (void)state;
    row_set set;
    assert_ok(row_set_init(&set, &(row_shape){64, DTYPE_FP32, 0}, 1));
    assert_int_equal(row_set_row_bytes(&set), 304);
    for (size_t rows = 20000; rows < 400000; rows += rows / 7) {
        assert_ok(row_set_reserve(&set, rows));
        assert_in_range(row_set_bytes(&set) / rows, 304, 304 + 304 / 32);
    }
    row_set_free(&set);
}

static size_t count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    assert_non_null(maps);
    size_t lines = 0;
    for (int c; (c = getc(maps)) != EOF;) lines += c == '\n';
    (void)fclose(maps);
    return lines;
}

/* A table has two sets, and the unadmitted one is usually empty. */
static void small_sets_need_no_mapping_and_others_one_for_each_slab(void **state)
{
    (void)state;
    enum { TABLES = 128, ALLOCATORS_OWN = 40 };
    static row_set sets[TABLES];
    size_t before = count_mappings();
    for (size_t t = 0; t < TABLES; t++) {
        assert_ok(row_set_init(&sets[t], &(row_shape){4, DTYPE_FP32, 8}, 1));
        assert_ok(row_set_reserve(&sets[t], 100));
    }
    assert_in_range(count_mappings(), 0, before + ALLOCATORS_OWN);
    for (size_t rows = 1500; rows <= 3000; rows += 500)
        for (size_t t = 0; t < TABLES; t++) assert_ok(row_set_reserve(&sets[t], rows));
    assert_in_range(count_mappings(), 0, before + ALLOCATORS_OWN + 4 * TABLES);
    for (size_t t = 0; t < TABLES; t++) row_set_free(&sets[t]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_changes_agree_with_a_plain_array),
        cmocka_unit_test(a_row_of_dim_64_costs_304_bytes_and_a_little_room_at_any_size),
        cmocka_unit_test(small_sets_need_no_mapping_and_others_one_for_each_slab),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
