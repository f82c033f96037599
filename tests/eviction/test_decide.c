/* The decision, with no store and no communicator: exact cases, and random histories. */
#include "eviction/decide.h"
#include "tests/support/process.h"
#include "tests/support/testing.h"

enum { MAX_RANKS = 1024, TABLES = 3, RANKS_PER_HOST = 8 };
static const int64_t MB = 1000000, TOTAL = 1000 * MB;

typedef struct job {
    eviction_policy policy;
    table_policy policies[TABLES];
    uint32_t rank_count;
    uint64_t opened;
    rank_record ranks[MAX_RANKS];
    table_record tables[TABLES];
    bytes_to_free to_free[MAX_RANKS];
    double keep_shares[TABLES];
} job;

static job the_job;

/* The default policy, and ranks at ease, each on a host of its own. */
static job *calm_job(uint32_t ranks)
{
    job *self = &the_job;
    *self = (job){.policy = {.check_interval = 10,
                             .checks_in_cold_start = true,
                             .check_lag = 1,
                             .free_mem = {true, {0.10, true}, {0.15, true}}},
                  .rank_count = ranks};
    for (uint32_t r = 0; r < ranks; r++)
        self->ranks[r] = (rank_record){.shared_free = 500 * MB,
                                       .limit_free = INT64_MAX,
                                       .pool = r,
                                       .total = TOTAL,
                                       .share = TOTAL,
                                       .store_bytes = 400 * MB,
                                       .evictable_bytes = 400 * MB,
                                       .rows = 1000000};
    return self;
}

static uint64_t horizon_at(const job *self, uint64_t step)
{
    return next_check_after(&self->policy, self->opened, step) - step + self->policy.check_lag;
}

static decision decide_at(job *self, uint64_t step)
{
    check_context context = {&self->policy, self->policies, step, horizon_at(self, step), false};
    check_records records = {self->ranks, self->rank_count, self->tables, TABLES};
    return decide(&context, &records, self->to_free, self->keep_shares);
}

static void assert_frees(const job *self, uint32_t rank, int64_t bytes)
{
    assert_in_range(self->to_free[rank].for_free_mem + 2, bytes, bytes + 4);
}

static void others_top_up_when_one_rank_is_short(void **state)
{
    (void)state;
    job *self = calm_job(3);
    self->ranks[0].shared_free = 120 * MB;
    assert_int_equal(decide_at(self, 100).triggers, 0);
    assert_frees(self, 0, 0);

    self->ranks[2].limit_free = 90 * MB;
    decision made = decide_at(self, 100);
    assert_int_equal(made.triggers, TRIGGER_FREE_MEM);
    assert_int_equal(made.cause_rank, 2);
    assert_frees(self, 0, 30 * MB);
    assert_frees(self, 1, 0);
    assert_frees(self, 2, 60 * MB);

    self->ranks[2].owed_bytes = 11 * MB;
    assert_int_equal(decide_at(self, 100).triggers, 0);
}

static void ranks_on_one_host_share_its_shortfall(void **state)
{
    (void)state;
    job *self = calm_job(8);
    for (uint32_t r = 0; r < 8; r++) {
        self->ranks[r].pool = r % 2;
        self->ranks[r].shared_free = r % 2 ? 70 * MB : 500 * MB;
    }
    decide_at(self, 100);
    for (uint32_t r = 0; r < 8; r++) assert_frees(self, r, r % 2 ? 20 * MB : 0);
}

static void growth_brings_the_round_forward(void **state)
{
    (void)state;
    job *self = calm_job(1);
    self->ranks[0].growth_bytes = 5 * MB;
    self->ranks[0].shared_free = 140 * MB;
    decision made = decide_at(self, 100);
    assert_int_equal(made.triggers, TRIGGER_FREE_MEM);
    assert_frees(self, 0, (150 - 140 + 11 * 5) * MB);
    self->ranks[0].shared_free = (100 + 11 * 5) * MB;
    assert_int_equal(decide_at(self, 100).triggers, 0);

    /* A long interval forecasts no more than half of the memory. */
    self->policy.check_interval = 1000;
    decide_at(self, 2000);
    assert_frees(self, 0, (150 - 155) * MB + TOTAL / 2);
}

static void a_neighbour_s_share_of_a_shortfall_is_not_the_store_s_own(void **state)
{
    (void)state;
    job *self = calm_job(1);
    self->ranks[0].shared_free = 10 * MB;
    decide_at(self, 100);
    assert_frees(self, 0, 140 * MB);
    assert_in_range(self->to_free[0].own_shortfall, 50 * MB - 2, 50 * MB + 2);
}

static void the_trainers_peaks_on_one_host_add_up(void **state)
{
    (void)state;
    job *self = calm_job(4);
    for (uint32_t r = 0; r < 4; r++) {
        self->ranks[r].pool = r / 2;
        self->ranks[r].peak_bytes = r < 3 ? 210 * MB : 0;
    }
    assert_int_equal(decide_at(self, 100).cause_rank, 0);
    for (uint32_t r = 0; r < 4; r++) assert_frees(self, r, r < 2 ? 35 * MB : 0);
    self->ranks[0].peak_bytes = 0;
    assert_int_equal(decide_at(self, 100).triggers, 0);
    self->ranks[2].limit_free = 300 * MB;
    assert_int_equal(decide_at(self, 100).cause_rank, 2);
    assert_frees(self, 2, 60 * MB);
}

static void checks_come_every_n_steps_and_sooner_only_in_a_cold_start(void **state)
{
    (void)state;
    static const struct {
        uint32_t interval, lag;
        uint64_t opened, checks[8];
    } cases[] = {{10, 1, 0, {1, 3, 7, 10, 20, 30, 40, 50}},
                 {10, 1, 95, {96, 98, 100, 106, 110, 120, 130, 140}},
                 {10, 9, 0, {10, 20, 30, 40, 50, 60, 70, 80}},
                 {100, 0, 0, {1, 3, 7, 15, 31, 63, 100, 200}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        eviction_policy policy = {cases[i].interval, cases[i].lag, .checks_in_cold_start = true};
        uint64_t step = cases[i].opened;
        for (size_t check = 0; check < COUNT_OF(cases[i].checks); check++)
            assert_int_equal(step = next_check_after(&policy, cases[i].opened, step),
                             cases[i].checks[check]);
    }
}

/* ---- Random histories ---- */

static int64_t draw(uint64_t *seed, int64_t bound)
{
    return (int64_t)random_below(seed, (uint64_t)bound);
}

static void draw_policy(uint64_t *seed, job *self)
{
    eviction_policy *policy = &self->policy;
    policy->check_interval = 1 + (uint32_t)draw(seed, 50);
    policy->check_lag = (uint32_t)draw(seed, policy->check_interval);
    policy->spread = draw(seed, 2) ? 0 : 1 + (uint32_t)draw(seed, 300);
    policy->checks_in_cold_start = draw(seed, 2);
    policy->free_mem.on = draw(seed, 4);
    policy->mem_util = (memory_trigger){draw(seed, 2), {0.6, true}, {0.5, true}};
    policy->iteration_every = policy->check_interval * (uint64_t)draw(seed, 4);
    for (int t = 0; t < TABLES; t++) {
        self->policies[t].action = (eviction_action)draw(seed, 3);
        self->policies[t].rows_above = 1000 * (uint64_t)draw(seed, 2);
        self->policies[t].rows_target = 800;
    }
}

static void draw_records(uint64_t *seed, job *self)
{
    for (uint32_t r = 0; r < self->rank_count; r++) {
        rank_record *rank = &self->ranks[r];
        bool pressed = !draw(seed, 2 * self->rank_count);
        rank->pool = r / RANKS_PER_HOST;
        rank->shared_free = pressed ? draw(seed, 300 * MB) : 120 * MB + draw(seed, 500 * MB);
        rank->limit_free = pressed && draw(seed, 2) ? draw(seed, 300 * MB) - 20 * MB : INT64_MAX;
        rank->store_bytes = draw(seed, pressed ? 900 * MB : 590 * MB);
        rank->evictable_bytes = draw(seed, rank->store_bytes);
        rank->owed_bytes = draw(seed, 3) ? 0 : draw(seed, rank->evictable_bytes / 10);
        rank->growth_bytes = draw(seed, pressed ? 20 * MB : 1000);
        rank->ids_per_step = draw(seed, 1000000);
        rank->second = draw(seed, 100000);
    }
    for (int t = 0; t < TABLES; t++)
        self->tables[t] = (table_record){500 + draw(seed, 700), draw(seed, 100), draw(seed, 50), 0};
}

static int64_t forecast(const rank_record *rank, int64_t horizon)
{
    return MIN(rank->growth_bytes * horizon, TOTAL / 2);
}

static bool will_be_short(const job *self, uint32_t r, int64_t horizon)
{
    const rank_record *own = &self->ranks[r];
    int64_t least = INT64_MAX, change = 0;
    uint32_t first = r - r % RANKS_PER_HOST;
    for (uint32_t i = first; i < MIN(first + RANKS_PER_HOST, self->rank_count); i++) {
        least = MIN(least, self->ranks[i].shared_free);
        change += self->ranks[i].owed_bytes - forecast(&self->ranks[i], horizon);
    }
    return least + change < TOTAL / 10 ||
           own->limit_free < TOTAL / 10 + forecast(own, horizon) - own->owed_bytes;
}

static void check_triggers(const job *self, uint64_t step, const decision *made)
{
    const eviction_policy *policy = &self->policy;
    uint64_t horizon = horizon_at(self, step);
    uint32_t expected = 0;
    int cause = -1;
    int64_t second = 0;
    for (uint32_t r = 0; r < self->rank_count; r++) {
        const rank_record *rank = &self->ranks[r];
        if (policy->free_mem.on && will_be_short(self, r, (int64_t)horizon))
            expected |= TRIGGER_FREE_MEM;
        if (policy->mem_util.on && rank->store_bytes - rank->owed_bytes > 600 * MB)
            expected |= TRIGGER_MEM_UTIL;
        if (expected && cause < 0) cause = (int)r;
        second = MAX(second, rank->second);
        if (!made->triggers) assert_frees(self, r, 0);
        assert_in_range(self->to_free[r].own_shortfall, 0, self->to_free[r].for_free_mem);
        bool tops_up = made->triggers & TRIGGER_MEM_UTIL;
        assert_int_equal(self->to_free[r].for_mem_util,
                         tops_up ? MAX(rank->store_bytes - 500 * MB, 0) : 0);
    }
    for (int t = 0; t < TABLES; t++) {
        bool over = step % policy->check_interval == 0 && self->policies[t].rows_above &&
                    self->policies[t].action != ACTION_KEEP &&
                    self->tables[t].rows - self->tables[t].owed_rows > 1000;
        if (over) expected |= TRIGGER_ID_COUNT;
        assert_int_equal(llround(self->keep_shares[t] * (double)self->tables[t].rows),
                         over ? 800 : self->tables[t].rows);
    }
    if (policy->iteration_every && step % policy->iteration_every == 0)
        expected |= TRIGGER_ITERATION;
    assert_int_equal(made->triggers, expected);
    assert_int_equal(made->cause_rank, cause);
    assert_int_equal(made->second, second);
}

/* No check is posted while one is pending, and none of the regular ones is skipped. */
static void check_schedule(const eviction_policy *policy, uint64_t step, uint64_t next)
{
    assert_in_range(next, step + 1, round_up(step + 1, policy->check_interval));
    if (next % policy->check_interval == 0) return;
    assert_true(policy->checks_in_cold_start);
    assert_true(next + policy->check_lag < round_up(next, policy->check_interval));
}

static void random_histories_follow_the_rules(void **state)
{
    (void)state;
    uint64_t seed = 3;
    uint32_t fired = 0, calm = 0;
    for (int history = 0; history < (SANITIZED ? 60 : 600); history++) {
        job *self = calm_job(history ? 1 + (uint32_t)draw(&seed, 1 << history % 11) : MAX_RANKS);
        draw_policy(&seed, self);
        self->opened = (uint64_t)draw(&seed, 2) * (uint64_t)draw(&seed, 1000);
        uint64_t next = next_check_after(&self->policy, self->opened, self->opened);
        check_schedule(&self->policy, self->opened, next);
        for (int check = 0; check < 40; check++) {
            uint64_t step = next;
            next = next_check_after(&self->policy, self->opened, step);
            draw_records(&seed, self);
            decision made = decide_at(self, step);
            check_triggers(self, step, &made);
            check_schedule(&self->policy, step, next);
            assert_true(next > step + self->policy.check_lag);
            assert_true(self->policy.spread ? made.spread == self->policy.spread : made.spread > 0);

            /* As on another rank, whose scratch holds something else. */
            memset(self->to_free, 0x55, sizeof self->to_free);
            decision again = decide_at(self, step);
            assert_memory_equal(&again, &made, offsetof(decision, reports_failure));
            fired |= made.triggers;
            calm += !made.triggers;
        }
    }
    assert_int_equal(fired, TRIGGER_MANUAL - 1);
    assert_true(calm > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(others_top_up_when_one_rank_is_short),
        cmocka_unit_test(ranks_on_one_host_share_its_shortfall),
        cmocka_unit_test(growth_brings_the_round_forward),
        cmocka_unit_test(a_neighbour_s_share_of_a_shortfall_is_not_the_store_s_own),
        cmocka_unit_test(the_trainers_peaks_on_one_host_add_up),
        cmocka_unit_test(checks_come_every_n_steps_and_sooner_only_in_a_cold_start),
        cmocka_unit_test(random_histories_follow_the_rules),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
