#include "kvstore/row/row.h"
#include "tests/support/testing.h"

static void the_hash_is_fixed_and_inverts(void **state)
{
    (void)state;
    /* SplitMix64's first output for seed 0. */
    assert_int_equal(hash_of_id(UINT64_C(0x9e3779b97f4a7c15)), UINT64_C(0xe220a8397b1dcdaf));
    uint64_t seed = 1;
    for (int i = 0; i < 100000; i++) {
        uint64_t id = random_next(&seed) >> (i % 64);
        assert_int_equal(id_of_hash(hash_of_id(id)), id);
    }
}

static void owners_ranges_tile_all_hashes(void **state)
{
    (void)state;
    for (uint32_t ranks = 1; ranks <= 1024; ranks++) {
        assert_int_equal(owner_range(0, ranks).first, 0);
        assert_int_equal(owner_range(ranks - 1, ranks).last, UINT64_MAX);
        for (uint32_t rank = 0; rank < ranks; rank++) {
            assert_int_equal(hash_owner(owner_range(rank, ranks).first, ranks), rank);
            assert_int_equal(hash_owner(owner_range(rank, ranks).last, ranks), rank);
        }
    }
}

static void decay_agrees_with_libm(void **state)
{
    (void)state;
    for (int whole = 0; whole < 100; whole++) assert_true(half_to_the(whole) == exp2(-whole));
    for (int i = 0; i < 10000; i++)
        assert_true(fabs(half_to_the(i * 0.0123) / exp2(-i * 0.0123) - 1) < 1e-7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hash_is_fixed_and_inverts),
        cmocka_unit_test(owners_ranges_tile_all_hashes),
        cmocka_unit_test(decay_agrees_with_libm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
