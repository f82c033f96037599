/* What stays in the disk tier's files: after collection, erasing and expiry, and at its limit. */
#include "tests/tbe/checkpoint/disk_job.h"
#include "tests/tbe/checkpoint/ranks.h"

static float first_weight(ebb_store *store, uint64_t id)
{
    float values[DIM];
    assert_ok(
        ebb_read(store, "t", &id, 1, &(ebb_rows){.size = sizeof(ebb_rows), .values = values}));
    return values[0];
}

static uint64_t files_with(const char *path, const char *folder, float value, uint64_t id)
{
    const float weights[] = {value, value, value, value};
    uint64_t hash = hash_of_id(id);
    return look_in(path, folder, weights, sizeof weights).matches +
           look_in(path, folder, &hash, sizeof hash).matches;
}

static void overwritten_rows_are_collected(void **state)
{
    enum { ROWS = 10000 };
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG);
    uint64_t seed = 3, *ids = id_range(0, ROWS);
    float *values = zeroed(ROWS * DIM, sizeof *values);
    for (int pass = 0; pass <= 10; pass++) {
        /* In a new order each time, so that no file dies whole. */
        for (size_t i = ROWS; i > 1; i--) {
            uint64_t *other = &ids[random_below(&seed, i)], id = *other;
            *other = ids[i - 1], ids[i - 1] = id;
        }
        for (size_t first = 0; first < ROWS; first += CHUNK) {
            for (size_t i = 0; i < CHUNK; i++) values[i * DIM] = (float)(ids[first + i] + pass);
            assert_ok(ebb_write(store, "t", ids + first, CHUNK,
                                &(ebb_rows){.size = sizeof(ebb_rows), .values = values}));
            assert_ok(ebb_evict(store));
            if (pass) assert_in_range(stats_of(store).disk_bytes, 0, 2 * ROWS * ROW_BYTES);
        }
    }
    ebb_store_stats stats = stats_of(store);
    assert_int_equal(stats.disk_bytes, look_in(*state, "scratch", NULL, 0).table_bytes);
    assert_int_equal(stats.disk_live_bytes, ROWS * ROW_BYTES);
    assert_int_equal(stats.disk_spilled_bytes, 11 * ROWS * ROW_BYTES);
    assert_in_range(stats.disk_written_bytes, stats.disk_spilled_bytes,
                    2 * stats.disk_spilled_bytes);
    assert_int_equal(stats_of_table(store, "t").rows_on_disk, ROWS);
    for (uint64_t id = 0; id < ROWS; id++) assert_true(first_weight(store, id) == (float)(id + 10));
    close_store(store);
    free(values);
    free(ids);
}

static void compact_removes_erased_and_expired_rows(void **state)
{
    enum { ERASED = 7000, EXPIRED = 8000 };
    const char *path = *state;
    ebb_store *store =
        open_store_with(AT(.path = path), TABLE ALL_SPILL(", expire: {ttl: 3 steps}"));
    fill_rows(store, "t", DIM, EXPIRED, 1, 8.25F);
    for (int step = 0; step < 2; step++) step_at(store, 0);
    /* Its older versions must go too. */
    for (int version = 0; version < 2; version++) {
        fill_rows(store, "t", DIM, ERASED, 1, 7.25F);
        fill_rows(store, "t", DIM, (uint64_t)version * 2000, 2000, 1);
        assert_ok(ebb_evict(store));
        checkpoint(store);
    }
    assert_ok(ebb_erase(store, "t", &(uint64_t){ERASED}, 1));
    for (int step = 0; step < 3; step++) step_at(store, 0);
    assert_ok(ebb_evict(store));
    assert_true(files_with(path, "scratch", 7.25F, ERASED) &&
                files_with(path, "scratch", 8.25F, EXPIRED));

    assert_ok(ebb_compact(store));
    assert_int_equal(stats_of_table(store, "t").expired, 1);
    checkpoint(store);
    const char *folders[] = {"scratch", "checkpoints/000003-step-5"};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        assert_int_equal(files_with(path, folders[i], 7.25F, ERASED), 0);
        assert_int_equal(files_with(path, folders[i], 8.25F, EXPIRED), 0);
    }
    assert_int_equal(contents_of(store, "t").rows, 4000);
    close_store(store);
    store = open_store_with(AT(.path = path, .readonly = true), "{}");
    assert_refused(ebb_compact(store), EBB_BAD_STATE, "readonly");
    close_store(store);
}

static void save_to(ebb_store *store, const char *dir, bool in_background)
{
    ebb_checkpoint_options options = {sizeof options, dir, .no_wait = in_background};
    assert_ok(ebb_checkpoint_with(store, &options, NULL));
    fill_rows(store, "t", DIM, 0, CHUNK, 3);
    assert_ok(ebb_wait_checkpoint(store, NULL));
}

static void the_next_checkpoint_has_no_byte_of_an_erased_row(void **state)
{
    enum { ERASED = 70000, UNPURGED = 80000, ROWS = 8000 };
    for (int kind = 0; kind < 4; kind++) {
        file_path path = path_of("%s/%d", (char *)*state, kind);
        ebb_store *store = open_store_with(AT(.path = path.chars), CONFIG);
        /* Versions in several files, in the index, in a write buffer and in memory. */
        for (uint64_t part = 0; part < 4; part++) {
            fill_rows(store, "t", DIM, part % 2 ? ERASED : UNPURGED, 1, part % 2 ? 7.25F : 8.25F);
            spill_rows(store, part * ROWS / 4, ROWS / 4, 1);
            checkpoint(store);
        }
        fill_rows(store, "t", DIM, ERASED, 1, 7.25F);
        uint64_t found = 0, written = stats_of(store).disk_written_bytes;
        ebb_erase_options options = {.size = sizeof options};
        assert_ok(ebb_erase_with(store, "t", (uint64_t[]){ERASED, ERASED, ERASED + 1}, 3, &options,
                                 &found));
        assert_int_equal(found, 1);
        options.no_purge = true;
        assert_ok(ebb_erase_with(store, "t", &(uint64_t){UNPURGED}, 1, &options, &found));
        assert_int_equal(found, 1);
        table_contents expected = contents_of(store, "t");

        const char *first = kind / 2 ? "copy" : "checkpoints/000005-step-4";
        save_to(store, kind / 2 ? path_of("%s/copy", path.chars).chars : NULL, kind % 2);
        assert_int_equal(files_with(path.chars, first, 7.25F, ERASED), 0);
        assert_true(files_with(path.chars, first, 8.25F, UNPURGED));
        ebb_store *reader =
            open_store_with(AT(.path = path_of("%s%s", path.chars, kind / 2 ? "/copy" : "").chars,
                               .readonly = true),
                            "{}");
        assert_contents(contents_of(reader, "t"), expected);
        close_store(reader);
        /* Only the files that held it were rewritten: in the background, for the tier and the view.
         */
        assert_in_range(stats_of(store).disk_written_bytes - written, 1,
                        (1 + kind % 2) * ROWS / 2 * ROW_BYTES);

        written = stats_of(store).disk_written_bytes;
        save_to(store, path_of("%s/later", path.chars).chars, true);
        assert_int_equal(files_with(path.chars, "later", 7.25F, ERASED), 0);
        assert_in_range(stats_of(store).disk_written_bytes - written, 1, 3 * CHUNK * ROW_BYTES);
        close_store(store);
    }
}

static void erase_elsewhere(const ebb_comm *comm, void *context)
{
    (void)context;
    ebb_store *store = open_store_with(AT(.comm = comm), TABLE);
    uint64_t *ids = id_range(0, 100);
    fill_rows(store, "t", DIM, 0, 100, 1);
    assert_refused(ebb_erase(store, "t", ids, 100), EBB_INVALID_ARGUMENT,
                   "erase each id on its owner");
    assert_int_equal(job_total(store).rows, 100);
    close_store(store);
    free(ids);
}

static void erase_refuses_another_ranks_ids(void **state)
{
    run_ranks(2, erase_elsewhere, *state);
}

/* The round spares a pinned row, which a checkpoint may save before or after the round has ended.
 */
static void a_rule_hides_no_row_that_its_round_spared(void **state)
{
    for (int saved_at = 1; saved_at <= 12; saved_at++) {
        file_path path = path_of("%s/%d", (char *)*state, saved_at);
        ebb_store *store = open_store_with(
            AT(.path = path.chars),
            TABLE "eviction: {check_interval: 5, check_lag: 0, spread: 4, expire: {min_count: 2},\n"
                  "  triggers: {ITERATION: {every: 5}}}");
        simple_call open = call_of_range(store, "t", 0, CHUNK);
        assert_ok(call_forward(&open, store));
        for (int step = 1; step <= 12; step++) {
            step_at(store, 0);
            if (step == saved_at)
                assert_ok(ebb_checkpoint_with(
                    store,
                    &(ebb_checkpoint_options){sizeof(ebb_checkpoint_options), .no_wait = true},
                    NULL));
        }
        assert_ok(ebb_checkpoint(store, NULL, NULL));
        assert_ok(ebb_release(store, open.gradient.batch));
        call_free(&open);
        close_store(store);
        store = open_store_with(AT(.path = path.chars, .readonly = true), "{}");
        assert_int_equal(count_found(store, "t", 0, CHUNK), CHUNK);
        close_store(store);
    }
}

static void expired_rows_stay_expired_under_later_policies(void **state)
{
    /* Too few for a sample to find, so the rules alone must hide them. */
    enum { OLD = 3, KEPT = 1000 };
    ebb_store *store =
        open_store_with(AT(.path = *state), TABLE ALL_SPILL(", expire: {ttl: 5 steps}"));
    fill_rows(store, "t", DIM, 0, OLD, 1);
    for (int step = 0; step < 3; step++) step_at(store, 0);
    spill_rows(store, OLD, KEPT, 2);
    for (int step = 0; step < 3; step++) step_at(store, 0);
    assert_ok(ebb_evict(store));
    assert_ok(ebb_close(store, true));

    static const char *const policies[] = {", expire: {ttl: 900 steps}", "",
                                           ", expire: {min_l2: 0.1}"};
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        store = open_store_with(AT(.path = *state), TABLE ALL_SPILL("%s"), policies[i]);
        /* A row as old as those is not the old rule's to judge. */
        float values[DIM] = {5};
        assert_ok(ebb_write(
            store, "t", &(uint64_t){5000 + i}, 1,
            &(ebb_rows){.size = sizeof(ebb_rows), .values = values, .last_steps = &(uint64_t){1}}));
        assert_ok(ebb_evict(store));
        if (i == 2) assert_ok(ebb_compact(store));
        assert_ok(ebb_close(store, true));
        for (int readonly = 0; readonly < 2; readonly++) {
            store = open_store_with(AT(.path = *state, .readonly = readonly), TABLE);
            assert_int_equal(count_found(store, "t", 0, OLD), 0);
            assert_int_equal(contents_of(store, "t").rows, KEPT + i + 1);
            close_store(store);
        }
    }
}

static void tiny_checkpoints_leave_few_files(void **state)
{
    enum { CHECKPOINTS = 150 };
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG);
    for (uint64_t i = 0; i < CHECKPOINTS; i++) {
        fill_rows(store, "t", DIM, 3 * i, 3, (float)i);
        checkpoint(store);
    }
    assert_ok(ebb_evict(store));
    assert_in_range(look_in(*state, "scratch", NULL, 0).table_files, 2, 24);
    for (uint64_t i = 0; i < CHECKPOINTS; i++) assert_true(first_weight(store, 3 * i) == (float)i);
    close_store(store);
}

static void a_clean_row_leaves_memory_without_a_write(void **state)
{
    ebb_store *store = open_store_with(AT(.path = *state), CONFIG);
    fill_rows(store, "t", DIM, 0, 2000, 1);
    checkpoint(store);
    ebb_store_stats before = stats_of(store);
    assert_int_equal(stats_of_table(store, "t").rows_on_disk, 0);
    assert_in_range(before.disk_checkpoint_bytes, 1, before.disk_bytes / 10);
    assert_true(before.disk_free_bytes > 0);
    assert_ok(ebb_evict(store));
    assert_int_equal(stats_of(store).disk_written_bytes, before.disk_written_bytes);
    assert_int_equal(stats_of_table(store, "t").rows_on_disk, 2000);

    /* Once every row has been written anew, the checkpoint alone holds the old files. */
    spill_rows(store, 0, 2000, 2);
    assert_in_range(stats_of(store).disk_checkpoint_bytes, 2000 * ROW_BYTES, 2400 * ROW_BYTES);
    assert_ok(ebb_close(store, true));
    store = open_store_with(AT(.path = *state), CONFIG);
    assert_int_equal(job_rows_in_memory(store), 0);
    close_store(store);
}

static void the_limit_forgets_the_oldest_rows_that_are_not_in_memory(void **state)
{
    enum { CHUNKS = 40, KEPT = 200, LIMIT = 2 << 20 };
    const char *config = "threads: 1\ndisk: {limit: 2MiB}\n" ALL_SPILL(
        "") "tables: [{name: t, dim: 64}, {name: kept, dim: 64, eviction: {action: keep}}]";
    ebb_store *store = open_store_with(AT(.path = *state), "%s", config);
    fill_rows(store, "kept", DIM, 0, KEPT, 1);
    checkpoint(store);
    for (uint64_t chunk = 0; chunk < CHUNKS; chunk++) {
        spill_rows(store, chunk * CHUNK, CHUNK, 1);
        /* Dead rows, so that collection moves the others. */
        uint64_t *ids = id_range(chunk * CHUNK, CHUNK / 2);
        assert_ok(ebb_erase(store, "t", ids, CHUNK / 2));
        free(ids);
        assert_in_range(stats_of(store).disk_bytes, 0, LIMIT);
    }
    assert_ok(ebb_evict(store));
    assert_in_range(logs_count(EBB_LOG_WARNING, "disk.limit"), 1, 6);
    uint64_t forgotten = stats_of(store).disk_forgotten_rows;
    assert_ok(ebb_close(store, true));

    for (int readonly = 0; readonly < 2; readonly++) {
        store = open_store_with(AT(.path = *state, .readonly = readonly),
                                "tables: [{name: t, dim: 64}, {name: kept, dim: 64}]");
        size_t found = 0, last = 0;
        for (uint64_t chunk = 0; chunk < CHUNKS; chunk++) {
            size_t now = count_found(store, "t", chunk * CHUNK, CHUNK);
            assert_true(last ? now == CHUNK / 2 : now <= CHUNK / 2);
            found += last = now;
        }
        assert_in_range(found * ROW_BYTES, LIMIT * 2 / 3, LIMIT);
        assert_int_equal(found + forgotten, CHUNKS * CHUNK / 2);
        assert_int_equal(count_found(store, "kept", 0, KEPT), KEPT);
        close_store(store);
    }
}

static void a_checkpoint_forgets_nothing_under_the_limit(void **state)
{
    enum { SPILLED = 4000, IN_MEMORY = 12000 };
    ebb_store *store = open_store_with(
        AT(.path = *state), TABLE
        "disk: {limit: 2MiB}\neviction: {triggers: {ID_COUNT: {above: 12000, target: 12000}}}");
    fill_rows(store, "t", DIM, 0, SPILLED, 1);
    step_at(store, 0);
    for (int turn = 0; turn < 4; turn++) {
        fill_rows(store, "t", DIM, SPILLED, IN_MEMORY, (float)turn);
        assert_ok(ebb_evict(store));
        save_to(store, NULL, turn % 2);
        assert_ok(ebb_evict(store));
        assert_true(stats_of(store).disk_bytes > 2 * MIB);
    }
    assert_int_equal(stats_of(store).disk_forgotten_rows, 0);
    assert_int_equal(count_found(store, "t", 0, SPILLED + IN_MEMORY), SPILLED + IN_MEMORY);
    close_store(store);
}

/* No step is taken, so the checkpoint stays under way. */
static void collection_and_the_limit_go_on_during_a_checkpoint(void **state)
{
    enum { ROWS = 5000 };
    for (int limited = 0; limited < 2; limited++) {
        file_path path = path_of("%s/%d", (char *)*state, limited);
        ebb_store *store = open_store_with(AT(.path = path.chars), CONFIG "disk: {limit: %dMiB}",
                                           limited ? 2 : 999);
        spill_rows(store, 0, ROWS, 1);
        table_contents expected = contents_of(store, "t");
        uint64_t held = stats_of(store).disk_bytes, seed = 1;
        assert_ok(ebb_checkpoint_with(
            store, &(ebb_checkpoint_options){sizeof(ebb_checkpoint_options), .no_wait = true},
            NULL));
        for (uint64_t turn = 0; turn < 10 * ROWS / CHUNK; turn++) {
            /* A whole pass, and then pieces at random, so that files die only in part. */
            uint64_t first =
                limited || turn < ROWS / CHUNK ? turn * CHUNK : random_below(&seed, ROWS - CHUNK);
            fill_rows(store, "t", DIM, first, CHUNK, 2);
            assert_ok(ebb_evict(store));
            assert_in_range(look_in(path.chars, "scratch", NULL, 0).table_bytes, 0,
                            held + (limited ? 2 * MIB : 2 * ROWS * ROW_BYTES));
        }
        assert_true(stats_of(store).checkpoint_active);
        assert_int_equal(stats_of(store).disk_forgotten_rows > 0, limited);
        assert_ok(ebb_wait_checkpoint(store, NULL));
        close_store(store);
        store = open_store_with(AT(.path = path.chars, .readonly = true), "{}");
        assert_contents(contents_of(store, "t"), expected);
        close_store(store);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        DISK_TEST(overwritten_rows_are_collected),
        DISK_TEST(compact_removes_erased_and_expired_rows),
        DISK_TEST(the_next_checkpoint_has_no_byte_of_an_erased_row),
        DISK_TEST(erase_refuses_another_ranks_ids),
        DISK_TEST(a_rule_hides_no_row_that_its_round_spared),
        DISK_TEST(expired_rows_stay_expired_under_later_policies),
        DISK_TEST(tiny_checkpoints_leave_few_files),
        DISK_TEST(a_clean_row_leaves_memory_without_a_write),
        DISK_TEST(the_limit_forgets_the_oldest_rows_that_are_not_in_memory),
        DISK_TEST(a_checkpoint_forgets_nothing_under_the_limit),
        DISK_TEST(collection_and_the_limit_go_on_during_a_checkpoint),
    };
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
