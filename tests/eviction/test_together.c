/* Rounds start and end at the same steps everywhere, though only the last rank is under pressure.
 */
#include "tests/support/mpi/world.h"
#include "tests/support/process.h"

enum { STEPS = 60, MANY = 800, FEW = 10 };

static const char *const TABLES[] = {"wide", "narrow"};

static bool is_pressed(void)
{
    return rank == ranks - 1;
}

/* The limit leaves a few MiB above FREE_MEM's threshold, and is far from the floor. */
static ebb_store *open_pressed(const char *routing, const char *eviction)
{
    int64_t limit = is_pressed() ? resident_bytes() + (int64_t)(516 * MIB) : (int64_t)(64 * GIB);
    return open_together("{routing: %s, threads: 1, memory: {limit: %ld B}, eviction: "
                         "{check_interval: 10, spread: 3, %s}, tables: [{name: wide, dim: 160}, "
                         "{name: narrow, dim: 8}]}",
                         routing, (long)limit, eviction);
}

static void train_own_ids(ebb_store *store, uint64_t *next)
{
    uint64_t ids[MANY];
    size_t count = is_pressed() ? MANY : FEW;
    take_ids_of(store, rank, next, ids, count);
    for (size_t t = 0; t < COUNT_OF(TABLES); t++) train_ids(store, TABLES[t], ids, count);
}

/* A step's slice of a round may be swept while its batch is open. */
static void step_together(ebb_store *store, uint64_t *next)
{
    uint64_t spilled[COUNT_OF(TABLES)];
    for (size_t t = 0; t < COUNT_OF(TABLES); t++)
        spilled[t] = stats_of_table(store, TABLES[t]).spilled;
    bool was_active = stats_of(store).round_active;
    train_own_ids(store, next);
    /* Nor may the ranks' clocks have a say. */
    bool started = step_at(store, (double)stats_of(store).step * (rank + 1));
    assert_true(same_on_all_ranks(started + 2 * stats_of(store).round_active));
    uint64_t tables_at_work = 0;
    for (size_t t = 0; t < COUNT_OF(TABLES); t++)
        tables_at_work += stats_of_table(store, TABLES[t]).spilled > spilled[t];
    if (!started && !was_active) assert_int_equal(tables_at_work, 0);
    if (is_pressed() && (started || was_active) && stats_of(store).rounds == 1)
        assert_int_equal(tables_at_work, COUNT_OF(TABLES));
}

static void check_together(const char *triggers, uint32_t trigger)
{
    for (int by_caller = 0; by_caller < 2; by_caller++) {
        ebb_store *store = open_pressed(by_caller ? "caller" : "auto", triggers);
        uint64_t next = 0;
        for (int step = 0; step < STEPS; step++) {
            step_together(store, &next);
        }
        ebb_store_stats stats = stats_of(store);
        assert_true(stats.rounds >= 2);
        assert_int_equal(stats.emergencies, 0);
        assert_true(same_on_all_ranks(stats.rounds) && same_on_all_ranks(stats.checks));
        for (size_t i = 0; i < stats.history_len; i++) {
            ebb_round_stats round = stats_of_round(store, i);
            assert_int_equal(round.triggers, trigger);
            assert_int_equal(round.cause_rank, trigger == EBB_TRIGGER_ID_COUNT ? -1 : ranks - 1);
            assert_true(same_on_all_ranks(round.start_step) && same_on_all_ranks(round.end_step));
            if (!is_pressed() && trigger != EBB_TRIGGER_ID_COUNT) assert_int_equal(round.rows, 0);
        }
        assert_ok(ebb_close(store, true));
    }
}

#define FREE_MEM "triggers: {FREE_MEM: {below: 500MiB, target: 503MiB}}"
#define MEM_UTIL "triggers: {FREE_MEM: off, MEM_UTIL: {above: 24MiB}}"

static void free_mem_rounds_run_together(void **state)
{
    (void)state;
    check_together(FREE_MEM, EBB_TRIGGER_FREE_MEM);
}

static void mem_util_rounds_run_together(void **state)
{
    (void)state;
    check_together(MEM_UTIL, EBB_TRIGGER_MEM_UTIL);
}

static void id_count_rounds_run_together(void **state)
{
    (void)state;
    check_together("triggers: {FREE_MEM: off, ID_COUNT: {above: 20k}}", EBB_TRIGGER_ID_COUNT);
}

static void id_count_is_summed_over_the_ranks(void **state)
{
    (void)state;
    ebb_store *store = open_pressed("auto", "triggers: {ID_COUNT: {above: 1999, target: 1300}}");
    train_range(store, "narrow", 0, 2000);
    for (int step = 1; step <= 13; step++) assert_int_equal(step_at(store, 0), step == 11);
    assert_in_range(sum_over_ranks(stats_of_table(store, "narrow").rows_in_memory), 1274, 1326);
    assert_ok(ebb_close(store, true));
}

static void ranks_that_decide_alone_need_not_keep_step(void **state)
{
    (void)state;
    ebb_store *store = open_pressed("caller", "sync: local, " MEM_UTIL);
    uint64_t next = 0;
    for (int step = 0; step < STEPS + 25 * rank; step++) {
        train_own_ids(store, &next);
        step_at(store, 0);
    }
    assert_int_equal(stats_of(store).rounds > 0, is_pressed());
    if (is_pressed()) assert_int_equal(stats_of_round(store, 0).cause_rank, rank);
    assert_ok(ebb_evict(store));
    assert_ok(ebb_close(store, true));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ALL_RANKS(free_mem_rounds_run_together),
        ON_ALL_RANKS(mem_util_rounds_run_together),
        ON_ALL_RANKS(id_count_rounds_run_together),
        ON_ALL_RANKS(id_count_is_summed_over_the_ranks),
        ON_ALL_RANKS(ranks_that_decide_alone_need_not_keep_step),
    };
    return run_in_world(tests);
}
