/* A store among its process's other threads, forks, callbacks and output. */
#include "tests/support/process.h"
#include "tests/support/stores.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DIM = 16, ROWS = 20000, BATCH = 5000, READERS = 3 };

static ebb_store *open_spilling(void)
{
    return open_store("{threads: 2, optimizer: {type: sgd, lr: 1}, eviction: {check_interval: 2, "
                      "triggers: {ID_COUNT: {above: 6000}}}, tables: [{name: t, dim: %d, init: "
                      "zeros}]}",
                      DIM);
}

/* ---- Threads ---- */

typedef struct reader {
    pthread_t thread;
    ebb_store *store;
    simple_call call;
    atomic_bool *stop;
    atomic_int calls;
    bool failed;
} reader;

/* Each update adds 1 to a whole row, so its elements agree, and never fall. */
static void *keep_reading(void *argument)
{
    reader *self = argument;
    float *seen = zeroed(BATCH, sizeof *seen);
    const float *rows = self->call.output.pooled;
    for (; !*self->stop; self->calls++) {
        self->failed |= ebb_prefetch(self->store, &self->call.input) != EBB_OK ||
                        ebb_lookup(self->store, &self->call.input, &self->call.output) != EBB_OK;
        for (size_t i = 0; i < BATCH; i++) {
            self->failed |= rows[i * DIM] < seen[i] || rows[i * DIM] != rows[i * DIM + DIM - 1];
            seen[i] = rows[i * DIM];
        }
    }
    free(seen);
    return NULL;
}

static void add_one_to_every_row(ebb_store *store)
{
    for (uint64_t first = 0; first < ROWS; first += BATCH) {
        simple_call call = call_of_range(store, "t", first, BATCH);
        assert_ok(call_forward(&call, store));
        for (size_t i = 0; i < call.gradient.pooled_len; i++)
            ((float *)call.gradient.pooled)[i] = -1;
        assert_ok(ebb_backward(store, &call.gradient, 1, 1));
        call_free(&call);
        step_at(store, 0);
    }
}

static void assert_every_row_is(ebb_store *store, int value)
{
    simple_call call = call_of_range(store, "t", 0, ROWS);
    assert_ok(ebb_lookup(store, &call.input, &call.output));
    for (size_t i = 0; i < call.output.pooled_len; i++)
        assert_true(call.output.pooled[i] == (float)value);
    assert_true(stats_of_table(store, "t").disk_reads > 0);
    call_free(&call);
}

static void lookups_and_prefetches_run_beside_a_trainer(void **state)
{
    (void)state;
    ebb_store *store = open_spilling();
    atomic_bool stop = false;
    reader readers[READERS];
    for (size_t i = 0; i < READERS; i++) {
        readers[i] = (reader){
            .store = store, .call = call_of_range(store, "t", i * BATCH / 2, BATCH), .stop = &stop};
        assert_int_equal(pthread_create(&readers[i].thread, NULL, keep_reading, &readers[i]), 0);
    }
    int passes = 0;
    for (; passes < 4 || readers[0].calls < 4; passes++) add_one_to_every_row(store);
    stop = true;
    for (size_t i = 0; i < READERS; i++) {
        assert_int_equal(pthread_join(readers[i].thread, NULL), 0);
        assert_false(readers[i].failed);
        call_free(&readers[i].call);
    }
    assert_every_row_is(store, passes);
    close_store(store);
}

/* ---- Forks ---- */

/* As a data loader's worker would, it leaves by exit(), which runs RocksDB's destructors. */
static void run_child(ebb_store *store)
{
    (void)signal(SIGSEGV, SIG_DFL);
    alarm(60);
    bool refused = ebb_step(store, NULL, NULL) == EBB_BAD_STATE &&
                   ebb_close(store, true) == EBB_OK && ebb_evict(store) == EBB_BAD_STATE;
    if (SANITIZED) _exit(!refused);
    exit(!refused);
}

static void children_that_exit_leave_the_parent_unharmed(void **state)
{
    (void)state;
    enum { PASSES = 6 };
    ebb_store *store = open_spilling();
    for (int pass = 0; pass < PASSES; pass++) {
        add_one_to_every_row(store);
        if (pass % 2) assert_ok(ebb_evict(store));
        assert_int_equal(fflush(NULL), 0);
        pid_t child = fork();
        if (!child) run_child(store);
        int outcome = -1;
        assert_int_equal(waitpid(child, &outcome, 0), child);
        assert_int_equal(outcome, 0);
    }
    assert_true(stats_of(store).disk_bytes > 0);
    assert_every_row_is(store, PASSES);
    close_store(store);
}

/* ---- The log ---- */

typedef struct listener {
    ebb_store *store;
    pthread_t caller;
    int lines, wrong;
} listener;

static void call_back_in(void *context, int level, const char *message)
{
    (void)level, (void)message;
    listener *self = context;
    self->lines++;
    self->wrong += !pthread_equal(pthread_self(), self->caller) ||
                   ebb_step(self->store, NULL, NULL) != EBB_BAD_STATE;
}

static void only_the_callback_hears_and_it_cannot_deadlock_its_store(void **state)
{
    (void)state;
    FILE *overheard = tmpfile();
    assert_non_null(overheard);
    assert_int_equal(fflush(NULL), 0);
    int streams[] = {dup(STDOUT_FILENO), dup(STDERR_FILENO)};
    for (int i = 0; i < 2; i++) dup2(fileno(overheard), STDOUT_FILENO + i);

    listener heard = {open_spilling(), pthread_self(), 0, 0};
    ebb_set_log(call_back_in, &heard);
    add_one_to_every_row(heard.store);
    assert_ok(ebb_evict(heard.store));
    close_store(heard.store);
    ebb_set_log(NULL, NULL);

    assert_int_equal(fflush(NULL), 0);
    for (int i = 0; i < 2; i++) {
        dup2(streams[i], STDOUT_FILENO + i);
        close(streams[i]);
    }
    assert_int_equal(lseek(fileno(overheard), 0, SEEK_END), 0);
    assert_int_equal(fclose(overheard), 0);
    assert_true(heard.lines > 0);
    assert_int_equal(heard.wrong, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lookups_and_prefetches_run_beside_a_trainer),
        cmocka_unit_test(children_that_exit_leave_the_parent_unharmed),
        cmocka_unit_test(only_the_callback_hears_and_it_cannot_deadlock_its_store),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
