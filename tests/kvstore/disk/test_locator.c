/* What finds a row in memory: the locator, against a plain array, and the filter. */
#include "kvstore/disk/filter.h"
#include "kvstore/disk/locator.h"
#include "tests/support/testing.h"

enum { UNIVERSE = 50000, TABLES = 2 };

#define NEAR (UINT64_C(5) << 32)

static uint64_t find(const locator *found, uint32_t table, uint64_t hash)
{
    uint64_t address = NO_ADDRESS;
    locator_find(found, table, &hash, 1, &address);
    return address;
}

static void assert_scan_gives(const locator *found, uint32_t table, const uint64_t *addresses)
{
    buffer items = {0};
    size_t listed = 0, expected = 0;
    for (hash_range range = {0, 0}; range.last != UINT64_MAX; range.first = range.last + 1) {
        size_t count = 0;
        assert_ok(locator_scan(found, table, &range, &items, &count));
        for (const sort_item *item = items.data; count--; item++, listed++) {
            assert_true(item->key >= range.first && item->key <= range.last);
            assert_int_equal(item->value, addresses[id_of_hash(item->key)]);
        }
    }
    for (size_t id = 0; id < UNIVERSE; id++) expected += addresses[id] != NO_ADDRESS;
    assert_int_equal(listed, expected);
    buffer_free(&items);
}

static void random_changes_agree_with_a_plain_array(void **state)
{
    (void)state;
    static uint64_t addresses[TABLES][UNIVERSE];
    locator *found;
    assert_ok(locator_create(TABLES, NEAR, &found));
    uint64_t seed = 1;
    for (int change = 0; change < 400000; change++) {
        uint32_t table = (uint32_t)random_below(&seed, TABLES);
        uint64_t id = random_below(&seed, UNIVERSE), kind = random_below(&seed, 8);
        uint64_t *address = &addresses[table][id], hash = hash_of_id(id);
        assert_int_equal(find(found, table, hash), *address);
        if (kind < 5) {
            *address = NEAR - GIB + random_below(&seed, 2 * GIB);
            assert_ok(locator_put(found, table, hash, *address));
        } else {
            /* One in three names another address, and must change nothing. */
            locator_remove(found, table, hash, *address + (kind == 5));
            if (kind != 5) *address = NO_ADDRESS;
        }
    }
    for (uint32_t table = 0; table < TABLES; table++)
        assert_scan_gives(found, table, addresses[table]);
    assert_refused(locator_put(found, 0, 1, NEAR + 3 * GIB), STATUS_IO_ERROR, "index");
    locator_free(found);
}

/* A sweep spills rows in the order of their hashes, and ids may have been picked by their hashes.
 */
static void any_order_of_hashes_takes_at_most_17_bytes_each(void **state)
{
    (void)state;
    enum { COUNT = 200000 };
    for (int shift = 0; shift <= 40; shift += 20) {
        locator *found;
        assert_ok(locator_create(1, NEAR, &found));
        uint64_t step = UINT64_MAX / COUNT >> shift;
        for (uint64_t i = 0; i < COUNT; i++) assert_ok(locator_put(found, 0, i * step, NEAR + i));
        for (uint64_t i = 0; i < COUNT; i++) assert_int_equal(find(found, 0, i * step), NEAR + i);
        assert_in_range(found->bytes, 12 * COUNT, 17 * COUNT);
        locator_free(found);
    }
}

static void a_filter_misses_no_key_and_passes_few_others(void **state)
{
    (void)state;
    enum { KEYS = 100000 };
    static const struct {
        double bits, passed;
    } cases[] = {{12, 0.01}, {8, 0.035}, {2, 0.42}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        key_filter filter;
        assert_ok(filter_init(&filter, KEYS, cases[i].bits));
        for (uint64_t id = 0; id < KEYS; id++) filter_add(&filter, filter_key(1, hash_of_id(id)));
        size_t passed = 0;
        for (uint64_t id = 0; id < KEYS; id++) {
            assert_true(filter_may_hold(&filter, filter_key(1, hash_of_id(id))));
            passed += filter_may_hold(&filter, filter_key(2, hash_of_id(id)));
        }
        assert_in_range(passed, 0, (size_t)(cases[i].passed * KEYS));
        slab_free(&filter.memory);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_changes_agree_with_a_plain_array),
        cmocka_unit_test(any_order_of_hashes_takes_at_most_17_bytes_each),
        cmocka_unit_test(a_filter_misses_no_key_and_passes_few_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
