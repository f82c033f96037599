/* One rank's mistake is an error on all, and changes nothing on any. */
#include "tests/support/mpi/world.h"

#include <math.h>

enum { CULPRIT = 1, IDS = 100 };

#define TABLES "tables: [{name: t, dim: 4, features: [t, other]}]"

static void bad_input_on_one_rank_fails_on_all(void **state)
{
    (void)state;
    ebb_store *store = open_together("{" TABLES "}");
    simple_call call = call_of_range(store, "t", 0, IDS);
    int64_t *offsets = (int64_t *)call.input.offsets;
    if (rank == CULPRIT) offsets[7] = 2;
    const char *cause = rank == CULPRIT ? "offsets[7] is 2" : "failed on rank 1: offsets[7] is 2";
    assert_refused(call_forward(&call, store), EBB_INVALID_ARGUMENT, cause);
    assert_refused(ebb_lookup(store, &call.input, &call.output), EBB_INVALID_ARGUMENT, cause);
    offsets[7] = 7;
    assert_refused(ebb_lookup(store, rank == CULPRIT ? NULL : &call.input, &call.output),
                   EBB_INVALID_ARGUMENT, "input is NULL");
    assert_int_equal(contents_of(store, "t").rows, 0);

    assert_ok(call_forward(&call, store));
    assert_true(same_on_all_ranks(call.gradient.batch));
    uint64_t before = contents_of(store, "t").digest;
    float *gradient = (float *)call.gradient.pooled;
    gradient[9] = rank == CULPRIT ? INFINITY : 0;
    assert_refused(ebb_backward(store, &call.gradient, 1, 1), EBB_NOT_FINITE, "gradient[9]");
    assert_int_equal(contents_of(store, "t").digest, before);
    gradient[9] = 0;
    assert_ok(ebb_backward(store, &call.gradient, 1, 1));
    assert_int_not_equal(contents_of(store, "t").digest, before);
    call_free(&call);
    assert_ok(ebb_close(store, true));
}

static void bad_input_that_the_caller_routed_fails_locally(void **state)
{
    (void)state;
    ebb_store *store = open_together("{routing: caller, " TABLES "}");
    simple_call call = call_of_range(store, "t", 0, IDS);
    call.input.num_ids -= rank == CULPRIT;
    assert_int_equal(call_train(&call, store), rank == CULPRIT ? EBB_INVALID_ARGUMENT : EBB_OK);
    call_free(&call);
    assert_ok(ebb_close(store, true));
}

static void different_calls_are_named_with_their_steps(void **state)
{
    (void)state;
    ebb_store *store = open_together("{eviction: {triggers: {FREE_MEM: off}}, " TABLES "}");
    simple_call call = call_of_range(store, "t", 0, IDS);
    step_at(store, 0);
    assert_refused(rank == CULPRIT ? ebb_lookup(store, &call.input, &call.output)
                                   : call_forward(&call, store),
                   EBB_RANK_MISMATCH, "rank 1 is in lookup at step 2");
    assert_refused(rank == CULPRIT ? ebb_close(store, true) : call_forward(&call, store),
                   EBB_RANK_MISMATCH, "rank 1 is in close at step 2");

    if (rank != CULPRIT) step_at(store, 0);
    assert_refused(call_forward(&call, store), EBB_RANK_MISMATCH, "rank 1 is in forward at step 2");
    if (rank == CULPRIT) step_at(store, 0);

    simple_call other = call_of_range(store, "other", 0, IDS);
    assert_refused(call_forward(rank == CULPRIT ? &other : &call, store), EBB_RANK_MISMATCH,
                   "different features");
    assert_int_equal(contents_of(store, "t").rows, 0);

    assert_ok(call_forward(&call, store));
    assert_ok(call_forward(&other, store));
    assert_refused(ebb_backward(store, rank == CULPRIT ? &other.gradient : &call.gradient, 1, 1),
                   EBB_RANK_MISMATCH, "different batches");
    assert_int_equal(stats_of(store).open_batches, 2);
    call_free(&other);
    call_free(&call);
    assert_ok(ebb_close(store, true));
}

static void write_refuses_another_rank_s_id(void **state)
{
    (void)state;
    ebb_store *store = open_together("{" TABLES "}");
    uint64_t ids[2], next = 0;
    take_ids_of(store, rank, &next, &ids[0], 1);
    take_ids_of(store, (rank + 1) % ranks, &next, &ids[1], 1);
    ebb_rows rows = {.size = sizeof rows, .values = (float[8]){0}};
    assert_refused(ebb_write(store, "t", ids, 2, &rows), EBB_INVALID_ARGUMENT, "belongs to rank");
    assert_int_equal(contents_of(store, "t").rows, 0);
    assert_ok(ebb_close(store, true));
}

static void configs_may_differ_only_in_what_is_local(void **state)
{
    (void)state;
    ebb_open_options options = {.comm = world};
    ebb_store *store;
    bool odd = rank == CULPRIT;
    assert_refused(try_open(&store, &options, "{seed: %d, " TABLES "}", odd), EBB_RANK_MISMATCH,
                   "seed");
    assert_refused(try_open(&store, &options, "{tables: [{name: t, dim: %d}]}", 4 + odd),
                   EBB_RANK_MISMATCH, "dim");
    assert_refused(try_open(&store, &options, "{tables: [{name: t, dim: 4}%s]}",
                            odd ? ", {name: u, dim: 4}" : ""),
                   EBB_RANK_MISMATCH, "configs differ");
    assert_refused(try_open(&store, &options, odd ? "{}" : "{" TABLES "}"), EBB_BAD_CONFIG,
                   "no tables");
    assert_null(store);
    store = open_together("{threads: %d, memory: {limit: %dGiB}, " TABLES "}", rank + 1, rank + 4);
    assert_ok(ebb_close(store, true));
}

static void a_rank_that_never_comes_is_a_timeout(void **state)
{
    (void)state;
    if (rank == CULPRIT) return;
    ebb_store *store;
    assert_refused(
        try_open(&store, &(ebb_open_options){.comm = world}, "{timeout: 200ms, " TABLES "}"),
        EBB_TIMEOUT, "in open");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_ALL_RANKS(bad_input_on_one_rank_fails_on_all),
        ON_ALL_RANKS(bad_input_that_the_caller_routed_fails_locally),
        ON_ALL_RANKS(different_calls_are_named_with_their_steps),
        ON_ALL_RANKS(write_refuses_another_rank_s_id),
        ON_ALL_RANKS(configs_may_differ_only_in_what_is_local),
        ON_ALL_RANKS(a_rank_that_never_comes_is_a_timeout),
    };
    return run_in_world(tests);
}
