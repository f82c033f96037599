/* `order: auto` reads fewer rows than `lru` where popularity lasts, and no more where it is brief.
 */
#include "tests/eviction/skewed.h"

enum { WARMUP_STEPS = 200, STEPS = 400, SESSION_STEPS = 4 };

typedef uint64_t (*id_stream)(uint64_t *seed, uint64_t step);

static uint64_t lasting(uint64_t *seed, uint64_t step)
{
    (void)step;
    return popular_id(seed);
}

static uint64_t drifting(uint64_t *seed, uint64_t step)
{
    return (popular_id(seed) + (STEPS - step) * 30) % IDS;
}

static uint64_t shifting(uint64_t *seed, uint64_t step)
{
    return (popular_id(seed) + step / 100 * 5000) % IDS;
}

/* Each step starts the sessions of some users, who then come back in the next few. */
static uint64_t in_sessions(uint64_t *seed, uint64_t step)
{
    uint64_t start = step - random_below(seed, 3 * SESSION_STEPS);
    return hash_combine(start, random_below(seed, BATCH / SESSION_STEPS)) % IDS;
}

typedef struct outcome {
    uint64_t reads, digest;
} outcome;

static outcome play(id_stream stream, const char *eviction)
{
    ebb_store *store = open_store("{eviction: {check_interval: 2, %s}, " TABLES "}", eviction);
    uint64_t seed = 1, ids[BATCH];
    outcome played = {0};
    fill(store);
    for (uint64_t step = 0; step < STEPS; step++) {
        if (step == WARMUP_STEPS) played.reads = stats_of_table(store, "t").disk_reads;
        for (size_t i = 0; i < BATCH; i++) ids[i] = stream(&seed, step);
        played.digest += train_ids(store, "t", ids, BATCH);
        step_at(store, 0);
    }
    played.reads = stats_of_table(store, "t").disk_reads - played.reads;
    played.digest += contents_of(store, "t").digest;
    close_store(store);
    return played;
}

static void it_reads_fewer_rows_than_lru_or_as_many(void **state)
{
    (void)state;
    const struct {
        const char *name;
        id_stream stream;
        double most;
    } cases[] = {{"lasting", lasting, 0.85},
                 {"drifting", drifting, 1.02},
                 {"shifting", shifting, 1.02},
                 {"sessions", in_sessions, 1.02}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        outcome lru = play(cases[i].stream, "order: lru, triggers: {" SEVENTH "}");
        outcome own = play(cases[i].stream, "triggers: {" SEVENTH "}");
        print_message("%s: %.3f\n", cases[i].name, (double)own.reads / (double)lru.reads);
        assert_in_range(own.reads, STEPS, cases[i].most * (double)lru.reads);
        assert_int_equal(own.digest, lru.digest);
    }
}

static void a_table_that_drops_has_no_probation(void **state)
{
    (void)state;
#define DROPS "action: drop, expire: {triggers: [ITERATION]}, triggers: {ITERATION: {every: 50}, "
    outcome lru = play(lasting, "order: lru, " DROPS SEVENTH "}");
    outcome own = play(lasting, DROPS SEVENTH "}");
    assert_in_range(own.reads, MAX(lru.reads, STEPS), lru.reads);
    assert_int_equal(own.digest, lru.digest);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(it_reads_fewer_rows_than_lru_or_as_many),
                                       cmocka_unit_test(a_table_that_drops_has_no_probation)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
