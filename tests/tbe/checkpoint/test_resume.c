/* What a checkpoint holds, which ones are kept, and what may change on resuming. */
#include "tests/tbe/checkpoint/job.h"
#include "tests/tbe/checkpoint/ranks.h"

#include <sys/wait.h>
#include <unistd.h>

static double lr_of(ebb_store *store, size_t table)
{
    ebb_table_info info = {.size = sizeof info};
    assert_ok(ebb_table_at(store, table, &info));
    return info.lr;
}

static void resumed_run_has_the_bits_of_an_unbroken_one(void **state)
{
    for (uint64_t step = 0; step < 42; step += 14) {
        ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
        assert_int_equal(stats_of(store).step, step);
        assert_contents(job_contents(store), job_reference(step));
        job_train(store, 14);
        assert_true(stats_of_table(store, "item").disk_reads > 0);
        assert_contents(job_contents(store), job_reference(step + 14));
        assert_ok(ebb_close(store, true));
    }
}

static void the_same_rows_return_to_memory(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
    job_train(store, 10);
    checkpoint(store);
    job_train(store, 10);
    train_range(store, "user", JOB_IDS, 50);
    checkpoint(store);
    uint64_t in_memory = job_rows_in_memory(store);
    assert_true(in_memory < job_contents(store).rows);
    close_store(store);

    store = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
    assert_int_equal(job_rows_in_memory(store), in_memory);
    train_range(store, "user", JOB_IDS, 50);
    assert_int_equal(stats_of_table(store, "user").memory_hits, 50);
    close_store(store);
}

static void opens_at_a_step_and_goes_on_from_there(void **state)
{
    const char *config = JOB_TABLES SPILLING "keep_checkpoints: 3";
    ebb_store *store = open_store_with(AT(.path = *state), "%s", config);
    for (uint64_t step = 5; step <= 20; step += 5) {
        job_train(store, 5);
        assert_int_equal(checkpoint(store), step);
    }
    checkpoint(store);
    assert_string_equal(listed_steps(store).chars, "10 15 20");
    assert_int_equal(count_entries(path_of("%s/checkpoints", (char *)*state).chars), 3);
    close_store(store);

    assert_refused(try_open(&store, AT(.path = *state, .step = &(uint64_t){5}), "%s", config),
                   EBB_NOT_FOUND, "no checkpoint at step 5; it has: 10, 15, 20");
    store = open_store_with(AT(.path = *state, .step = &(uint64_t){10}), "%s", config);
    assert_contents(job_contents(store), job_reference(10));
    job_train(store, 2);
    assert_ok(ebb_close(store, true));

    store = open_store_with(AT(.path = *state), "%s", config);
    assert_string_equal(listed_steps(store).chars, "15 20 12");
    assert_contents(job_contents(store), job_reference(12));
    close_store(store);
}

static void close_checkpoints_only_what_changed(void **state)
{
    file_path first = path_of("%s/checkpoints/000001-step-3", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    job_train(store, 3);
    assert_ok(ebb_close(store, true));

    store = open_store_with(AT(.path = *state), JOB_TABLES);
    job_train(store, 3);
    close_store(store);

    store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_contents(job_contents(store), job_reference(3));
    assert_ok(ebb_close(store, true));
    assert_int_equal(access(first.chars, F_OK), 0);
    assert_int_equal(count_entries(path_of("%s/scratch", (char *)*state).chars), 0);

    store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_ok(ebb_erase(store, "user", &(uint64_t){0}, 1));
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_int_equal(job_contents(store).rows, job_reference(3).rows - 1);
    assert_string_equal(listed_steps(store).chars, "3");
    close_store(store);
}

static void an_empty_store_checkpoints(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_int_equal(checkpoint(store), 0);
    close_store(store);
    for (int readonly = 0; readonly < 2; readonly++) {
        store = open_store_with(AT(.path = *state, .readonly = readonly), JOB_TABLES);
        assert_int_equal(job_contents(store).rows, 0);
        assert_string_equal(listed_steps(store).chars, "0");
        close_store(store);
    }
}

static void a_copy_stands_alone(void **state)
{
    file_path own = path_of("%s/own", (char *)*state);
    file_path copy = path_of("%s/a/b/copy", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = own.chars), JOB_TABLES SPILLING);
    job_train(store, 6);
    checkpoint(store);
    job_train(store, 6);
    assert_refused(ebb_checkpoint(store, own.chars, NULL), EBB_INVALID_ARGUMENT, "own path");
    assert_ok(ebb_checkpoint(store, copy.chars, NULL));
    assert_string_equal(listed_steps(store).chars, "6");
    assert_ok(ebb_close(store, true));

    /* The copy did not take the changes away from the store's own next checkpoint. */
    const char *paths[] = {own.chars, copy.chars};
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        store = open_store_with(AT(.path = paths[i]), JOB_TABLES SPILLING);
        assert_contents(job_contents(store), job_reference(12));
        close_store(store);
        assert_ok(folder_remove(paths[i]));
    }
}

static void a_store_without_a_path_needs_a_dir(void **state)
{
    ebb_store *store = open_store(JOB_TABLES SPILLING);
    job_train(store, 9);
    assert_refused(ebb_checkpoint(store, NULL, NULL), EBB_BAD_STATE, "needs a dir");
    assert_ok(ebb_checkpoint(store, *state, NULL));
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_contents(job_contents(store), job_reference(9));
    close_store(store);
}

static void scratch_may_be_on_another_file_system(void **state)
{
    char scratch[] = "/dev/shm/ebbkv-test-XXXXXX";
    if (!mkdtemp(scratch)) skip();
    for (int run = 0; run < 2; run++) {
        ebb_store *store =
            open_store_with(AT(.path = *state), JOB_TABLES SPILLING "scratch: %s", scratch);
        assert_int_equal(count_entries(scratch), 1);
        for (int i = 0; i < 3; i++) {
            job_train(store, 4);
            checkpoint(store);
        }
        close_store(store);
    }
    assert_int_equal(rmdir(scratch), 0);
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_contents(job_contents(store), job_reference(24));
    close_store(store);
}

static void tables_may_be_added_and_reordered(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES SPILLING);
    job_train(store, 10);
    assert_ok(ebb_close(store, true));

    store = open_store_with(AT(.path = *state), SPILLING "tables: [{name: new, dim: 3}, " TAG_TABLE
                                                         ", " USER_TABLE ", " ITEM_TABLE "]");
    job_train(store, 10);
    assert_contents(job_contents(store), job_reference(20));
    train_range(store, "new", 0, 1000);
    assert_ok(ebb_evict(store));
    table_contents all = job_contents(store);
    assert_ok(ebb_close(store, true));

    assert_refused(try_open(&store, AT(.path = *state), JOB_TABLES), EBB_INCOMPATIBLE,
                   "a table \"new\" that the config lacks");
    store = open_store_with(AT(.path = *state), "tables: [" ITEM_TABLE ", " USER_TABLE
                                                ", {name: new, dim: 3}, " TAG_TABLE "]");
    assert_contents(job_contents(store), all);
    close_store(store);
}

static void a_set_lr_lasts_until_the_config_changes_it(void **state)
{
    const char *format = "tables: [{name: a, dim: 2}, {name: b, dim: 2, optimizer: {lr: %g}}]";
    ebb_store *store = open_store_with(AT(.path = *state), format, 0.5);
    assert_ok(ebb_set_lr(store, 0.125, NULL));
    assert_ok(ebb_close(store, true));

    store = open_store_with(AT(.path = *state), format, 0.25);
    assert_true(lr_of(store, 0) == 0.125 && lr_of(store, 1) == 0.25);
    close_store(store);
}

static void a_config_that_names_no_rate_changes_none(void **state)
{
    const char *named = "{optimizer: {lr: 0.5}, tables: [{name: a, dim: 2}]}";
    const char *bare = "tables: [{name: a, dim: 2}]";
    file_path first = path_of("%s/first", (char *)*state);
    file_path second = path_of("%s/second", (char *)*state);
    ebb_store *store = open_store_with(AT(.path = first.chars), "%s", named);
    assert_ok(ebb_set_lr(store, 0.125, NULL));
    assert_ok(ebb_close(store, true));

    const char *paths[] = {first.chars, second.chars};
    for (size_t restores = 0; restores < 2; restores++) {
        store = open_store_with(AT(.path = paths[restores]), "%s", bare);
        if (restores) assert_ok(ebb_restore(store, NULL, first.chars, NULL));
        assert_true(lr_of(store, 0) == 0.125);
        assert_ok(ebb_step(store, NULL, NULL));
        assert_ok(ebb_close(store, true));

        store = open_store_with(AT(.path = paths[restores]), "%s", named);
        assert_true(lr_of(store, 0) == 0.125);
        close_store(store);
    }
}

static void rows_for_a_mean_are_summed_only_if_the_config_says_so(void **state)
{
    const char *format = "tables: [{name: b, dim: 2}, {name: a, dim: 2, %s}]";
    ebb_store *store = open_store_with(AT(.path = *state), format, "pooling: mean");
    assert_ok(ebb_checkpoint(store, NULL, NULL));
    close_store(store);
    assert_refused(try_open(&store, AT(.path = *state), format, "features: [x]"), EBB_INCOMPATIBLE,
                   "names no pooling for \"x\"");
    close_store(open_store_with(AT(.path = *state), format, "pooling: sum"));
    close_store(
        open_store_with(AT(.path = *state), format, "features: [x, {name: a, pooling: mean}]"));
}

static uint64_t steps_of(ebb_store *store, size_t table)
{
    ebb_table_info info = {.size = sizeof info};
    assert_ok(ebb_table_at(store, table, &info));
    return info.steps;
}

static void each_table_keeps_its_own_count_of_steps(void **state)
{
    const char *format = "tables: [{name: a, dim: 2}, {name: b, dim: 2}%s]";
    ebb_store *store = open_store_with(AT(.path = *state), format, "");
    assert_ok(ebb_step(store, NULL, NULL));
    assert_int_equal(ebb_set_steps(store, UINT32_MAX, "b"), EBB_INVALID_ARGUMENT);
    assert_ok(ebb_set_steps(store, 700, "b"));
    assert_ok(ebb_step(store, NULL, NULL));
    assert_ok(ebb_close(store, true));

    store = open_store_with(AT(.path = *state), format, ", {name: added, dim: 2}");
    assert_ok(ebb_step(store, NULL, NULL));
    assert_true(steps_of(store, 0) == 3 && steps_of(store, 1) == 702 && steps_of(store, 2) == 1);
    assert_ok(ebb_set_steps(store, 0, NULL));
    assert_ok(ebb_restore(store, NULL, NULL, NULL));
    assert_true(steps_of(store, 0) == 2 && steps_of(store, 1) == 701 && steps_of(store, 2) == 0);
    close_store(store);
}

static void forgotten_rows_stay_forgotten_under_a_new_policy(void **state)
{
    ebb_store *store =
        open_store_with(AT(.path = *state), JOB_TABLES EVICTING(", expire: {ttl: 15 steps}"));
    job_train(store, 30);
    assert_ok(ebb_evict(store));
    table_contents left = job_contents(store);
    assert_true(left.rows < job_reference(30).rows);
    assert_ok(ebb_close(store, true));

    for (int run = 0; run < 3; run++) {
        store = open_store_with(AT(.path = *state, .readonly = run == 0),
                                JOB_TABLES "eviction: {order: lfu, half_life: 1h}");
        assert_contents(job_contents(store), left);
        if (run) checkpoint(store);
        close_store(store);
    }
}

static void an_open_batch_reaches_the_next_checkpoint(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), JOB_TABLES);
    simple_call call = job_call(store, "item");
    assert_ok(call_forward(&call, store));
    checkpoint(store);
    assert_ok(ebb_backward(store, &call.gradient, 1, 1));
    table_contents updated = job_contents(store);
    assert_ok(ebb_close(store, true));
    job_call_free(&call);

    store = open_store_with(AT(.path = *state), JOB_TABLES);
    assert_contents(job_contents(store), updated);
    close_store(store);
}

static void written_state_and_metadata_come_back_from_disk(void **state)
{
    typedef struct two_rows {
        uint64_t last_steps[2];
        double last_times[2];
        float values[4], state[6], counts[2], scores[2];
        uint8_t admitted[8];
    } two_rows;
    two_rows sides[2] = {{{2, 1}, {507, 500}, {1, -2}, {-3, 4, 5}, {6, 1}, {-7, 8}, {1, 0}}};
    ebb_rows rows[2];
    for (int i = 0; i < 2; i++)
        rows[i] = (ebb_rows){sizeof(ebb_rows),    sides[i].values,   sides[i].state,
                             sides[i].counts,     sides[i].scores,   sides[i].last_steps,
                             sides[i].last_times, sides[i].admitted, NULL};
    const uint64_t ids[] = {UINT64_MAX, 0};
    const char *config = "tables: [{name: t, dim: 2, optimizer: {type: partial_rowwise_adam}}]\n"
                         "eviction: {triggers: {ID_COUNT: {above: 1, target: 0}}}";
    ebb_store *store = open_store_with(AT(.path = *state), "%s", config);
    for (int step = 0; step < 3; step++) step_at(store, 500 + 10 * step);
    assert_ok(ebb_write(store, "t", ids, 2, &rows[0]));
    assert_ok(ebb_evict(store));
    assert_ok(ebb_close(store, true));

    for (int readonly = 0; readonly < 2; readonly++) {
        store = open_store_with(AT(.path = *state, .readonly = readonly), "%s", config);
        assert_int_equal(job_rows_in_memory(store), 0);
        sides[1] = (two_rows){0};
        assert_ok(ebb_read(store, "t", ids, 2, &rows[1]));
        assert_memory_equal(&sides[0], &sides[1], sizeof(two_rows));
        close_store(store);
    }
}

#define WIDE_TABLE "threads: 1\ntables: [{name: wide, dim: 1024}]\n"

typedef struct large_checkpoint {
    const char *path;
    size_t rows;
    table_contents saved;
} large_checkpoint;

static void write_large(const ebb_comm *comm, void *context)
{
    large_checkpoint *large = context;
    ebb_store *store = open_store_with(AT(.path = large->path, .comm = comm), WIDE_TABLE);
    fill_rows(store, "wide", 1024, 0, large->rows, 1);
    table_contents saved = job_total(store);
    if (comm->rank == 0) large->saved = saved;
    assert_ok(ebb_close(store, true));
}

/* As a reader, on fewer ranks, and then on the same ranks. */
static void ten_times_the_limit_opens_within_it(void **state)
{
    if (SANITIZED) skip();
    /* The limit covers the whole process, whose start is known only by measuring it. */
    int64_t limit = resident_bytes() + (int64_t)(24 * MIB);
    large_checkpoint *large = shared_create(sizeof *large);
    *large = (large_checkpoint){*state, 10 * (size_t)limit / (1024 * sizeof(float)), {0}};
    pid_t writer = fork();
    if (writer == 0) {
        run_ranks(2, write_large, large);
        _exit(0);
    }
    int how = -1;
    assert_true(waitpid(writer, &how, 0) == writer && how == 0);

    for (int run = 0; run < 3; run++) {
        alloc_purge();
        take_peak_resident_bytes();
        ebb_store *store = open_store_with(AT(.path = *state, .readonly = run == 0),
                                           WIDE_TABLE "memory: {limit: %lldB}", (long long)limit);
        assert_in_range(take_peak_resident_bytes(), 0, limit);
        assert_in_range(job_rows_in_memory(store), run ? 0 : 500, large->rows / 10);
        if (run == 1)
            checkpoint(store);
        else
            assert_contents(job_contents(store), large->saved);
        close_store(store);
    }
    shared_free(large, sizeof *large);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(ten_times_the_limit_opens_within_it), /* it forks, so before any threads */
        FOLDER_TEST(resumed_run_has_the_bits_of_an_unbroken_one),
        FOLDER_TEST(the_same_rows_return_to_memory),
        FOLDER_TEST(opens_at_a_step_and_goes_on_from_there),
        FOLDER_TEST(close_checkpoints_only_what_changed),
        FOLDER_TEST(an_empty_store_checkpoints),
        FOLDER_TEST(a_copy_stands_alone),
        FOLDER_TEST(a_store_without_a_path_needs_a_dir),
        FOLDER_TEST(scratch_may_be_on_another_file_system),
        FOLDER_TEST(tables_may_be_added_and_reordered),
        FOLDER_TEST(a_set_lr_lasts_until_the_config_changes_it),
        FOLDER_TEST(a_config_that_names_no_rate_changes_none),
        FOLDER_TEST(rows_for_a_mean_are_summed_only_if_the_config_says_so),
        FOLDER_TEST(each_table_keeps_its_own_count_of_steps),
        FOLDER_TEST(forgotten_rows_stay_forgotten_under_a_new_policy),
        FOLDER_TEST(an_open_batch_reaches_the_next_checkpoint),
        FOLDER_TEST(written_state_and_metadata_come_back_from_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
