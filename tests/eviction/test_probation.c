/* `order: auto` reads fewer rows than `lru` where popularity lasts, and no more where it is brief.
 */
#include "tests/eviction/policy_text.h"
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

static outcome play(id_stream stream, const char *order, const char *eviction)
{
    ebb_store *store =
        open_store("{eviction: {check_interval: 2, order: %s, %s}, " TABLES "}", order, eviction);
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
        outcome lru = play(cases[i].stream, "lru", "triggers: {" SEVENTH "}");
        outcome own = play(cases[i].stream, "auto", "triggers: {" SEVENTH "}");
        print_message("%s: %.3f\n", cases[i].name, (double)own.reads / (double)lru.reads);
        assert_in_range(own.reads, STEPS, cases[i].most * (double)lru.reads);
        assert_int_equal(own.digest, lru.digest);
    }
}

static void it_is_lru_where_the_order_decides_what_is_forgotten(void **state)
{
    (void)state;
    const char *const policies[] = {
        "action: drop, expire: {triggers: [ITERATION]}, triggers: {ITERATION: {every: 50}, " SEVENTH
        "}",
        "expire: {ttl: 150 steps}, triggers: {" SEVENTH "}"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        outcome lru = play(lasting, "lru", policies[i]), own = play(lasting, "auto", policies[i]);
        assert_in_range(own.reads, MAX(lru.reads, STEPS), lru.reads);
        assert_int_equal(own.digest, lru.digest);
    }
}

static void it_ends_with_its_policy(void **state)
{
    (void)state;
    ebb_store *store = open_store("{eviction: {triggers: {" SEVENTH "}}, " TABLES "}");
    uint64_t seed = 1, ids[BATCH], dismissed[2] = {0};
    fill(store);
    for (uint64_t step = 0; step < WARMUP_STEPS + 5; step++) {
        if (step == WARMUP_STEPS)
            assert_ok(set_policy(store, "eviction: {order: lru, triggers: {FREE_MEM: off}}"));
        for (size_t i = 0; i < BATCH; i++) ids[i] = popular_id(&seed);
        uint64_t spilled = stats_of_table(store, "t").spilled;
        train_ids(store, "t", ids, BATCH);
        dismissed[step >= WARMUP_STEPS] += stats_of_table(store, "t").spilled - spilled;
        step_at(store, 0);
    }
    assert_true(dismissed[0] > 0);
    assert_int_equal(dismissed[1], 0);
    close_store(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_reads_fewer_rows_than_lru_or_as_many),
        cmocka_unit_test(it_is_lru_where_the_order_decides_what_is_forgotten),
        cmocka_unit_test(it_ends_with_its_policy)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
