/* A trainer's own communicator, whose other rank is a mirror image until it is lost. */
#include "tests/support/stores.h"

#include <string.h>

typedef struct mirror {
    int answer;
    int aborts;
    bool interrupts;
} mirror;

static int answer(void *context, int channel)
{
    (void)channel;
    const mirror *other = context;
    assert_int_equal(other->aborts, 0);
    return other->answer;
}

static int all_reduce(void *context, int channel, int64_t *values, size_t count)
{
    (void)values, (void)count;
    return answer(context, channel);
}

static int all_to_all(void *context, int channel, const void *send, const uint64_t *send_bytes,
                      void *receive, const uint64_t *receive_bytes)
{
    assert_memory_equal(send_bytes, receive_bytes, 2 * sizeof *send_bytes);
    memcpy(receive, send, send_bytes[0] + send_bytes[1]);
    return answer(context, channel);
}

static void abort_job(void *context)
{
    ((mirror *)context)->aborts++;
}

static const char *explain(void *context)
{
    (void)context;
    return "the cable is out";
}

static int is_interrupted(void *context)
{
    return ((const mirror *)context)->interrupts;
}

static ebb_store *open_mirrored(mirror *other, const char *timeout)
{
    ebb_comm comm = {.size = sizeof comm,
                     .context = other,
                     .world_size = 2,
                     .all_reduce = all_reduce,
                     .all_to_all = all_to_all,
                     .poll = answer,
                     .abort = abort_job,
                     .error = explain};
    ebb_open_options options = {
        .comm = &comm, .interrupted = is_interrupted, .interrupted_context = other};
    return open_store_with(&options,
                           "{timeout: %s, eviction: {check_interval: 5, check_lag: 3, triggers: "
                           "{FREE_MEM: off}}, tables: [{name: t, dim: 4}]}",
                           timeout);
}

static void assert_only_local_calls_work(ebb_store *store, const mirror *other, ebb_status code)
{
    simple_call call = call_of_range(store, "t", 0, 1);
    assert_int_equal(call_forward(&call, store), code);
    assert_int_equal(ebb_step(store, NULL, NULL), code);
    assert_int_equal(ebb_evict(store), code);
    assert_int_equal(count_found(store, "t", 0, 1), 0);
    call_free(&call);
    assert_ok(ebb_close(store, true));
    assert_int_equal(other->aborts, 1);
}

static void a_wait_ends_with_its_cause(void **state)
{
    (void)state;
    static const struct {
        mirror lost;
        const char *timeout;
        ebb_status code;
        const char *message;
    } cases[] = {
        {{EBB_COMM_PENDING, 0, false}, "50ms", EBB_TIMEOUT, "after 0.05 s in forward at step 2"},
        {{EBB_COMM_PENDING, 0, true}, "1h", EBB_INTERRUPTED, "in forward at step 2"},
        {{EBB_COMM_FAILED, 0, false}, "1h", EBB_COMM_ERROR, "at step 2: the cable is out"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        mirror other = {.answer = EBB_COMM_DONE};
        ebb_store *store = open_mirrored(&other, cases[i].timeout);
        step_at(store, 0);
        other = cases[i].lost;
        simple_call call = call_of_range(store, "t", 0, 0);
        assert_refused(call_forward(&call, store), cases[i].code, cases[i].message);
        call_free(&call);
        assert_only_local_calls_work(store, &other, cases[i].code);
    }
}

static void a_step_waits_only_when_it_needs_the_check_s_result(void **state)
{
    (void)state;
    mirror other = {.answer = EBB_COMM_DONE};
    ebb_store *store = open_mirrored(&other, "50ms");
    other.answer = EBB_COMM_PENDING;
    for (int step = 1; step < 8; step++) step_at(store, 0);
    assert_refused(ebb_step(store, NULL, NULL), EBB_TIMEOUT, "in step at step 8");
    assert_only_local_calls_work(store, &other, EBB_TIMEOUT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wait_ends_with_its_cause),
        cmocka_unit_test(a_step_waits_only_when_it_needs_the_check_s_result),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
