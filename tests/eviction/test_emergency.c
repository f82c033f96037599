/* A program of its own, as the heap that other tests leave behind hides what a spill costs. */
#include "tests/eviction/overfill.h"
#include "tests/support/process.h"

static void a_call_that_would_pass_the_floor_spills_first(void **state)
{
    (void)state;
    enum { BATCH = 1000, ROWS = 400 * BATCH };
    logs_capture();
    ebb_store *store = open_with_room(64 * MIB, "{action: drop}");
    take_peak_resident_bytes();
    for (uint64_t first = 0; first < ROWS; first += BATCH) train_range(store, "t", first, BATCH);
    ebb_store_stats stats = stats_of(store);
    assert_in_range(take_peak_resident_bytes(), 0, stats.total_bytes);
    assert_int_equal(stats.rounds, 0);
    assert_true(stats.emergencies > 0);
    assert_in_range(logs_count(EBB_LOG_WARNING, "spills alone"), 1, 7);
    assert_int_equal(count_found(store, "t", 0, ROWS), ROWS);
    close_store(store);
}

int main(void)
{
    if (SANITIZED) return SKIPPED;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_that_would_pass_the_floor_spills_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
