#include "tests/support/mpi/world.h"

/* Dense ids, and strides that would all land on one rank under `id % ranks`. */
static void any_number_of_ranks_splits_evenly(void **state)
{
    (void)state;
    enum { EACH = 20000 };
    const uint64_t strides[] = {1, (uint64_t)ranks, UINT64_C(1) << 32};
    for (size_t s = 0; s < COUNT_OF(strides); s++) {
        ebb_store *store = open_together("{threads: 1, tables: [{name: t, dim: 1}]}");
        uint64_t *ids = id_range((uint64_t)rank * EACH, EACH);
        for (size_t i = 0; i < EACH; i++) ids[i] *= strides[s];
        train_ids(store, "t", ids, EACH);
        uint64_t rows = contents_of(store, "t").rows;
        assert_in_range(rows, EACH * 97 / 100, EACH * 103 / 100);
        assert_int_equal(sum_over_ranks(rows), EACH * ranks);
        free(ids);
        assert_ok(ebb_close(store, true));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {ON_ALL_RANKS(any_number_of_ranks_splits_evenly)};
    return run_in_world(tests);
}
