#include "kvstore/base/crc32c.h"
#include "kvstore/base/sort.h"
#include "kvstore/base/threads.h"
#include "tests/support/testing.h"

#include <string.h>

static void crc32c_gives_the_published_values(void **state)
{
    (void)state;
    assert_int_equal(crc32c(0, "123456789", 9), 0xe3069283);
    assert_int_equal(crc32c(crc32c(0, "1234", 4), "56789", 5), 0xe3069283);
    unsigned char zeros[32] = {0}; /* RFC 3720, B.4 */
    assert_int_equal(crc32c(0, zeros, sizeof zeros), 0x8a9136aa);
}

static int by_key_then_value(const void *left, const void *right)
{
    const sort_item *a = left;
    const sort_item *b = right;
    if (a->key != b->key) return a->key < b->key ? -1 : 1;
    return a->value < b->value ? -1 : a->value > b->value;
}

static void the_sort_is_stable_and_agrees_with_qsort(void **state)
{
    (void)state;
    enum { MOST = 20000 };
    static sort_item items[2 * MOST];
    static sort_item expected[MOST];
    uint64_t seed = 5;
    for (int round = 0; round < 64; round++) {
        size_t count = random_below(&seed, round % 2 ? MOST : 100);
        uint64_t mask = random_next(&seed) >> round;
        for (size_t i = 0; i < count; i++)
            expected[i] = items[i] = (sort_item){random_next(&seed) & mask, i};
        sort_items(items, count);
        qsort(expected, count, sizeof *expected, by_key_then_value);
        assert_int_equal(memcmp(items, expected, count * sizeof *items), 0);
    }
}

static status count_or_fail(void *context, size_t index, unsigned worker)
{
    ((unsigned *)context)[index] += worker < 3;
    return index % 40 == 37 ? FAIL(STATUS_IO_ERROR, "task %zu.", index) : STATUS_OK;
}

static void the_pool_runs_each_task_once_and_reports_the_first_failure(void **state)
{
    (void)state;
    thread_pool *pool;
    assert_ok(pool_create(3, &pool));
    unsigned runs[100] = {0};
    for (int loop = 0; loop < 500; loop++) assert_ok(pool_run(pool, 30, count_or_fail, runs));
    for (size_t i = 0; i < 30; i++) assert_int_equal(runs[i], 500);
    assert_refused(pool_run(pool, 100, count_or_fail, runs), STATUS_IO_ERROR, "task 37.");
    pool_destroy(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(crc32c_gives_the_published_values),
        cmocka_unit_test(the_sort_is_stable_and_agrees_with_qsort),
        cmocka_unit_test(the_pool_runs_each_task_once_and_reports_the_first_failure),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
