/* Rows that change tiers outside a step, by probation or by the housekeeper, change no result. */
#include "kvstore/base/clock.h"
#include "tests/eviction/policy_text.h"
#include "tests/eviction/skewed.h"
#include "tests/support/process.h"

enum { STEPS = 300, OPEN_BATCHES = 3 };

/* Longer than the housekeeper waits. */
static const double DENSE_SECONDS = 0.002;

static void draw_batch(uint64_t *seed, uint64_t *ids)
{
    for (size_t i = 0; i < BATCH; i++) ids[i] = popular_id(seed);
}

/* ---- A store that spills, and one that never does, get the same calls ---- */

typedef struct twin {
    ebb_store *store;
    char *path;
    simple_call calls[OPEN_BATCHES];
    bool pauses;        /* before each forward pass */
    uint64_t dismissed; /* rows that left outside a step */
} twin;

static void open_twin(twin *self, const char *policy, const char *trigger)
{
    self->path = temp_folder_create();
    self->store = open_store_with(
        &(ebb_open_options){.path = self->path},
        "{eviction: {check_interval: 2, %s, triggers: {ITERATION: {every: 40}, %s}}, " TABLES "}",
        policy, trigger);
    fill(self->store);
}

static void close_batch(twin *self, simple_call *call)
{
    if (!call->input.num_ids) return;
    assert_ok(ebb_backward(self->store, &call->gradient, 1, 1));
    call_free(call);
    *call = (simple_call){0};
}

/* Batches stay open for some steps, so that rows on probation are often pinned. */
static uint64_t open_batch(twin *self, uint64_t *seed, const uint64_t *ids)
{
    simple_call *call = &self->calls[random_below(seed, OPEN_BATCHES)];
    close_batch(self, call);
    *call = call_of(self->store, "t", ids, BATCH);
    call->input.no_touch = random_below(seed, 10) == 0;
    assert_ok(call_forward(call, self->store));
    return call->digest;
}

/* Returns a digest of all that the calls gave. */
static uint64_t take_step(twin *self, uint64_t seed)
{
    uint64_t ids[BATCH], spilled = stats_of_table(self->store, "t").spilled;
    draw_batch(&seed, ids);
    simple_call next = call_of(self->store, "t", ids, BATCH);
    if (random_below(&seed, 2)) assert_ok(ebb_prefetch(self->store, &next.input));
    if (self->pauses) sleep_seconds(DENSE_SECONDS);
    /* A prefetch may announce other ids than come. */
    if (random_below(&seed, 5) == 0) ids[random_below(&seed, BATCH)] = IDS - 1;
    uint64_t digest = open_batch(self, &seed, ids);
    uint64_t chosen = random_below(&seed, 100);
    if (chosen < 5) assert_ok(ebb_erase(self->store, "t", ids, 40));
    if (chosen >= 5 && chosen < 10) {
        assert_ok(ebb_lookup(self->store, &next.input, &next.output));
        digest += digest_bytes(0, next.output.pooled, next.output.pooled_len * sizeof(float));
    }
    call_free(&next);
    self->dismissed += stats_of_table(self->store, "t").spilled - spilled;
    step_at(self->store, 0);
    return digest;
}

static void close_batches(twin *one, twin *other)
{
    for (size_t i = 0; i < OPEN_BATCHES; i++) {
        close_batch(one, &one->calls[i]);
        close_batch(other, &other->calls[i]);
    }
}

static void assert_same_rows(ebb_store *one, ebb_store *other)
{
    table_contents expected = contents_of(other, "t"), found = contents_of(one, "t");
    assert_int_equal(found.rows, expected.rows);
    assert_int_equal(found.digest, expected.digest);
}

static void compare_twins(const char *policy, const char *trigger, bool pauses)
{
    twin small = {.pauses = pauses}, whole = {0};
    open_twin(&small, policy, trigger);
    open_twin(&whole, policy, "ID_COUNT: off");
    table_contents saved = {0};
    for (uint64_t step = 1; step <= STEPS; step++) {
        assert_int_equal(take_step(&small, step), take_step(&whole, step));
        if (step % 100 == 50) {
            /* The next step dismisses rows that the checkpoint has yet to capture, unless they are
             * in an open batch. */
            if (step != 150) close_batches(&small, &whole);
            ebb_checkpoint_options in_background = {sizeof in_background, .no_wait = true};
            assert_ok(ebb_checkpoint_with(small.store, &in_background, NULL));
            saved = contents_of(whole.store, "t");
        }
        if (step % 100) continue;
        assert_same_rows(small.store, whole.store);
        assert_ok(ebb_wait_checkpoint(small.store, NULL));
        ebb_store *reader =
            open_store_with(&(ebb_open_options){.path = small.path, .readonly = true}, "{}");
        assert_int_equal(contents_of(reader, "t").digest, saved.digest);
        close_store(reader);
    }
    assert_true(small.dismissed > 10 * STEPS);
    assert_int_equal(whole.dismissed, 0);
    close_batches(&small, &whole);
    for (twin *each = &small; each; each = each == &small ? &whole : NULL) {
        close_store(each->store);
        temp_folder_remove(each->path);
    }
}

static void no_call_can_tell_a_row_on_probation(void **state)
{
    (void)state;
    compare_twins("spread: 3", SEVENTH, false);
    if (SANITIZED) return;
    compare_twins("spread: 1, expire: {ttl: 200 steps, triggers: [ITERATION]}",
                  "MEM_UTIL: {above: 1500KiB}", false);
}

static void no_call_can_tell_what_the_housekeeper_has_moved(void **state)
{
    (void)state;
    compare_twins("spread: 3, admit_after: 2", "MEM_UTIL: {above: 2MiB}", true);
}

/* ---- The housekeeper ---- */

/* Statistics do not interrupt it. */
#define AWAIT(condition)                                                                           \
    for (double deadline = monotonic_seconds() + 120; !(condition); sleep_seconds(DENSE_SECONDS))  \
    assert_true(monotonic_seconds() < deadline)

static void prefetched_rows_come_in_while_a_batch_is_open(void **state)
{
    (void)state;
    ebb_store *store = open_store("{eviction: {triggers: {" SEVENTH "}}, " TABLES "}");
    fill(store);
    assert_ok(ebb_evict(store));
    assert_ok(set_policy(store, "eviction: {triggers: {ID_COUNT: off}}"));
    simple_call now = call_of_range(store, "t", IDS - 10, 10),
                next = call_of_range(store, "t", 0, BATCH);
    table_contents before = contents_of(store, "t");
    ebb_table_stats counted = stats_of_table(store, "t");
    now.input.no_touch = true;
    assert_ok(ebb_prefetch(store, &next.input));
    assert_ok(call_forward(&now, store));
    AWAIT(stats_of_table(store, "t").rows_in_memory == counted.rows_in_memory + BATCH);
    assert_ok(ebb_release(store, now.gradient.batch));
    assert_int_equal(contents_of(store, "t").digest, before.digest);

    assert_ok(call_train(&next, store));
    assert_int_equal(stats_of_table(store, "t").disk_reads, counted.disk_reads + BATCH);
    assert_in_range(stats_of_table(store, "t").memory_hits - counted.memory_hits, 0, 10);
    call_free(&now);
    call_free(&next);
    close_store(store);
}

static void a_round_spills_while_a_batch_is_open(void **state)
{
    (void)state;
    ebb_store *store =
        open_store("{eviction: {spread: 4, triggers: {MEM_UTIL: {above: 2MiB}}}, " TABLES "}");
    logs_capture(); /* so large a batch leaves MEM_UTIL short of its target */
    train_range(store, "t", 0, IDS);
    step_until_a_round_starts(store);
    simple_call call = call_of_range(store, "t", 0, BATCH);
    uint64_t spilled = stats_of_table(store, "t").spilled;
    assert_ok(call_forward(&call, store));
    AWAIT(stats_of_table(store, "t").spilled > spilled + IDS / 8);
    assert_ok(ebb_backward(store, &call.gradient, 1, 1));
    spilled = stats_of_table(store, "t").spilled;
    step_at(store, 0);
    assert_int_equal(stats_of_table(store, "t").spilled, spilled);
    assert_int_equal(count_found(store, "t", 0, IDS), IDS);
    call_free(&call);
    close_store(store);
}

static void assert_rows_wait_for_their_batch(const char *policy)
{
    ebb_store *store = open_store("{eviction: {triggers: {" SEVENTH "}}, " TABLES "}");
    fill(store);
    assert_ok(ebb_evict(store));
    assert_ok(set_policy(store, "eviction: {%s}", policy));
    simple_call now = call_of_range(store, "t", IDS, 10),
                next = call_of_range(store, "t", 0, BATCH);
    assert_ok(ebb_prefetch(store, &next.input));
    assert_ok(call_forward(&now, store));
    uint64_t rows = stats_of_table(store, "t").rows_in_memory;
    sleep_seconds(50 * DENSE_SECONDS);
    assert_int_equal(stats_of_table(store, "t").rows_in_memory, rows);
    call_free(&now);
    call_free(&next);
    close_store(store);
}

static void it_moves_no_row_whose_tier_could_decide_a_result(void **state)
{
    (void)state;
    assert_rows_wait_for_their_batch("order: lru");
    assert_rows_wait_for_their_batch("expire: {ttl: 1000 steps}, triggers: {ID_COUNT: off}");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_call_can_tell_a_row_on_probation),
        cmocka_unit_test(no_call_can_tell_what_the_housekeeper_has_moved),
        cmocka_unit_test(prefetched_rows_come_in_while_a_batch_is_open),
        cmocka_unit_test(a_round_spills_while_a_batch_is_open),
        cmocka_unit_test(it_moves_no_row_whose_tier_could_decide_a_result)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
